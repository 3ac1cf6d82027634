"""The FP8 scales that Megatron's checkpoints lose."""

from collections.abc import Mapping
from typing import Any

import torch

from megatron_det.compat.classes import is_a
from megatron_det.model_state import aux_state, shards
from megatron_det.model_state.parameters import Model, global_modules


def find(model: Model, optimizer: Any) -> dict[str, torch.Tensor]:
    """This rank's scales, by name. They are the live tensors.

    Of delayed scaling's, a checkpoint has one replica's, and under `tp_only_amax_red` each has its own. Moments in
    FP8 are saved in fp32. A load finds their 8 bits again, but its scale can differ in the last bit.
    """
    found = {}
    for index, (_, module) in enumerate(global_modules(model)):
        for name, tensor in (aux_state.delayed_scaling(vars(module)) or {}).items():
            found[f"{index}/{name}"] = tensor
    for shard in shards.owned_shards(model, optimizer):
        for name, moment in (shard.optimizer.state.get(shard.main, {}) if shard.optimizer else {}).items():
            if is_a(moment, "Float8Tensor"):
                found[f"{shard.of.name}[{shard.offset}+{shard.numel}]/{name}"] = moment._scale_inv
    return found


@torch.no_grad()
def restore(model: Model, optimizer: Any, saved: Mapping[str, torch.Tensor]) -> None:
    """After a load. What another setting has cut otherwise, or has left out, keeps the value that it has."""
    for name, tensor in find(model, optimizer).items():
        if name in saved and saved[name].shape == tensor.shape:
            tensor.copy_(saved[name])
