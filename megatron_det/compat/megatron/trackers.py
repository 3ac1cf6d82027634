"""The trackers in which Megatron adds up its auxiliary losses until a trainer logs them. For 0.16 to 0.21."""

import functools
import importlib.util
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from torch import Tensor

from megatron_det.compat.patches import Hook, Patches

Totals = Callable[[dict[str, Tensor]], None]
"""Fills these of a tracker's tensors with their final values."""


@functools.cache
def _moe() -> tuple[Any, str, str, str]:
    """Who has the functions that add to the routers' tracker, reduce it and log it, and their names."""
    if importlib.util.find_spec("megatron.core.transformer.moe.moe_logging"):
        from megatron.core.transformer.moe.moe_logging import MoEMetricsTracker

        return MoEMetricsTracker, "record", "_sync_metrics", "report"
    from megatron.core.transformer.moe import moe_utils

    return (
        moe_utils,
        "save_to_aux_losses_tracker",
        "reduce_aux_losses_tracker_across_ranks",
        "track_moe_metrics",
    )


def _of_routers(names: Iterable[str] | None = None) -> dict[str, Tensor]:
    owner = _moe()[0]
    if isinstance(owner, type):
        from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

        found = {name: entry.values for name, entry in get_moe_metrics_tracker().metrics.items()}
    else:
        found = {name: entry["values"] for name, entry in owner.get_moe_layer_wise_logging_tracker().items()}
    return {name: found[name] for name in names or found if name in found}


def _mtp() -> Any:
    from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper

    return MTPLossLoggingHelper


def _of_mtp() -> dict[str, Tensor]:
    return {
        f"mtp {name}": value
        for name, value in _mtp().tracker.items()
        if isinstance(value, Tensor) and not name.startswith("cumulative")
    }


def in_use() -> dict[str, Tensor]:
    return _of_routers() | _of_mtp()


def clear() -> None:
    for tensor in in_use().values():
        tensor.zero_()


def take_over(
    take: Callable[[dict[str, Tensor]], None], of_routers: Totals, of_mtp: Totals, patches: Patches
) -> None:
    """Call `take` with the tensors that a layer has just added to, and replace Megatron's sums and scaling."""

    def routed(call: Callable[[], Any], given: dict[str, Any]) -> None:
        call()
        take(_of_routers([given["name"]]))

    def predicted(call: Callable[[], Any], given: dict[str, Any]) -> None:
        call()
        take(_of_mtp())

    def reduce_routers(call: Callable[[], Any], given: dict[str, Any]) -> None:
        of_routers(_of_routers(given.get("metric_names") or given.get("track_names")))

    def unscaled(call: Callable[[], Any], given: dict[str, Any]) -> Any:
        given["loss_scale"] = 1.0
        return call()

    def log_mtp(call: Callable[[], Any], given: dict[str, Any]) -> Any:
        of_mtp(_of_mtp())
        tracker = _mtp().tracker
        tracker.update(dict.fromkeys(name for name in tracker if name.endswith("_group")))
        return unscaled(call, given)

    owner, *names = _moe()
    for name, hook in zip(names, (routed, reduce_routers, unscaled), strict=True):
        patches.wrap(owner, name, hook)
    for name in [name for name in vars(_mtp()) if name.startswith("save_")]:
        patches.wrap(_mtp(), name, predicted)
    patches.wrap(_mtp(), "track_mtp_metrics", log_mtp)


class _Writer:
    def __init__(self, logged: MutableMapping[str, Any], real: Any) -> None:
        self._logged, self._real = logged, real

    def add_scalar(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if "cumulative" not in name:  # it counts from the launch, and Megatron means it to
            self._logged[name] = value.clone() if isinstance(value, Tensor) else value
        if self._real is not None:
            self._real.add_scalar(name, value, *args, **kwargs)


def listen(logged: MutableMapping[str, Any], patches: Patches) -> None:
    """Put into `logged` what the trackers give to TensorBoard, or would if there were a writer."""

    def with_our_writer(call: Callable[[], Any], given: dict[str, Any]) -> Any:
        given["writer"] = _Writer(logged, given.get("writer"))
        return call()

    from megatron.core.transformer.experimental_attention_variant.dsa import DSAIndexerLossLoggingHelper

    owner, *_, report = _moe()
    patches.wrap(owner, report, with_our_writer)
    patches.wrap(_mtp(), "track_mtp_metrics", with_our_writer)
    patches.wrap(DSAIndexerLossLoggingHelper, "track_indexer_metrics", with_our_writer)


def largest_logits(model: Iterable[Any]) -> list[Any]:
    """The attention modules that keep each head's largest logit, as `current_max_attn_logits`."""
    return [
        module for chunk in model for module in chunk.modules() if "current_max_attn_logits" in vars(module)
    ]


def replace_largest_logit(hook: Hook, patches: Patches) -> None:
    from megatron.core.optimizer import qk_clip

    patches.wrap(qk_clip, "clip_qk", hook)
