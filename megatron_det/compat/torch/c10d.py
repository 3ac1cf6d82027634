"""What the fixed-order backends need from the private and changing parts of torch.distributed."""

import copy
import datetime
import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as _C
from torch.distributed import distributed_c10d

from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError

#: torch 2.13 renamed these methods of a process group. Each version calls its own spelling.
NEW_NAMES = {
    "_allgather_base": "all_gather_single",
    "allgather_into_tensor_coalesced": "all_gather_single_coalesced",
    "_reduce_scatter_base": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_single_coalesced",
    "alltoall_base": "all_to_all_single",
}

_OPTIONS = {
    "_allgather_base": _C.AllgatherOptions,
    "_reduce_scatter_base": _C.ReduceScatterOptions,
    "allgather": _C.AllgatherOptions,
    "allreduce": _C.AllreduceOptions,
    "alltoall": _C.AllToAllOptions,
    "alltoall_base": _C.AllToAllOptions,
    "barrier": _C.BarrierOptions,
    "broadcast": _C.BroadcastOptions,
    "gather": _C.GatherOptions,
    "reduce": _C.ReduceOptions,
    "reduce_scatter": _C.ReduceScatterOptions,
    "scatter": _C.ScatterOptions,
}
_REDUCTIONS = {kind.value: name for name, kind in dist.ReduceOp.RedOpType.__members__.items()}
#: For a group whose transfers overlap with compute, which would lose an SM to each CTA.
MAX_CTAS = 16
# The groups that compute waits for, as Megatron and `ProcessGroupCollection` describe them. Any other may overlap.
_WAITED_FOR = re.compile(
    r"(EXPERT_)?(TENSOR|MODEL)_\w+|(POSITION_)?EMBEDDING_GROUP|INTRA_DISTRIBUTED_OPTIMIZER_INSTANCE_GROUP"
    r"|((expt_)?tp|ep|mp|(pos_)?embd|intra_dist_opt)_\w+"
)
_TORCH_BATCH = distributed_c10d.batch_isend_irecv


def call_native(native: Any, method: str, *args: Any, **fields: Any) -> Any:
    """Start a collective of a native backend or group, by its old name, with these fields in its options."""
    options = _OPTIONS[method]()
    for name, value in fields.items():
        setattr(options, name, value)
    if method in NEW_NAMES and hasattr(native, NEW_NAMES[method]):
        method = NEW_NAMES[method]
    return getattr(native, method)(*args, options)


def public(name: str) -> Callable[..., Any]:
    """torch's one-tensor `all_gather` or `reduce_scatter`, under the name that is not deprecated."""
    old = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}[name]
    return getattr(dist, f"{name}_single", None) or getattr(dist, old)


def reduction_name(op: Any) -> str:
    """`"SUM"` and so on, for a `ReduceOp` or one of its constants."""
    return _REDUCTIONS[int(getattr(op, "op", op))]


def premul_factor(op: Any) -> float | torch.Tensor:
    # torch 2.11 has no `factor` attribute, but every version pickles it.
    return op.__getstate__()[1]


def gather_objects(mine: Any) -> list[Any]:
    """That of each rank of the default group."""
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    return everyones


def native_backend_of(group: dist.ProcessGroup, device: torch.device) -> str | None:
    """The name of the backend that serves `device` in one of torch's own groups. None for a wrapper."""
    return group._get_backend(device).name() if type(group) is dist.ProcessGroup else None


def nccl_options_of(group: dist.ProcessGroup) -> Any:
    return group._get_backend(torch.device("cuda")).options


