"""The one place that reads and fills Megatron's global process groups.

Megatron takes explicit groups nearly everywhere, but every version so far still reads `parallel_state` in a
few places (docs/reference.md names them).
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from megatron_det.compat.patches import Patches

# For each field of a collection: the globals that hold the group, and those that hold its ranks.
_GLOBALS = {
    "tp": ("_TENSOR_MODEL_PARALLEL_GROUP", "_TENSOR_MODEL_PARALLEL_GLOBAL_RANKS"),
    "pp": ("_PIPELINE_MODEL_PARALLEL_GROUP", "_PIPELINE_GLOBAL_RANKS"),
    "mp": ("_MODEL_PARALLEL_GROUP", "_MODEL_PARALLEL_GLOBAL_RANKS"),
    "embd": ("_EMBEDDING_GROUP", "_EMBEDDING_GLOBAL_RANKS"),
    "pos_embd": ("_POSITION_EMBEDDING_GROUP", "_POSITION_EMBEDDING_GLOBAL_RANKS"),
    "cp": ("_CONTEXT_PARALLEL_GROUP", "_CONTEXT_PARALLEL_GLOBAL_RANKS"),
    "hcp": ("_HIERARCHICAL_CONTEXT_PARALLEL_GROUPS",),
    "tp_cp": ("_TENSOR_AND_CONTEXT_PARALLEL_GROUP",),
    "tp_dp_cp": ("_TENSOR_AND_DATA_PARALLEL_GROUP_WITH_CP",),
    "dp": ("_DATA_PARALLEL_GROUP", "_DATA_PARALLEL_GLOBAL_RANKS"),
    "dp_cp": ("_DATA_PARALLEL_GROUP_WITH_CP", "_DATA_PARALLEL_GLOBAL_RANKS_WITH_CP"),
    "intra_dp_cp": ("_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP",),
    "intra_dp_cp_gloo": ("_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP_GLOO",),
    "ep": ("_EXPERT_MODEL_PARALLEL_GROUP", "_EXPERT_MODEL_PARALLEL_RANKS"),
    "expt_tp": ("_EXPERT_TENSOR_PARALLEL_GROUP",),
    "tp_ep": ("_EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP",),
    "tp_ep_pp": ("_EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP",),
    "expt_dp": ("_EXPERT_DATA_PARALLEL_GROUP",),
    "intra_expt_dp": ("_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP",),
    "intra_expt_dp_gloo": ("_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP_GLOO",),
    "intra_dist_opt": ("_INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP",),
    "inter_dist_opt": (
        "_INTER_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP",
        "_INTER_PARTIAL_EXPERT_DATA_PARALLEL_GROUP",
    ),
    # The rest exist only where Megatron has weight rematerialisation (GTP), as 0.21 does.
    "gtp_remat": ("_GTP_WEIGHT_REMAT_GROUP", "_GTP_WEIGHT_REMAT_GLOBAL_RANKS"),
    "expt_gtp_remat": ("_EXPERT_GTP_WEIGHT_REMAT_GROUP", "_EXPERT_GTP_WEIGHT_REMAT_GLOBAL_RANKS"),
    "dp_gtp_remat": ("_DATA_PARALLEL_GROUP_WITH_GTP_REMAT",),
    "dp_cp_gtp_remat": ("_DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT",),
    "expt_dp_gtp_remat": ("_EXPERT_DATA_PARALLEL_GROUP_WITH_GTP_REMAT",),
    "tp_ep_pp_with_egtp_remat": ("_EXPERT_TENSOR_MODEL_PIPELINE_PARALLEL_GROUP_WITH_EGTP",),
}

# Globals that no field holds. Each takes a field's group when two other fields have the same ranks.
_ALIASES = {
    "_TENSOR_AND_DATA_PARALLEL_GROUP": ("tp_dp_cp", "dp", "dp_cp"),
    "_DATA_PARALLEL_GROUP_GLOO": ("intra_dp_cp_gloo", "dp", "intra_dp_cp"),
    "_DATA_PARALLEL_GROUP_WITH_CP_GLOO": ("intra_dp_cp_gloo", "dp_cp", "intra_dp_cp"),
    "_EXPERT_DATA_PARALLEL_GROUP_GLOO": ("intra_expt_dp_gloo", "expt_dp", "intra_expt_dp"),
    "_INTRA_PARTIAL_DATA_PARALLEL_GROUP_WITH_CP_WITH_GTP_REMAT": ("intra_dp_cp", "dp_cp", "dp_cp_gtp_remat"),
    "_INTRA_PARTIAL_EXPERT_DATA_PARALLEL_GROUP_WITH_GTP_REMAT": (
        "intra_expt_dp",
        "expt_dp",
        "expt_dp_gtp_remat",
    ),
}

GLOO_FIELDS = ("intra_dp_cp_gloo", "intra_expt_dp_gloo")

_filled = Patches()
_filled_from: list[object] = []


def ranks_of(group: Any) -> list[int] | None:
    return None if group is None else dist.get_process_group_ranks(group)


def by_global(groups: Mapping[str, Any]) -> dict[str, Any]:
    """The groups, and the ranks of the context-parallel one, by the name of the global that holds each."""
    ranks = {_GLOBALS["cp"][1]: ranks_of(groups["cp"])} if "cp" in groups else {}
    return {_GLOBALS[name][0]: group for name, group in groups.items()} | ranks


def initialized() -> bool:
    from megatron.core import parallel_state

    return bool(parallel_state.model_parallel_is_initialized())


def read(required: list[str] | None = None) -> dict[str, Any]:
    """The global groups by field name. Gloo groups that were not created are None."""
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection

    if required is None:
        required = [*(field.name for field in dataclasses.fields(ProcessGroupCollection)), *GLOO_FIELDS]
    native = ProcessGroupCollection.use_mpu_process_groups(
        [name for name in required if name not in GLOO_FIELDS]
    )
    gloo = {name: getattr(parallel_state, _GLOBALS[name][0]) for name in GLOO_FIELDS if name in required}
    return {**vars(native), **gloo}


def holds_another_layout(groups: dict[str, Any]) -> bool:
    """Whether Megatron's own initialisation set the globals, to other ranks than those of `groups`."""
    if _filled or not initialized():
        return False
    shared: list[str] = [name for name in ("tp", "pp", "cp", "ep", "dp") if name in groups]
    return any(ranks_of(group) != ranks_of(groups[name]) for name, group in read(shared).items())


