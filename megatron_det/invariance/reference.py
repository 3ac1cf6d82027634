"""The reference layout: the run whose arithmetic every layout keeps. Nothing here imports torch."""

import dataclasses
import math
import re
from typing import Any, Self

from megatron_det.errors import DeterminismError, InputError

CURRENT = "current"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch:
    """This launch's parallel sizes, and the microbatches of one global batch."""

    microbatches: int
    dp: int
    tp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1

    @classmethod
    def of(cls, args: Any) -> Self:
        """From Megatron's arguments."""
        tp = getattr(args, "tensor_model_parallel_size", None) or 1
        etp = getattr(args, "expert_tensor_parallel_size", None) if getattr(args, "num_experts", 0) else None
        return cls(
            microbatches=args.global_batch_size // (args.micro_batch_size or 1),
            dp=args.data_parallel_size,
            tp=tp,
            cp=getattr(args, "context_parallel_size", None) or 1,
            ep=getattr(args, "expert_model_parallel_size", None) or 1,
            etp=etp or tp,
        )

    @property
    def ranks_that_share_experts(self) -> int:
        """This many neighbouring data-parallel ranks send their tokens to one set of experts."""
        return math.lcm(self.ep * self.etp, self.tp * self.cp) // (self.tp * self.cp)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReferenceLayout:
    """The axes of `--reference-layout`. With none given it is plain `--layout-invariant`."""

    dp: int | None = None
    tp: int | None = None
    ep: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        found = [
            re.fullmatch(r"\s*(dp|tp|ep)\s*=\s*([1-9][0-9]{0,6})\s*", part)
            for part in text.lower().split(",")
        ]
        sizes = {match[1]: int(match[2]) for match in found if match}
        if len(sizes) < len(found):
            raise InputError(
                f"{text!r} is not a reference layout. Give `{CURRENT}`, or any of dp, tp and ep once, as in dp=8,ep=2."
            )
        return cls(**sizes)

    @classmethod
    def for_launch(cls, text: str | None, launch: Launch) -> Self:
        """What `text` means on `launch`. Raises `DeterminismError` if that launch cannot give its bits."""
        if text is None:
            layout = cls()
        elif normalise(text) == CURRENT:
            layout = cls(dp=launch.dp, ep=launch.ep)
        else:
            layout = cls.parse(text)
        layout._check(launch)
        return layout

    def __str__(self) -> str:
        return ",".join(f"{axis}={size}" for axis, size in dataclasses.asdict(self).items() if size)

    def share(self, rank: int, size: int, microbatches: int) -> list[range]:
        """The microbatches of each virtual rank that data-parallel `rank` plays, as Megatron's sampler gives them."""
        count = self.dp or microbatches
        return [range(virtual, microbatches, count) for virtual in range(rank, count, size)]

    def _check(self, launch: Launch) -> None:
        flag, together = f"--reference-layout {self}", launch.ranks_that_share_experts
        problems = [
            (
                self.ep is None and launch.ep > 1,
                "An expert's batch mixes the microbatches of several ranks, so the EP size decides the bits. "
                f"Pass --reference-layout {CURRENT}, which keeps it at {launch.ep}.",
            ),
            (
                self.ep not in (None, launch.ep),
                f"{flag} fixes the EP size, and this launch has {launch.ep}. "
                f"Pass --expert-model-parallel-size {self.ep}.",
            ),
            (
                self.tp not in (None, launch.tp),
                f"{flag} fixes the TP size, and this launch has {launch.tp}. "
                f"Pass --tensor-model-parallel-size {self.tp}.",
            ),
            (
                launch.dp > (self.dp or launch.dp),
                f"{flag} serves at most {self.dp} data-parallel ranks, and this launch has {launch.dp}. Use fewer "
                f"ranks, or pass dp={launch.dp}, which gives other bits. A job that expects to grow can start "
                "with dp= above its size.",
            ),
            (
                launch.microbatches < (self.dp or 0),
                f"{flag} needs a microbatch for each of its {self.dp} ranks, and the global batch has "
                f"{launch.microbatches}. Lower dp= or --micro-batch-size.",
            ),
            (
                (self.dp or 0) % together or launch.microbatches % together,
                f"Each {together} data-parallel ranks share their experts, so dp= and the number of microbatches "
                f"({launch.microbatches}) must be multiples of {together}. Change dp= or --global-batch-size.",
            ),
        ]
        if problem := next((text for found, text in problems if found), None):
            raise DeterminismError(problem)


def normalise(text: str) -> str:
    """One spelling for each value of the flag."""
    return CURRENT if text.strip().lower() == CURRENT else str(ReferenceLayout.parse(text))


def settle(args: Any) -> ReferenceLayout:
    """Check `args.reference_layout` against the launch, and replace `current` by what it stands for."""
    layout = ReferenceLayout.for_launch(args.reference_layout, Launch.of(args))
    args.reference_layout = str(layout) or None
    return layout
