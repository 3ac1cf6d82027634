"""Helpers for bit-exact tests. Names load on first use, so that the pytest plugin does not import torch."""

from typing import TYPE_CHECKING

from megatron_det.lazy import Homes as _Homes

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

_HOMES = _Homes(__name__, __file__)
__all__, __getattr__ = list(_HOMES), _HOMES.load


def __dir__() -> list[str]:
    return __all__