def new_nccl(group: Any, timeout: datetime.timedelta, options: Any) -> Any:
    """NCCL for the group that torch describes in `group`, set up as `new_group(backend="nccl")` would."""
    if not dist.is_nccl_available() or not torch.cuda.device_count():
        raise InputError("det_nccl needs a GPU and a torch that was built with NCCL. Use det_gloo here.")
    if options is None:
        options = dist.ProcessGroupNCCL.Options()
    elif not isinstance(options, dist.ProcessGroupNCCL.Options):
        raise InputError(f"det_nccl takes ProcessGroupNCCL.Options, not {type(options).__name__}.")
    options = copy.deepcopy(options)  # A native group may have the same object, and read it later.
    # What is unset is negative. NCCL's variables win over this field.
    if options.config.max_ctas < 0 and not _WAITED_FOR.fullmatch(_description_of_the_new_group()):
        options.config.max_ctas = max(MAX_CTAS, options.config.min_ctas)
    options._timeout = timeout
    options.global_ranks_in_group = group.global_ranks_in_group
    options.group_name = group.group_id
    # Under a default group with a `device_id`, torch has the other ranks join a split of its communicator.
    world = dist.group.WORLD
    device = world.bound_device_id if world is not None else None
    parent = distributed_c10d._get_split_source(world) if world is not None and device else None
    if parent is not None:
        options.split_from = parent
        options.split_color = distributed_c10d._process_group_color(group.global_ranks_in_group)
    backend: Any = dist.ProcessGroupNCCL(group.store, group.group_rank, group.group_size, options)
    if parent is not None:
        backend.bound_device_id = device
        backend.eager_connect_single_device(device)
    return backend


def _description_of_the_new_group() -> str:
    """torch passes `group_desc` on only after the backend is made, when NCCL may have connected."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return str(frame and frame.f_locals.get("group_desc"))


def most_ctas(native: Any) -> int | None:
    config = getattr(getattr(native, "options", None), "config", None)
    return config.max_ctas if config is not None and config.max_ctas > 0 else None


def set_native_timeout(native: Any, timeout: datetime.timedelta) -> None:
    (getattr(native, "set_timeout", None) or native._set_default_timeout)(timeout)


def group_batched_p2p(patches: Patches, is_ours: Callable[[Any], bool]) -> None:
    """Make `batch_isend_irecv` launch its operations together on our groups.

    Up to torch 2.13 it does so only when `type(group) is ProcessGroup`. A subclass gets one launch for each,
    and on NCCL two ranks that both send first then wait for each other.
    """
    if "type" not in _TORCH_BATCH.__code__.co_names:
        return

    @functools.wraps(_TORCH_BATCH)
    def batch_isend_irecv(p2p_op_list: list[dist.P2POp]) -> list[dist.Work]:
        distributed_c10d._check_p2p_op_list(p2p_op_list)
        group, device = p2p_op_list[0].group or dist.group.WORLD, p2p_op_list[0].tensor.device
        if group is None or not is_ours(group) or not group._get_backend(device).supports_coalescing:
            return _TORCH_BATCH(p2p_op_list)
        with distributed_c10d._coalescing_manager(group, device, async_ops=True) as manager:
            _TORCH_BATCH(p2p_op_list)
        return manager.works

    patches.set(dist, "batch_isend_irecv", batch_isend_irecv)
    patches.set(distributed_c10d, "batch_isend_irecv", batch_isend_irecv)


def route_all_gather_out(patches: Patches, is_ours: Callable[[Any], bool]) -> None:
    """Make the functional all-gather into a buffer, which Inductor emits, work on our groups.

    Up to torch 2.13 it calls a C++ method that a Python subclass cannot override.
    """
    if hasattr(_C.Backend, "all_gather_single"):
        return
    op = torch.ops._c10d_functional.all_gather_into_tensor_out.default

    def all_gather_out(original: Any, keys: Any, input: Any, size: int, name: Any, *, out: Any) -> Any:
        group = distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name  # type: ignore[arg-type]
        if not is_ours(group):
            return original.call_boxed(keys, input, size, name, out=out)
        _C._register_work(out, call_native(group, "_allgather_base", out, input))
        return out

    library = torch.library.Library("_c10d_functional", "IMPL")
    for key in ("CPU", "CUDA"):
        kernel = functools.partial(all_gather_out, torch.library.get_kernel(op, key))
        library.impl(op, kernel, key, with_keyset=True)
    # The kernels last as long as the library has a reference.
    patches.set(sys.modules[__name__], "_all_gather_library", library)


def inside_torch_batch() -> bool:
    """Whether torch's own `batch_isend_irecv` is among the nearest callers."""
    frame: Any = sys._getframe(1)
    for _ in range(6):
        if frame is None or frame.f_code is _TORCH_BATCH.__code__:
            return frame is not None
        frame = frame.f_back
    return False
