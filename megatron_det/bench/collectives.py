"""Timing native, gather-and-fold and fixed-order sums against each other, in one run."""

import collections
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.bench.memory import host_allocations
from megatron_det.collectives import schedule, scratch, shared_memory, sums
from megatron_det.collectives.backends import register_backends
from megatron_det.compat.torch import c10d
from megatron_det.numerics.ordered_sum import accumulator_of, ordered_sum

NATIVE, GATHER, OURS = "native", "gather-and-fold", "fixed-order"

# Gather-and-fold holds every rank's message. Above this many bytes it is left out.
_GATHER_LIMIT = 1 << 30
# Small messages are timed in a burst, so that the barrier's own spread does not count.
_BURST_BYTES, _LONGEST_BURST = 4 << 20, 20


@dataclasses.dataclass(frozen=True)
class Measurement:
    operation: str
    #: The size of the input on each rank.
    bytes: int
    #: For each method, the median over the samples of the slowest rank's time.
    seconds: dict[str, float]
    #: For each method, its time as a multiple of the native one.
    ratio: dict[str, float]
    #: The most tensor memory held at once, beyond the arguments. Native backends allocate out of sight.
    scratch_bytes: dict[str, int]
    #: The most that the fixed-order sum sends out of one node, from its schedule.
    bytes_between_nodes: int


def measure(
    sizes: Sequence[int], dtype: torch.dtype, device: torch.device, samples: int
) -> Iterator[Measurement]:
    """Every rank of the default group, which is a native one, calls this and gets the same times."""
    register_backends()
    ranks = dist.get_world_size()
    for operation in ("all-reduce", "reduce-scatter"):
        for size in sizes:
            # A group of its own, so that the memory which it keeps is this message's.
            ours = dist.new_group(backend=f"det_{dist.get_backend()}")
            groups: dict[str, Any] = {NATIVE: dist.group.WORLD, OURS: ours}
            share = max(1, size // dtype.itemsize // ranks)
            data = torch.zeros(ranks * share, dtype=dtype, device=device)
            out = data if operation == "all-reduce" else data.new_zeros(share)
            methods = {name: functools.partial(_direct, group, out, data) for name, group in groups.items()}
            if data.nbytes * ranks <= _GATHER_LIMIT:
                methods[GATHER] = functools.partial(_gather_and_sum, out, data)
            seconds = _time(methods, data, samples)
            peaks = {name: peak_scratch(call, device) for name, call in methods.items() if name != NATIVE}
            peaks[OURS] += shared_memory.held_bytes()
            yield Measurement(
                operation,
                size,
                seconds,
                {name: value / seconds[NATIVE] for name, value in seconds.items()},
                peaks,
                _bytes_between_nodes(groups[OURS].communicator, data, gather=out is data),
            )
            dist.destroy_process_group(ours)


def _bytes_between_nodes(owner: Any, data: Tensor, *, gather: bool) -> int:
    if owner.alone:
        return 0
    names = c10d.gather_objects(owner.node)
    if gather and sums.takes_one_round(owner.transport, data):
        sent = dict.fromkeys(range(owner.size), data.nbytes)
    else:
        sizes = data.dtype.itemsize, accumulator_of(data.dtype).itemsize
        sent = schedule.bytes_sent(owner.rank, owner.transport.radices, len(data), *sizes, gather=gather)
    leaving = c10d.gather_objects(sum(n for peer, n in sent.items() if names[peer] != names[owner.rank]))
    totals = collections.Counter[str]()
    for name, count in zip(names, leaving, strict=True):
        totals[name] += count
    return max(totals.values())


def _direct(group: Any, out: Tensor, data: Tensor) -> None:
    if out is data:
        dist.all_reduce(data, group=group)
    else:
        c10d.public("reduce_scatter")(out, data, group=group)


def _gather_and_sum(out: Tensor, data: Tensor) -> None:
    rows = data.new_empty((dist.get_world_size(), len(data)))
    c10d.public("all_gather")(rows.view(-1), data)
    ordered_sum(
        rows if out is data else rows.view(len(rows), len(rows), -1)[:, dist.get_rank()].contiguous(), out
    )


def _time(methods: dict[str, Any], data: Tensor, samples: int) -> dict[str, float]:
    def settle() -> None:
        if data.is_cuda:
            torch.cuda.synchronize(data.device)

    burst, names = max(1, min(_BURST_BYTES // data.nbytes, _LONGEST_BURST)), list(methods)
    times = torch.zeros(samples + 1, len(names), dtype=torch.float64)
    for sample in range(samples + 1):  # The first is a warm-up.
        for turn in range(len(names)):
            # Each method follows each of the others equally often.
            column = (sample + turn * (1 if sample // len(names) % 2 else -1)) % len(names)
            dist.all_reduce(data.new_zeros(1))
            settle()
            start = time.perf_counter()
            for _ in range(burst):
                methods[names[column]]()
            settle()
            times[sample, column] = (time.perf_counter() - start) / burst
    times = times.to(data.device)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return dict(zip(names, map(statistics.median, times[1:].T.tolist()), strict=True))


def peak_scratch(call: Callable[[], object], device: torch.device) -> int:
    """The most bytes of tensor memory that `call` holds at once, starting with no scratch in reserve."""
    scratch.release()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    return max(itertools.accumulate(host_allocations(call), initial=0))
