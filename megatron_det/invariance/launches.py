"""Choosing the parallel sizes on which some number of ranks continue a job. Nothing here imports torch."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

from megatron_det.errors import DeterminismError
from megatron_det.invariance import batches
from megatron_det.invariance.reference import Launch, ReferenceLayout, divisors
from megatron_det.rules.job import Job

_NAMES = {
    "tp": "tensor_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}
_VIRTUAL = (
    *("virtual_pipeline_model_parallel_size", "num_layers_per_virtual_pipeline_stage"),
    *("num_virtual_stages_per_pipeline_rank", "pipeline_model_parallel_layout"),
)
# What says how the layers are spread over a pipeline, and its value for equal stages.
_STAGES = {
    **dict.fromkeys((*_VIRTUAL, "microbatch_group_size_per_vp_stage")),
    **dict.fromkeys(("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")),
    **dict.fromkeys(("num_layers_in_first_pipeline_stage", "num_layers_in_last_pipeline_stage")),
    **dict.fromkeys(("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"), False),
    **dict.fromkeys(("overlap_p2p_comm", "overlap_param_gather_with_optimizer_step"), False),
}
_ONE_INSTANCE = dict.fromkeys(
    ("num_distributed_optimizer_instances", "expert_num_distributed_optimizer_instances"), 1
)
PATTERNS = ("hybrid_layer_pattern", "hybrid_override_pattern")


@dataclasses.dataclass(frozen=True)
class Choice:
    launch: Launch
    pp: int
    keeps_stages: bool
    """Whether the pipeline is as the job's settings say. Otherwise its stages are equal."""

    def __str__(self) -> str:
        launch = self.launch
        sizes = {"DP": launch.dp, "TP": launch.tp, "PP": self.pp, "CP": launch.cp, "EP": launch.ep}
        sizes |= {"expert TP": launch.etp} if launch.etp != launch.tp else {}
        return ", ".join(f"{axis}={size}" for axis, size in sizes.items())

    def changes(self, job: Job, layout: ReferenceLayout) -> dict[str, Any]:
        """To the job's settings, as the user gave them."""
        found: dict[str, Any] = {name: getattr(self.launch, axis) for axis, name in _NAMES.items()}
        if layout.etp is None and self.launch.etp == self.launch.tp:
            found[_NAMES["etp"]] = None
        found |= {name: value for name, value in _ONE_INSTANCE.items() if job.settings.get(name)}
        if levels := job.settings.get("hierarchical_context_parallel_sizes"):
            is_kept = self.launch.cp == math.prod(levels)
            found["hierarchical_context_parallel_sizes"] = (
                levels if is_kept else [self.launch.cp, *[1] * len(levels[1:])]
            )
        if not self.keeps_stages:
            found |= {"pipeline_model_parallel_size": self.pp, **_STAGES}
            found |= {name: text.replace("|", "") for name in PATTERNS if (text := job.settings.get(name))}
        return {name: value for name, value in found.items() if job.settings.get(name, value) != value}


def choose(job: Job, layout: ReferenceLayout) -> Choice | None:
    """Other sizes than the job's, if its ranks cannot have those. Of all that work, a rank holds least on these."""
    own, ranks = Launch.of(job), job.world_size
    if layout.etp and not job.expert_tensor_parallel_size:  # Megatron-LM then takes the TP size, and Bridge 1
        own = dataclasses.replace(own, etp=math.gcd(own.tp, layout.etp))
    if any((getattr(layout, axis) or getattr(own, axis)) % getattr(own, axis) for axis in _NAMES):
        return None  # they were never the job's
    if _on(job, layout, Choice(own, job.pipeline_model_parallel_size, True), ranks):
        return None
    job = job.changed(_ONE_INSTANCE)
    found = filter(None, (_on(job, layout, each, ranks) for each in _candidates(job, layout)))
    return max(found, key=_preference, default=None)


def fewest_ranks(job: Job, layout: ReferenceLayout, *, in_shards: bool = True) -> int:
    """On which the job can be continued with its bits. `in_shards` is whether a rank can build several models."""
    job = job.changed(_ONE_INSTANCE)
    needs = (
        (math.lcm(each.launch.tp * each.launch.cp, each.launch.expert_shards) * each.pp, each)
        for each in _candidates(job, layout)
        if in_shards or layout.placement(each.launch).is_megatrons
    )
    by_size = sorted(needs, key=lambda pair: pair[0])
    return next((ranks for ranks, each in by_size if _on(job, layout, each, ranks)), job.world_size)


def _preference(choice: Choice) -> tuple[int, ...]:
    launch = choice.launch
    return launch.expert_shards * choice.pp, launch.tp * choice.pp, launch.cp, choice.keeps_stages, launch.tp


def _candidates(job: Job, layout: ReferenceLayout) -> Iterator[Choice]:
    own, stages = Launch.of(job), job.pipeline_model_parallel_size

    def sizes(axis: str) -> list[int]:
        return divisors(size) if (size := getattr(layout, axis)) else [getattr(own, axis)]

    layers = job.settings.get("num_layers") or 1
    pipelines = [(stages, True), *((each, False) for each in divisors(stages) if not layers % each)]
    for tp, cp, ep in itertools.product(sizes("tp"), sizes("cp"), divisors(layout.ep or own.ep)):
        follows_tp = not job.num_experts or (layout.etp is None and own.etp == own.tp)
        for etp, (pp, keeps_stages) in itertools.product([tp] if follows_tp else sizes("etp"), pipelines):
            yield Choice(dataclasses.replace(own, tp=tp, cp=cp, ep=ep, etp=etp), pp, keeps_stages)


def _on(job: Job, layout: ReferenceLayout, choice: Choice, ranks: int) -> Choice | None:
    """With the data-parallel size that so many ranks give, if that works."""
    launch, pp = choice.launch, choice.pp
    dp, rest = divmod(ranks, launch.tp * launch.cp * pp)
    if rest or ranks % (launch.expert_shards * pp) or launch.microbatches % dp:
        return None
    if dp * launch.cp % (job.settings.get("num_distributed_optimizer_instances") or 1):
        return None
    launch = dataclasses.replace(launch, dp=dp)
    try:
        ReferenceLayout.for_launch(str(layout) or None, launch).check_model(job.config, launch)
        if choice.keeps_stages and pp > 1 and any(map(job.settings.get, _VIRTUAL)):
            batches.check_virtual_stages(layout, launch, pp)
    except DeterminismError:
        return None
    return dataclasses.replace(choice, launch=launch)
