"""Where torch, Megatron and Transformer Engine keep the state that is neither a parameter nor a moment.

Nothing here waits for a device. That rules out the `state_dict` of a loss scaler, and Transformer Engine's
`get_extra_state`, whose pickle also holds addresses that change from run to run.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from megatron_det.compat.classes import is_a
from megatron_det.compat.megatron import optimizers
from megatron_det.model_state.shards import Shard


def persistent_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, buffer in module._buffers.items():
        if buffer is not None and name not in module._non_persistent_buffers_set:
            yield name, buffer


def extra_state_reader(module: nn.Module) -> Callable[[], Any] | None:
    """A function that returns the content of the module's `_extra_state`, if the module can have any."""
    method = type(module).get_extra_state
    if method is nn.Module.get_extra_state:
        return None
    if method.__module__.startswith("transformer_engine."):
        return functools.partial(delayed_scaling, vars(module))
    return module.get_extra_state


def delayed_scaling(module: dict[str, Any]) -> dict[str, Tensor] | None:
    """The scales and amax histories. The other recipes keep nothing, and the recipe itself is an argument."""
    found: dict[str, Tensor] = {}
    meta: Any
    for meta in (module.get("fp8_meta"), *(module.get("_fp8_metas") or {}).values()):
        for way in ("fwd", "bwd") if meta else ():
            scaling: Any = meta.get(f"scaling_{way}")
            if getattr(scaling, "amax_history", None) is not None:
                found |= {f"scale_{way}": scaling.scale, f"amax_history_{way}": scaling.amax_history}
    return found or None


def step_counters(shards: list[Shard]) -> list[Any]:
    """Each shard's count of updates: a number, a tensor, or None.

    torch counts for each parameter. The fused optimizers of Transformer Engine and Apex count for each group.
    """
    counters = [shard.optimizer and shard.optimizer.state.get(shard.main, {}).get("step") for shard in shards]
    by_group = {
        id(main): group["step"]
        for optimizer in {id(s.optimizer): s.optimizer for s in shards if s.optimizer}.values()
        for group in optimizer.param_groups
        if "step" in group
        for main in group["params"]
    }
    return [by_group.get(id(s.main)) if own is None else own for s, own in zip(shards, counters, strict=True)]


def loss_scalers(optimizer: Any) -> list[Any]:
    """Those of Megatron's optimizers. Dense and expert parameters have one each."""
    parts = [part for part in optimizers.parts(optimizer) if is_a(part, "MegatronOptimizer")]
    working = (part for part in parts if not getattr(part, "is_stub_optimizer", False))
    return [part.grad_scaler for part in working if getattr(part, "grad_scaler", None) is not None]


def scaler_state(scaler: Any) -> dict[str, Any]:
    """Of one of Megatron's scalers, or of `torch.amp.GradScaler`."""
    return {
        name: getattr(scaler, f"_{name}", None) for name in ("scale", "growth_tracker", "hysteresis_tracker")
    }
