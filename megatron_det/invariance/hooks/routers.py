"""The statistics that Megatron's MoE routers keep across microbatches. For 0.16 to 0.21."""

import functools
import importlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches
from megatron_det.invariance.hooks import ddp, schedules
from megatron_det.model_state.parameters import global_modules

Counts = Callable[[Tensor, Any], tuple[Tensor, Any]]
"""From one microbatch's tokens for each expert and in all, to those that the loss is to use."""


def find(model: Sequence[Any]) -> list[Any]:
    return [module for _, module in global_modules(model) if is_a(module, "Router")]


def count_in_integers(router: Any, patches: Patches) -> None:
    """Before 0.21 the expert bias counts tokens in the model's dtype, whose rounding follows the DP size."""
    counts = getattr(router, "local_tokens_per_expert", None)
    if counts is not None and counts.is_floating_point():
        patches.set_item(router._buffers, "local_tokens_per_expert", counts.long())


def with_global_loss(model: Sequence[Any]) -> list[list[Any]]:
    """For each layer that has it, the router of each of this rank's models."""
    found: dict[str, list[Any]] = {}
    for name, module in global_modules(model):
        if is_a(module, "Router") and getattr(module, "global_tokens_per_expert", None) is not None:
            found.setdefault(name, []).append(module)
    return list(found.values())


def replace_global_counts(counts_of: Mapping[Any, Counts], patches: Patches) -> None:
    """Take the place of the global auxiliary loss's sum over the data-parallel ranks, in these routers."""
    from megatron.core.transformer.moe import router as module

    running = threading.local()

    @patches.around(module, "get_tokens_per_expert_and_token_count")
    def replaced(count: Any, *args: Any, **given: Any) -> tuple[Tensor, Any, Any]:
        if (router := vars(running).get("router")) is None:  # another loss
            return count(*args, **given)
        per_expert, local_tokens, tokens = count(*args, **given | {"reduce_group": router.tp_cp_group})
        per_expert, tokens = counts_of[router](per_expert, tokens)
        return per_expert, local_tokens, tokens

    def apply_the_loss(router: Any, call: Callable[[], Any]) -> Any:
        with Patches() as inside:
            inside.set(running, "router", router)
            return call()

    for router in counts_of:
        ddp.around(router, "_apply_global_aux_loss", functools.partial(apply_the_loss, router), patches)


def set_running_total(router: Any, total: Tensor, steps: int) -> None:
    router.global_tokens_per_expert.copy_(total)
    router.ga_steps.fill_(steps)


@torch.no_grad()
def forget(model: Sequence[Any]) -> None:
    """Clear what a pass over the batch has left in the routers."""
    finalize = importlib.import_module("megatron.core.distributed.finalize_model_grads")
    finalize.reset_model_temporary_tensors(schedules.config_of(model), model)
