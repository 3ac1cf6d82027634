"""Megatron's `params-norm` (0.16 to 0.21) adds up each rank's `main_param`, which is not always right."""

from collections.abc import Sequence
from typing import Any

import torch

from megatron_det.compat.megatron import optimizers
from megatron_det.compat.patches import Patches
from megatron_det.model_state import shards


def count_each_once(model: Sequence[Any], optimizer: Any, patches: Patches) -> None:
    """The precision-aware optimizer sets no `main_param`, and each optimizer instance sets them all."""
    if any(part.config.use_precision_aware_optimizer for part in optimizers.parts(optimizer)):
        for shard in shards.owned_shards(model, optimizer):
            if shard.main is not None and getattr(shard.of.parameter, "main_param", False) is None:
                patches.set(shard.of.parameter, "main_param", of(shard))
    for chunk in model:
        for parameter, group in vars(chunk).get("param_to_bucket_group", {}).items():
            instances = getattr(group, "inter_distributed_optimizer_instance_group", None)
            if getattr(parameter, "main_param_sharded", False) and instances is not None and instances.rank():
                patches.set(parameter, "main_param", None)


def of(shard: shards.Shard) -> torch.Tensor:
    """In float32, wherever the optimizer keeps them."""
    assert shard.main is not None
    if shard.main.dtype == torch.float32:
        return shard.main
    weights = shard.weights().float()
    if (main := shard.optimizer.state.get(shard.main, {}).get("master_param")) is None:
        return weights  # before the first update
    if main.dtype == torch.int16:  # what rounding to bf16 has left of the bits
        return (weights.view(torch.int32) + main).view(torch.float32)
    if main.dtype == torch.float32:
        return main.detach().to(weights.device)
    return shard.optimizer.get_unscaled_state(shard.main, "master_param")
