"""What a replay will need, from what its job measured. Nothing here imports torch."""

import dataclasses
from typing import Any, Self

from megatron_det.invariance.placement import Placement
from megatron_det.invariance.reference import Launch

_INTEGERS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Measured:
    """A job's sizes, in terms that hold on any layout."""

    dense: float
    """Parameters in the whole model, and so are `experts`."""
    experts: float
    weight_bytes: float
    """For each parameter, and so are the next two."""
    gradient_bytes: float
    optimizer_bytes: float
    activation_bytes: float
    """All else that a GPU held at its peak, for each rank of the reference layout. 0 on a CPU."""
    device_seconds: float
    """Those of a step, times the ranks. 0 if no step was timed."""

    @classmethod
    def of(cls, stored: object) -> Self | None:
        """None for anything but what `dataclasses.asdict` gave, since a replay can do without."""
        known: dict[str, Any] = stored if isinstance(stored, dict) else {}
        values: dict[str, Any] = {each.name: known.get(each.name) for each in dataclasses.fields(cls)}
        is_whole = all(isinstance(value, int | float) and 0 <= value < 1e18 for value in values.values())
        return cls(**values) if is_whole else None

    def state_bytes(self, placement: Placement, launch: Launch, pp: int, *, sharded: bool) -> float:
        """What the average rank of a replay holds between steps. `sharded` is for the distributed optimizer."""
        ranks, threads = launch.tp * launch.cp * launch.dp, len(placement.running(0))
        whole, total = placement.whole, 0.0
        expert_shards = whole.expert_shards * launch.expert_shards // placement.launch.expert_shards
        for count, here, there in (
            (self.dense / pp, launch.tp, whole.tp),
            (self.experts / pp, launch.expert_shards, expert_shards),
        ):
            total += count / here * (self.weight_bytes + _INTEGERS)
            total += max(count / here, count / there * threads) * self.gradient_bytes
            total += count / (ranks if sharded else here) * self.optimizer_bytes
        return total
