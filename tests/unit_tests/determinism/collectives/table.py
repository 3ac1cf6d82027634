"""The conformance table: every way to reach a collective, for any backend.

A row of `SUMS` gets this rank's operand, and returns what the rank received and which slice of the sum that
should be. The rows that are not floating-point sums are in `table_others.py`.
"""

import dataclasses
import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from megatron_det.collectives import is_fixed_order
from megatron_det.compat.torch.c10d import public

from .reference import expected_sum, operands, raw, tune
from .table_others import OTHERS

SHARE, ALL, FACTOR = 67, slice(None), 0.3
F32, BF16, F16, F64 = torch.float32, torch.bfloat16, torch.float16, torch.float64
PLAIN = [(F32, "SUM"), (BF16, "AVG"), (F16, "SUM"), (F64, "AVG")]
EVERY = [*PLAIN, (F32, "PREMUL_SUM")]
SUMS = {}


@dataclasses.dataclass
class On:
    group: dist.ProcessGroup
    device: torch.device
    reduction: str = "SUM"

    def __post_init__(self):
        self.rank, self.size = self.group.rank(), self.group.size()
        self.mine = slice(self.rank * SHARE, (self.rank + 1) * SHARE)
        self.last = self.size - 1

    @property
    def op(self):
        if self.reduction == "PREMUL_SUM":
            return dist._make_nccl_premul_sum(FACTOR)
        return getattr(dist.ReduceOp, self.reduction)

    @property
    def mesh(self):
        return DeviceMesh.from_group(self.group, self.device.type)

    def of(self, rank, *shape, dtype=F32):
        """A tensor that tells its rank and its elements apart."""
        values = torch.arange(torch.Size(shape).numel(), device=self.device) + 100 * rank + 1
        return values.view(shape).to(dtype)


def sums(cases=EVERY):
    def add(function):
        SUMS[function.__name__] = function, cases
        return function

    return add


@sums()
def all_reduce(on, x):
    dist.all_reduce(x, on.op, on.group)
    return x, ALL


@sums()
def all_reduce_of_a_size_that_does_not_divide(on, x):
    dist.all_reduce(x[:-1], on.op, on.group, async_op=True).wait()
    return x[:-1], slice(-1)


@sums()
def all_reduce_through_a_future(on, x):
    return dist.all_reduce(x, on.op, on.group, async_op=True).get_future().wait()[0], ALL


@sums()
def all_reduce_strided_unlike_other_ranks(on, x):
    matrix = x.view(on.size, SHARE)
    matrix = matrix.T.contiguous().T if on.rank % 2 else torch.stack([matrix, matrix], -1)[..., 0]
    dist.all_reduce(matrix, on.op, on.group)
    return matrix, ALL


@sums(PLAIN[:2])
def all_reduce_scalars_and_empty(on, x):
    for tensor in (x[:0], *x[:12]):
        dist.all_reduce(tensor, on.op, on.group)
    return x[:12], slice(12)


