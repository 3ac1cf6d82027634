"""The reference layout: the run whose arithmetic every layout keeps. Nothing here imports torch."""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any, Self

from megatron_det.errors import DeterminismError, InputError
from megatron_det.invariance.placement import Placement, Sizes
from megatron_det.rules.job import Job

CURRENT = "current"
_AXIS = re.compile(r"\s*(dp|tp|ep|cp|etp)\s*=\s*([1-9][0-9]{0,5}(?:x[1-9][0-9]{0,5}){0,3})\s*")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launch(Sizes):
    """This launch's parallel sizes, and the microbatches of one global batch."""

    microbatches: int
    levels: tuple[int, ...] = ()
    """The sizes of hierarchical context parallelism."""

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
            levels=tuple(job.settings.get("hierarchical_context_parallel_sizes") or ()),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReferenceLayout:
    """The axes of `--reference-layout`. With none given it is plain `--layout-invariant`."""

    dp: int | None = None
    tp: int | None = None
    ep: int | None = None
    cp: int | None = None
    etp: int | None = None
    levels: tuple[int, ...] = ()
    """The factors of `cp`, for hierarchical context parallelism."""

    @classmethod
    def parse(cls, text: str | None) -> Self:
        if text is None:
            return cls()
        found = [_AXIS.fullmatch(part) for part in text.lower().split(",")]
        sizes = {match[1]: tuple(map(int, match[2].split("x"))) for match in found if match}
        if len(sizes) < len(found) or any(len(each) > 1 for axis, each in sizes.items() if axis != "cp"):
            raise InputError(
                f"{text!r} is not a reference layout. Give `{CURRENT}`, or any of dp, tp, cp, ep and etp once, as in "
                "dp=8,ep=2."
            )
        levels = sizes["cp"] if len(sizes.get("cp", ())) > 1 else ()
        return cls(**{axis: math.prod(each) for axis, each in sizes.items()}, levels=levels)

    @classmethod
    def for_launch(cls, text: str | None, launch: Launch) -> Self:
        """What `text` means on `launch`. Raises `DeterminismError` if that launch cannot give its bits."""
        if text is not None and normalise(text) == CURRENT:
            cp, etp = launch.cp if launch.cp > 1 else None, launch.etp if launch.etp != launch.tp else None
            levels = launch.levels if cp and len(launch.levels) > 1 else ()
            layout = cls(dp=launch.dp, tp=launch.tp, ep=launch.ep, cp=cp, etp=etp, levels=levels)
        else:
            layout = cls.parse(text)
        layout._check(launch)
        return layout

    def __str__(self) -> str:
        sizes = {axis: getattr(self, axis) for axis in ("dp", "tp", "ep", "cp", "etp")}
        sizes["cp"] = "x".join(map(str, self.levels)) or self.cp
        return ",".join(f"{axis}={size}" for axis, size in sizes.items() if size)

    def sizes(self, launch: Launch) -> Sizes:
        """Those whose arithmetic `launch` has. With `etp` left out, it is the TP size if the launch is below that."""
        tp = self.tp or launch.tp
        etp = self.etp or (tp if tp > launch.tp else launch.etp)
        return Sizes(
            dp=self.dp or launch.microbatches, tp=tp, cp=self.cp or launch.cp, ep=self.ep or 1, etp=etp
        )

    def placement(self, launch: Launch) -> Placement:
        """With `ep` left out, the launch's expert parallelism is no part of it."""
        whole = self.sizes(launch)
        own = Sizes(dp=launch.dp, tp=launch.tp, cp=launch.cp, ep=launch.ep, etp=launch.etp)
        if self.ep is None and launch.ep > 1:
            if (whole.tp, whole.cp, whole.etp) != (launch.tp, launch.cp, launch.etp):
                whole, own = dataclasses.replace(whole, etp=whole.tp), dataclasses.replace(own, etp=own.tp)
            own = dataclasses.replace(own, ep=1)
        elif self.etp is None and whole.tp > launch.tp and launch.ep == whole.ep == 1:
            own = dataclasses.replace(own, etp=own.tp)  # with experts, `check_model` sees to that
        return Placement(whole, own, launch.microbatches)

    def share(self, rank: int, size: int, microbatches: int) -> list[range]:
        """The microbatches of each virtual rank that data-parallel `rank` plays, as Megatron's sampler gives them."""
        count = self.dp or microbatches
        return [range(virtual, microbatches, count) for virtual in range(rank, count, size)]

    def check_model(self, settings: Any, launch: Launch, *, etp_is_fixed: bool = False) -> None:
        """Refuse what cannot be split as this launch would split it. `settings` are Megatron's arguments or config."""

        def has(*names: str) -> bool:
            return any(getattr(settings, name, None) for name in names)

        whole, placement = self.sizes(launch), self.placement(launch)
        by_source, below_tp = self.ep is None and launch.ep > 1, whole.tp > launch.tp
        in_shards = not placement.is_megatrons
        keep_ep = f"or keep the EP size with --reference-layout {CURRENT}."
        below, keep_tp = f"cannot run below the sizes of --reference-layout {self}", "Run at those."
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
                (below_tp or whole.etp > launch.etp) and "muon" in getattr(settings, "optimizer", ""),
                f"Muon cannot run below the TP sizes of --reference-layout {self}: its update of a matrix follows the "
                f"ranks that hold it. {keep_tp}",
            ),
            (
                by_source
                and whole.etp > 1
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
                below_tp
                and self.etp is None
                and has("num_experts", "num_moe_experts")
                and (etp_is_fixed or launch.etp != launch.tp),
                f"--reference-layout {self} does not say what the job's --expert-tensor-parallel-size was. Add it, as "
                f"in {self},etp={launch.etp}.",
            ),
            (
                in_shards and has("fp8_dot_product_attention", "fp8_multi_head_attention"),
                f"FP8 attention {below}: it keeps scales from one microbatch to the next. {keep_tp}",
            ),
            (
                in_shards and (getattr(settings, "num_distributed_optimizer_instances", None) or 1) > 1,
                f"Several optimizer instances {below}. Pass --num-distributed-optimizer-instances 1.",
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
        flag, whole = f"--reference-layout {self}", self.sizes(launch)
        together = math.lcm(whole.ranks_that_share_experts, 1 if self.ep else launch.ranks_that_share_experts)
        axes = {"TP": "tp", "CP": "cp", "EP": "ep", "expert TP": "etp"}
        problems = [
            *(
                (
                    size % getattr(launch, axis),
                    f"{flag} needs {'an' if name[0] in 'Ee' else 'a'} {name} size that divides {size}, and this launch "
                    f"has {getattr(launch, axis)}. Sizes that work: {', '.join(map(str, divisors(size)))}.",
                )
                for name, axis in axes.items()
                if (size := getattr(self, axis))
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
        placement, follows_tp = self.placement(launch), (whole.etp, launch.etp) == (whole.tp, launch.tp)
        if placement.is_megatrons:
            return
        if self.ep is None and launch.ep > 1:
            is_served = follows_tp or (
                whole.tp == launch.tp and whole.etp == launch.etp and not whole.tp % whole.etp
            )
        else:  # Megatron keeps experts apart from the other weights only if they are split otherwise
            is_served = (whole.ep, whole.etp) != (1, whole.tp) or placement.launch.etp == launch.tp
        if not (is_served and placement.works):
            raise DeterminismError(
                f"The ranks of {flag} cannot be spread evenly over DP={launch.dp}, TP={launch.tp}, CP={launch.cp}, "
                f"EP={launch.ep} and expert TP={launch.etp}. Use fewer data-parallel ranks or other expert-parallel "
                "sizes. A launch that has the job's own flags and loads its checkpoint chooses sizes that work."
            )


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if not number % each]
    return sorted({*small, *(number // each for each in small)})


def _refuse_the_first(problems: Sequence[tuple[object, str]]) -> None:
    if problem := next((text for found, text in problems if found), None):
        raise DeterminismError(problem)


def normalise(text: str) -> str:
    """One spelling for each value of the flag."""
    return CURRENT if text.strip().lower() == CURRENT else str(ReferenceLayout.parse(text))
