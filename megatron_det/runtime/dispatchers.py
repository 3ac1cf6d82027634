"""The flex dispatcher's order of addition: what fixes it, and whose code adds."""

import importlib
import os
from typing import Any

from megatron_det.checkpoints import metadata_file
from megatron_det.collectives import flex
from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.invariance.reference import Launch, ReferenceLayout
from megatron_det.process_groups import ProcessGroupCollection
from megatron_det.rules.job import Job

VARIABLE = "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN"


def prepare(job: Job, groups: Any, patches: Patches) -> dict[str, int]:
    """Every rank calls it before the model is built. Returns the settings to keep in the record and checkpoints.

    The packages' own kernels run wherever they can give the job's bits.
    """
    if job.settings.get("moe_token_dispatcher_type") != "flex" or not job.num_experts:
        return {}
    is_invariant, gpu = job.guarantee == Guarantee.LAYOUT, stack.gpu_in_use()
    layout = ReferenceLayout.parse(job.reference_layout if is_invariant else None)
    group = (groups or ProcessGroupCollection.use_mpu_process_groups()).tp_ep
    placement = layout.placement(Launch.of(job))
    size = group.size() * placement.whole.expert_shards // placement.launch.expert_shards
    has_kernels, kept = gpu and placement.is_megatrons, {}
    if job.settings.get("moe_flex_dispatcher_backend") == "hybridep":
        here = _domain(size, group if has_kernels else None)
        source = metadata_file.to_resume(job) if is_invariant else None
        domain = (source and source[1]["settings"].get(metadata_file.DOMAIN)) or here
        has_kernels, kept = has_kernels and domain == here, {metadata_file.DOMAIN: domain}
    if not has_kernels:
        flex.install(kept.get(metadata_file.DOMAIN, size), patches)
    return kept


def _domain(size: int, group: Any) -> int:
    """The ranks of one NVLink domain, as HybridEP finds them. With no `group` to ask, all share one."""
    if (given := os.environ.get(VARIABLE)) is None:
        if group is None:
            return size
        return (
            importlib.import_module("hybrid_ep_cpp").ExtendedMemoryAllocator().detect_accessible_ranks(group)
        )
    if not given.isdecimal() or not int(given) or size % int(given):
        raise InputError(
            f"{VARIABLE}={given} must divide the {size} ranks that share experts. Correct or unset it."
        )
    return int(given)