@sums([(F32, "SUM"), (F64, "AVG")])
def all_reduce_complex(on, x):
    even = slice(len(x) // 2 * 2)
    dist.all_reduce(torch.view_as_complex(x[even].view(-1, 2)), on.op, on.group)
    return x[even], even


@sums()
def all_reduce_by_the_groups_own_overload(on, x):
    on.group.allreduce(x, op=on.op).wait()
    return x, ALL


@sums()
def all_reduce_coalesced(on, x):
    dist.all_reduce_coalesced(list(x.tensor_split([5, 5, 40])), on.op, on.group)
    return x, ALL


@sums()
def all_reduce_in_a_coalescing_block(on, x):
    with dist._coalescing_manager(on.group, async_ops=True) as manager:
        for piece in x.tensor_split(2):
            dist.all_reduce(piece, on.op, on.group)
    manager.wait()
    return x, ALL


@sums()
def reduce(on, x):
    before = raw(x)
    dist.reduce(x, op=on.op, group=on.group, group_dst=on.last)
    return (x, ALL) if on.rank == on.last or raw(x) != before else (x[:0], slice(0))


def _scattered(on, x, call):
    out, before = x.new_empty(SHARE), raw(x)
    call(out)
    return (out, on.mine) if raw(x) == before else (x, ALL)


@sums()
def reduce_scatter_tensor(on, x):
    return _scattered(on, x, lambda out: dist.reduce_scatter_tensor(out, x, on.op, on.group))


@sums()
def reduce_scatter_by_the_newest_name(on, x):
    return _scattered(on, x, lambda out: public("reduce_scatter")(out, x, on.op, on.group, True).wait())


@sums()
def reduce_scatter_by_the_oldest_name(on, x):
    options = dist.ReduceScatterOptions()
    options.reduceOp = on.op
    return _scattered(on, x, lambda out: on.group._reduce_scatter_base(out, x, options).wait())


@sums()
def reduce_scatter_list(on, x):
    return _scattered(on, x, lambda out: dist.reduce_scatter(out, list(x.split(SHARE)), on.op, on.group))


@sums()
def reduce_scatter_uneven(on, x):
    edges = [0, *(SHARE * rank * rank // on.size * (rank > 1) for rank in range(1, on.size)), len(x)]
    parts = list(x.tensor_split(edges[1:-1]))
    out = torch.empty_like(parts[on.rank])
    dist.reduce_scatter(out, parts, on.op, on.group)
    return out, slice(edges[on.rank], edges[on.rank + 1])


@sums()
def reduce_scatter_into_its_own_share(on, x):
    public("reduce_scatter")(x[on.mine], x, on.op, on.group)
    return x[on.mine], on.mine


@sums()
def reduce_scatter_into_any_part_of_its_input(on, x):
    out = x[on.rank * 30 :][:SHARE]
    public("reduce_scatter")(out, x, on.op, on.group)
    return out, on.mine


@sums()
def reduce_scatter_in_a_coalescing_block(on, x):
    out, rows = x.new_empty(SHARE), x.view(on.size, SHARE)
    device = on.device if is_fixed_order(on.group) else None  # gloo cannot start a block on a device.
    with dist._coalescing_manager(on.group, device):
        for part in (slice(9), slice(9, None)):
            public("reduce_scatter")(out[part], rows[:, part].flatten(), on.op, on.group)
    return out, on.mine


@sums(PLAIN)
def functional_all_reduce(on, x):
    return functional.all_reduce(x, on.reduction.lower(), on.group) * 1, ALL


@sums(PLAIN)
def functional_all_reduce_coalesced(on, x):
    return torch.cat(functional.all_reduce_coalesced(list(x.split(50)), on.reduction.lower(), on.group)), ALL


@sums(PLAIN)
def functional_reduce_scatter(on, x):
    return functional.reduce_scatter_tensor(x, on.reduction.lower(), 0, on.group) * 1, on.mine


@sums(PLAIN)
def functional_reduce_scatter_into_a_buffer(on, x):
    ops, out = torch.ops._c10d_functional, x.new_empty(SHARE)
    ops.reduce_scatter_tensor_out(x, on.reduction.lower(), on.size, on.group.group_name, out=out)
    return ops.wait_tensor(out), on.mine


@sums(PLAIN[:1])
def backward_of_all_gather(on, x):
    share = x.new_zeros(SHARE, requires_grad=True)
    functional.all_gather_tensor_autograd(share, 0, on.group).backward(x)
    return share.grad * 1, on.mine


@sums(PLAIN[:1])
def compiled(on, x):
    def step(x):
        dist.all_reduce(x, group=on.group)
        return x * 1

    torch.compiler.reset()
    return torch.compile(step, backend="aot_eager" if on.size == 3 else "eager", fullgraph=True)(x), ALL


@sums(PLAIN[:2])
def dtensor_to_replicate(on, x):
    partial = DTensor.from_local(x, on.mesh, [Partial(on.reduction.lower())])
    return partial.redistribute(placements=[Replicate()]).to_local(), ALL


@sums(PLAIN[:2])
def dtensor_to_shard(on, x):
    partial = DTensor.from_local(x, on.mesh, [Partial(on.reduction.lower())])
    return partial.redistribute(placements=[Shard(0)]).to_local(), on.mine


class Dot(torch.nn.Module):
    """The gradient of its weight is its input."""

    def __init__(self, like):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros_like(like))

    def forward(self, x):
        return (self.weight * x).sum()


@sums([(F32, "DDP")])
def ddp(on, x):
    model = torch.nn.parallel.DistributedDataParallel(Dot(x), process_group=on.group)
    model(x).backward()
    return model.module.weight.grad, ALL


@sums([(F32, "AVG")])
def fsdp2(on, x):
    model = fully_shard(Dot(x), mesh=on.mesh)
    model(x).backward()
    return model.weight.grad.to_local(), on.mine


def run_table(group, device, *, native=False):
    """The cases that failed on this rank, for each row. A native group runs the first case of each sum."""
    warnings.simplefilter("ignore", FutureWarning)
    on, failures = On(group, device), {}
    # Whole messages in one round, and chunks of 8 to 32 columns in two.
    chunked = {"scratch": 256 * on.size, "gather": 0}
    levelled = not native and on.size > 1 and len(group.communicator.transport.radices) > 1
    tunings = [{"gather": 0}, {**chunked, "scratch": 1024 * on.size}] if levelled else [{}, chunked, chunked]
    for name, (function, cases) in SUMS.items():
        failures[name] = []
        # Three ranks and GPUs run every case. The other sizes share them out, to keep the suite short.
        variants = range(max(len(cases), 2)) if on.size == 3 or device.type == "cuda" else [on.size]
        if levelled and device.type != "cuda":  # Neighbouring rows take different cases.
            variants = [on.size + len(failures)]
        for variant in [0] if native else variants:
            (dtype, reduction), tuning = cases[variant % len(cases)], tunings[variant % len(tunings)]
            if not native:
                tune(group, **tuning)
            rows = operands(on.size, on.size * SHARE, dtype, seed=len(name))
            try:
                got, part = function(On(group, device, reduction), rows[on.rank].to(device, copy=True))
            except (RuntimeError, ValueError):
                if not native:
                    raise
                failures[name].append("unsupported")
                continue
            scale = {"PREMUL_SUM": FACTOR, "DDP": 1 / on.size}.get(reduction, 1)
            if raw(got) != raw(expected_sum(rows * scale, reduction == "AVG")[part]):
                failures[name].append(f"{reduction} of {dtype} with {tuning}")
    for name, function in {} if native else OTHERS.items():
        failures[name] = [index for index, (got, want) in enumerate(function(on)) if raw(got) != raw(want)]
    return failures
