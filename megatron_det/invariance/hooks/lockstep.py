"""What Megatron must do otherwise when one microbatch of a schedule stands for several ranks'. For 0.16 to 0.21."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.invariance.hooks import language_models, schedules
from megatron_det.model_state.parameters import is_wrapper


def calculate_losses_with(
    hook: Callable[[Callable[..., Any], dict[str, Any]], Any], patches: Patches
) -> None:
    from megatron.core.pipeline_parallel import schedules as module

    names = list(inspect.signature(module.forward_step_calc_loss).parameters)

    @patches.around(module, "forward_step_calc_loss")
    def for_each(calculate: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(calculate, dict(zip(names, args, strict=False), **kwargs))


def has_the_loss(chunk: Any) -> bool:
    return bool(language_models.roots_of(chunk)[0].post_process)


def without_overlap(model: Sequence[Any], patches: Patches) -> None:
    """DDP's overlap counts on each parameter being used once in a microbatch, and in the same order on each replica."""
    config = schedules.config_of(model)
    patches.set(config, "grad_sync_func", None)
    patches.set(config, "param_sync_func", None)
    for chunk in model:
        patches.set(chunk.ddp_config, "overlap_grad_reduce", False)
        for group in chunk.bucket_groups + chunk.expert_parallel_bucket_groups:
            patches.set(group.ddp_config, "overlap_grad_reduce", False)
        for module in chunk.remove_forward_pre_hook_handles:
            chunk._make_forward_pre_hook()(module)  # waits for its parameters


def collections_of(model: Sequence[Any]) -> list[Any]:
    """Those in which a forward step may look its groups up."""
    held = [
        vars(each).get("pg_collection") for chunk in model for each in chunk.modules() if is_wrapper(each)
    ]
    return [each for each in held if each is not None]


def pretend_context_parallel_size(chunk: Any, size: int, patches: Patches) -> None:
    """For a forward step that reads it from the config or the arguments."""
    arguments = getattr(sys.modules.get("megatron.training.global_vars"), "_GLOBAL_ARGS", None)
    for settings in filter(None, (schedules.config_of([chunk]), arguments)):
        patches.set(settings, "context_parallel_size", size)


def send_on(group: Callable[[], Any], patches: Patches) -> None:
    """Before 0.21, MTP sends to its context-parallel neighbours on the default group. `group` gives a thread's."""
    from megatron.core.transformer import multi_token_prediction

    def on_the_group(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(torch.distributed, name)(*args, **{"group": group()} | kwargs)

    distributed = _Module(torch.distributed, isend=on_the_group("isend"), irecv=on_the_group("irecv"))
    patches.set(multi_token_prediction, "torch", _Module(torch, distributed=distributed))


class _Module:
    """A module with some attributes replaced, for one importer. `P2POp` accepts only torch's own `isend`."""

    def __init__(self, module: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class _FromDevice(NamedTuple):
    tensor: Any


def on_the_host(batches: Any) -> Any:
    """A pickle would put a tensor back on the device of the rank that sent it."""
    return tree_map_only(torch.Tensor, lambda each: each if each.is_cpu else _FromDevice(each.cpu()), batches)


def as_they_were(batch: Any) -> Any:
    return tree_map_only(
        _FromDevice,
        lambda each: each.tensor.to(stack.device()),
        batch,
        lambda each: isinstance(each, _FromDevice),
    )
