"""Helpers for bit-exact tests. Names load on first use, so that the pytest plugin does not import torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_det.kernels.replaying.comparison import BitMismatch as BitMismatch
    from megatron_det.kernels.replaying.comparison import assert_same_bytes as assert_same_bytes
    from megatron_det.kernels.replaying.replay import assert_replays as assert_replays
    from megatron_det.kernels.replaying.stressors import STRESSORS as STRESSORS
    from megatron_det.kernels.replaying.stressors import competing_streams as competing_streams
    from megatron_det.kernels.replaying.stressors import delays as delays
    from megatron_det.kernels.replaying.stressors import poisoned_memory as poisoned_memory
    from megatron_det.kernels.replaying.stressors import shifted_allocations as shifted_allocations
    from megatron_det.testing.native_sums import record_native_sums as record_native_sums
    from megatron_det.testing.ranks import RankError as RankError
    from megatron_det.testing.ranks import run_on_ranks as run_on_ranks
    from megatron_det.verify.captures import replay_capture as replay_capture

_HOMES = {
    "BitMismatch": "kernels.replaying.comparison",
    "RankError": "testing.ranks",
    "STRESSORS": "kernels.replaying.stressors",
    "assert_replays": "kernels.replaying.replay",
    "assert_same_bytes": "kernels.replaying.comparison",
    "competing_streams": "kernels.replaying.stressors",
    "delays": "kernels.replaying.stressors",
    "poisoned_memory": "kernels.replaying.stressors",
    "record_native_sums": "testing.native_sums",
    "replay_capture": "verify.captures",
    "run_on_ranks": "testing.ranks",
    "shifted_allocations": "kernels.replaying.stressors",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"megatron_det.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
