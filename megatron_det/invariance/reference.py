"""The reference layout: the run whose arithmetic every layout keeps. Nothing here imports torch."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, Self

from megatron_det.errors import DeterminismError, InputError
from megatron_det.rules.job import Job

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
    def of(cls, job: Job) -> Self:
        tp = job.tensor_model_parallel_size
        return cls(
            microbatches=job.microbatches,
            dp=job.data_parallel_size,
            tp=tp,
            cp=job.context_parallel_size,
            ep=job.expert_model_parallel_size,
            etp=(job.num_experts and job.expert_tensor_parallel_size) or tp,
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
    def parse(cls, text: str | None) -> Self:
        if text is None:
            return cls()
        found = [
            re.fullmatch(r"\s*(dp|tp|ep)\s*=\s*([1-9][0-9]{0,5})\s*", part)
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
        if text is not None and normalise(text) == CURRENT:
            layout = cls(dp=launch.dp, tp=launch.tp, ep=launch.ep)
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

    def check_model(self, settings: Any, launch: Launch, *, etp_is_fixed: bool = False) -> None:
        """Refuse what cannot be split as this launch would split it. `settings` are Megatron's arguments or config."""

        def has(*names: str) -> bool:
            return any(getattr(settings, name, None) for name in names)

        by_source, in_shards = self.ep is None and launch.ep > 1, (self.tp or 0) > launch.tp
        keep_ep = f"or keep the EP size with --reference-layout {CURRENT}."
        below, keep_tp = f"cannot run below the reference layout's TP size, {self.tp}", "Run at that size."
        is_flex = getattr(settings, "moe_token_dispatcher_type", None) == "flex"
        problems = [
            (
                by_source and is_flex,
                f"The flex dispatcher adds the experts' outputs rank by rank. Add ep={launch.ep} to the reference "
                f"layout, {keep_ep}",
            ),
            (
                by_source and has("fp4"),
                "NVFP4 rounds the gradients of a rank's experts with one stream of random numbers. "
                f"Add ep={launch.ep} to the reference layout, {keep_ep}",
            ),
            (
                in_shards and "muon" in getattr(settings, "optimizer", ""),
                f"Muon {below}: its update of a matrix follows the ranks that hold it. {keep_tp}",
            ),
            (
                by_source
                and (in_shards or launch.etp > 1)
                and getattr(settings, "moe_token_dispatcher_type", "allgather") != "alltoall",
                "With expert TP, the allgather dispatcher adds the experts' outputs in another order at each EP size. "
                f"Pass --moe-token-dispatcher-type alltoall, {keep_ep}",
            ),
            (
                by_source and has("moe_expert_rank_capacity_factor"),
                f"--moe-expert-rank-capacity-factor drops tokens by a rank's load, which follows the EP size. "
                f"Remove it, {keep_ep}",
            ),
            (
                by_source and has("moe_use_legacy_grouped_gemm", "moe_single_grouped_weight"),
                f"A rank's experts in one tensor have other names at each EP size. Keep one weight for each, {keep_ep}",
            ),
            (
                in_shards
                and has("num_experts", "num_moe_experts")
                and (etp_is_fixed or launch.etp != launch.tp),
                f"An --expert-tensor-parallel-size of its own {below}. Leave it out if it was the TP size. "
                "Otherwise run at that size.",
            ),
            (
                in_shards and has("fp8", "fp4"),
                f"FP8 {below}: Transformer Engine keeps one state for it in a process. {keep_tp}",
            ),
            (
                in_shards and (getattr(settings, "num_distributed_optimizer_instances", None) or 1) > 1,
                f"Several optimizer instances {below}. Pass --num-distributed-optimizer-instances 1.",
            ),
            (
                in_shards and has("hybrid_layer_pattern", "hybrid_override_pattern"),
                f"A hybrid model {below}. {keep_tp}",
            ),
            (
                in_shards
                and getattr(settings, "ckpt_format", "torch_dist") != "torch_dist"
                and has("save", "load"),
                f"A --ckpt-format other than torch_dist {below}. {keep_tp}",
            ),
        ]
        _refuse_the_first(problems)

    def _check(self, launch: Launch) -> None:
        flag, together = f"--reference-layout {self}", launch.ranks_that_share_experts
        problems = [
            (
                self.ep not in (None, launch.ep),
                f"{flag} fixes the EP size, and this launch has {launch.ep}. "
                f"Pass --expert-model-parallel-size {self.ep}.",
            ),
            (
                (self.tp or 0) % launch.tp,
                f"{flag} needs a TP size that divides {self.tp}, and this launch has {launch.tp}. Sizes that work: "
                f"{', '.join(str(n) for n in range(1, (self.tp or 0) + 1) if not (self.tp or 0) % n)}.",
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
        _refuse_the_first(problems)


def _refuse_the_first(problems: Sequence[tuple[object, str]]) -> None:
    if problem := next((text for found, text in problems if found), None):
        raise DeterminismError(problem)


def normalise(text: str) -> str:
    """One spelling for each value of the flag."""
    return CURRENT if text.strip().lower() == CURRENT else str(ReferenceLayout.parse(text))
