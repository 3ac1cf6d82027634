"""Patches for faults in `megatron.training`."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from megatron_det.compat.megatron import random_state, scripts
from megatron_det.compat.patches import Patches
from megatron_det.invariance.hooks import ddp
from megatron_det.model_state import shards


def install(patches: Patches) -> None:
    scripts.hook(patches, "train", _with_the_whole_norm)
    if importlib.util.find_spec("megatron.training.gpu_sniff_test"):
        scripts.hook(patches, "run_gpu_sniff_test", _keep_the_streams, module="gpu_sniff_test")


def _with_the_whole_norm(call: Callable[[], Any], given: dict[str, Any]) -> Any:
    optimizer = given["optimizer"]
    is_precision_aware = scripts.parsed_arguments().use_precision_aware_optimizer
    if not (is_precision_aware or _repeated(given["model"])):
        return call()

    def count_each_once(norm: Callable[[], Any], asked: dict[str, Any]) -> Any:
        """`params-norm` (0.16 to 0.21) adds each rank's `main_param`.

        The precision-aware optimizer sets none, and each instance of the distributed optimizer sets them all.
        """
        with Patches() as patches:
            for shard in shards.owned_shards(asked["model"], optimizer) if is_precision_aware else ():
                if shard.main is not None and getattr(shard.of.parameter, "main_param", False) is None:
                    patches.set(shard.of.parameter, "main_param", _main_weights(shard))
            for parameter in _repeated(asked["model"]):
                patches.set(parameter, "main_param", None)
            return norm()

    with Patches() as patches:
        scripts.hook(patches, "calc_params_l2_norm", count_each_once)
        return call()


def _repeated(model: list[Any]) -> list[Any]:
    """The parameters of which the first instance of the distributed optimizer holds the same shard as this rank."""
    return [
        parameter
        for chunk in model
        for parameter, group in vars(chunk).get("param_to_bucket_group", {}).items()
        if getattr(parameter, "main_param_sharded", False)
        if (instances := ddp.replicas(group)) is not None and instances.rank()
    ]


def _main_weights(shard: shards.Shard) -> torch.Tensor:
    weights = shard.weights().float()
    if (main := shard.optimizer.state.get(shard.main, {}).get("master_param")) is None:
        return weights  # before the first update
    if main.dtype == torch.int16:  # what rounding to bf16 has left of the bits
        return (weights.view(torch.int32) + main).view(torch.float32)
    if main.dtype == torch.float32:
        return main.detach().to(weights.device)
    return shard.optimizer.get_unscaled_state(shard.main, "master_param")


def _keep_the_streams(call: Callable[[], Any], given: dict[str, Any]) -> Any:
    """The sniff test (0.20, 0.21) draws from the generator that dropout uses, and runs once more at each resume."""
    restore = random_state.save()
    try:
        return call()
    finally:
        restore()
