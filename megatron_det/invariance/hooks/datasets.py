"""Megatron's packed datasets pad each document to a length that the CP and TP ranks can share. For 0.16 to 0.21."""

from collections.abc import Callable
from typing import Any

from megatron_det.compat.patches import Patches
from megatron_det.invariance.reference import Launch, ReferenceLayout
from megatron_det.rules.job import Job


def pad_as_the_reference(job: Job, patches: Patches) -> None:
    """Below the reference layout's sizes, a dataset that is built from now on gets those."""
    from megatron.core.datasets.megatron_dataset import MegatronDataset

    launch = Launch.of(job)
    whole, sizes = ReferenceLayout.parse(job.reference_layout).sizes(launch), {}
    if whole.cp > launch.cp:
        sizes["context_parallel_size"] = whole.cp
    is_derived = "sequence_parallel_size" not in job.settings  # in Megatron-Bridge, the user sets it
    if whole.tp > launch.tp and job.reference_sequence_parallel and is_derived:
        sizes["sequence_parallel_size"] = whole.tp

    def with_the_sizes(call: Callable[[], Any], given: dict[str, Any]) -> None:
        vars(given["config"]).update(
            {name: size for name, size in sizes.items() if hasattr(given["config"], name)}
        )
        call()

    if sizes:
        patches.wrap(MegatronDataset, "__init__", with_the_sizes)
