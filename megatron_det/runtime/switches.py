"""Speed-ups that this launch cannot use, and that it does without. Nothing here imports torch."""

import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_det.checkpoints import metadata_file
from megatron_det.guarantee import Guarantee
from megatron_det.invariance.reference import CURRENT, Launch, ReferenceLayout, normalise
from megatron_det.rules import features
from megatron_det.rules.job import Job

_NO_GRAPHS: dict[str, Any] = {
    "cuda_graph_impl": "none",
    "enable_cuda_graph": False,
    "external_cuda_graph": False,
    "cuda_graph_modules": [],
    "cuda_graph_scope": None,
    "cuda_graph_scope_deprecated": None,
}
_REPLAY = "this launch is not its own reference layout. The bits are the same"
_NOT_DETERMINISTIC = ("cross_entropy_loss_fusion", "tp_comm_overlap")


def before_validation(job: Job, *, gpu: bool) -> dict[str, Any]:
    """The changes to the settings. None of them changes a bit."""
    found: dict[str, Any] = {}
    if features.GRAPHS.find([job.config]) and (reason := next(_against_graphs(job, gpu), None)):
        found |= _said(job, _NO_GRAPHS, f"CUDA graphs are off, since {reason}.")
    if features.DEFERRED.find([job.config]) and _is_a_replay(job):
        text = f"Deferred weight gradients and overlapped expert communication are off, since {_REPLAY}."
        found |= _said(job, dict.fromkeys(features.DEFERRED.names, False), text)
    if job.settings.get("nccl_ub") and (reason := next(_against_pools(job, gpu), None)):
        found |= _said(job, {"nccl_ub": False}, f"NCCL user buffers are off, since {reason}.")
    return found


def of_a_recipe(job: Job, command_line: Sequence[str]) -> dict[str, Any]:
    """Switch off what no guarantee allows, unless the user typed it."""
    typed = " ".join(command_line).replace("-", "_")
    names = [name for name in _NOT_DETERMINISTIC if job.settings.get(name) and name not in typed]
    if not (names and job.guarantee):
        return {}
    text = f"{job.guarantee.flag} turns off {' and '.join(names)}, which would not repeat."
    return _said(job, dict.fromkeys(names, False), text)


def _against_pools(job: Job, gpu: bool) -> Iterator[str]:
    if not gpu:
        yield "there is no GPU"
    if job.settings.get("offload_to_host"):
        yield "they need a pool of their own, and --offload-to-host allocates all in one"


def _against_graphs(job: Job, gpu: bool) -> Iterator[str]:
    yield from _against_pools(job, gpu)
    if job.settings.get("trace_steps"):
        yield "a graph would skip the hooks that watch each module"
    if _is_a_replay(job) and not features.WHOLE_GRAPH.find([job.config]):  # which is refused
        yield _REPLAY


def _is_a_replay(job: Job) -> bool:
    return job.guarantee == Guarantee.LAYOUT and not _is_its_reference(job)


def _is_its_reference(job: Job) -> bool:
    text = job.changed(metadata_file.to_adopt(job)).reference_layout
    if text and normalise(text) == CURRENT:
        return True
    layout, tp, cp = ReferenceLayout.parse(text), job.tensor_model_parallel_size, job.context_parallel_size
    return (
        layout.dp == job.world_size // (tp * cp * job.pipeline_model_parallel_size)
        and layout.placement(Launch.of(job)).is_megatrons
        and (layout.ep == job.expert_model_parallel_size or not job.num_experts)
    )


def _said(job: Job, changes: dict[str, Any], text: str) -> dict[str, Any]:
    if os.environ.get("RANK", "0") == "0":
        print(f"megatron_det: {text}", file=sys.stderr, flush=True)  # a trainer may silence our logger
    return {name: value for name, value in changes.items() if job.settings.get(name)}
