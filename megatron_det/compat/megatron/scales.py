"""The FP8 scales that Megatron's checkpoints lose."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from megatron_det.compat.megatron import aux_state, shards
from megatron_det.compat.megatron.parameters import Model, global_modules, is_a
from megatron_det.compat.patches import Patches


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


def requantise_on_load(patches: Patches) -> None:
    """Before 0.21, a load quantises the saved weights a second time, where a step quantises the main weights."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    if hasattr(DistributedOptimizer, "quantize_and_sync_model_params_from_main_params"):
        return

    def then_quantise(load: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(load)
        def loading(self: Any, *args: Any, **kwargs: Any) -> None:
            load(self, *args, **kwargs)
            if self.ddp_config.fp8_param_gather or getattr(self.ddp_config, "fp4_param_gather", False):
                _quantise(self)

        return loading

    for form in ("dp_zero", "dp_reshardable", "fully_reshardable", "fs_model_space"):
        name = f"load_parameter_state_from_{form}"
        patches.set(DistributedOptimizer, name, then_quantise(getattr(DistributedOptimizer, name)))


@torch.no_grad()
def _quantise(optimizer: Any) -> None:
    """As at the end of a step."""
    if optimizer.config.reuse_grad_buf_for_mxfp8_param_ag:
        optimizer._copy_main_params_to_param_buffer()
    else:
        optimizer._copy_main_params_to_model_params()
    for chunk in optimizer.model_chunks:
        chunk.start_param_sync(force_sync=True)