def fill(owner: object, groups: dict[str, Any], vpp: int | None) -> None:
    """Point the globals at `groups`, until `release(owner)` or the next fill."""
    from megatron.core import parallel_state

    if not initialized():
        # destroy_model_parallel() may have run since the last fill: there is nothing to go back to.
        _filled.forget()
    _filled.undo()
    _filled_from[:] = [owner]
    values = {
        target: ranks_of(group) if "_RANKS" in target else group
        for name, group in groups.items()
        for target in _GLOBALS.get(name, ())
    }
    for target, (name, one, other) in _ALIASES.items():
        if name in groups and ranks_of(groups.get(one)) == ranks_of(groups.get(other)):
            values[target] = groups[name]
    if vpp is not None:
        values["_VIRTUAL_PIPELINE_MODEL_PARALLEL_RANK"] = 0
        values["_VIRTUAL_PIPELINE_MODEL_PARALLEL_WORLD_SIZE"] = vpp
    if parallel_state._GLOBAL_MEMORY_BUFFER is None:
        values["_GLOBAL_MEMORY_BUFFER"] = parallel_state.GlobalMemoryBuffer()
    for target, value in values.items():
        if hasattr(parallel_state, target):
            _filled.set(parallel_state, target, value)


def release(owner: object) -> None:
    """Put back what the globals held before `owner` filled them."""
    if _filled_from and _filled_from[0] is owner:
        if not initialized():
            _filled.forget()
        _filled.undo()
        _filled_from.clear()
