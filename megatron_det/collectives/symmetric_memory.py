"""Large sums on NCCL between ranks that share NVLink, through torch's symmetric memory.

A rank copies its operand to its own segment, and one kernel reads the peers' segments and adds them. The ranks meet
through NCCL, as they do through gloo on the host, so nothing here spins, and a late or dead rank is diagnosed.
"""

import math
import uuid
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.collectives import captures, schedule
from megatron_det.collectives.operands import Sum
from megatron_det.collectives.shared_memory import SharedMemory, gathered, number_of
from megatron_det.collectives.transports import Transport
from megatron_det.compat import nvml
from megatron_det.compat.torch import symmetric
from megatron_det.errors import DeterminismWarning
from megatron_det.numerics.ordered_sum import FUSED_DTYPES, revealing_data

# The kernel counts distances in these, loads one tile of all ranks, and reads this far past the last row.
_UNIT, _MOST_RANKS, _SLACK_BYTES = 256, 128, 8192
_MOST_BYTES, _TRIAL_ELEMENTS = 1 << 30, 1 << 19
#: A reduce-scatter of the rows into the vector, through this memory or without any.
Scatter = Callable[[Tensor, Tensor, "SymmetricMemory | None"], None]


def can_share(radices: tuple[int, ...]) -> bool:
    return 1 < radices[0] <= _MOST_RANKS


def peer_sum(row: Tensor, distances: Tensor, out: Tensor, average: bool, programs: int | None) -> None:
    from megatron_det.numerics.peer_sum_triton import peer_sum_with_triton

    peer_sum_with_triton(row, distances, out, average=average, programs=programs)


class SymmetricMemory(SharedMemory):
    """One segment for each rank of the first of `radices`, with a row for each of them to read."""

    def __init__(
        self, transport: Transport, segment: Tensor, addresses: list[int], radices: tuple[int, ...]
    ) -> None:
        super().__init__(
            transport, (len(segment) - _SLACK_BYTES) // radices[0] // _UNIT * _UNIT, segment.device
        )
        self.radices = radices
        self.kernel: Callable[..., None] = peer_sum
        self._segment, self._place = segment, transport.rank % radices[0]
        distances = [(address - addresses[self._place]) // _UNIT for address in addresses]
        self._distances = torch.tensor(distances, device=segment.device)

    def all_reduce(self, data: Tensor, how: Sum, limit: int) -> None:
        shards, transport = data.view(self._transport.size, -1), self._transport
        self.reduce_scatter(shards[transport.rank], shards, how, limit)
        transport.wait(transport.all_gather(data, shards[transport.rank]))

    def _scatter(self, shards: Tensor, out: Tensor, how: Sum, limit: int) -> None:
        rows = self._segment[: self.slot_bytes * len(shards)].view(shards.dtype).view(len(shards), -1)
        rows[:, : out.numel()].view(shards.shape).copy_(shards)
        self._meet()
        ctas = self._transport.most_ctas  # Ours have a quarter of the threads of NCCL's.
        self.kernel(rows[self._place], self._distances, out.view(-1), how.average, ctas and 4 * ctas)

    def _width(self, parts: Tensor, limit: int) -> int:
        return self.slot_bytes // (parts.itemsize * math.prod(parts.shape[1:-1]))


class NVLink:
    """Decides whether a sum goes through symmetric memory. Each decision is one that all ranks make together."""

    def __init__(
        self, transport: Transport, store: dist.Store, node: str, limit: int, has_one_queue: bool
    ) -> None:
        self._transport, self._store, self._node = weakref.proxy(transport), store, node
        self._nbytes, self._has_one_queue = min(limit // 2, _MOST_BYTES), has_one_queue
        self._radices: tuple[int, ...] | None = None
        self._memory: SymmetricMemory | None = None
        self._verdicts: dict[tuple[torch.dtype, bool], bool] = {}
        #: The part of the scratch that the segment keeps, also if it is then not used.
        self.held_bytes = 0

    def memory_for(
        self, operand: Tensor, how: Sum, scatter: Scatter, may_defer: bool
    ) -> SymmetricMemory | None:
        """`may_defer` is for a sum that overlaps with compute, under one queue, only if it is sent."""
        # A graph's replay is not ordered with the group's other sums, which use the same segment.
        if captures.current is not None or how.factor is not None or how.grid is not None:
            return None
        if operand.dtype not in FUSED_DTYPES:
            return None
        if self._radices is None:
            self._radices = self._survey(operand.device)
        if not self._radices or (may_defer and self._has_one_queue):
            return None
        if not self.held_bytes:
            self.held_bytes = self._nbytes
            self._memory = self._connect(operand.device, self._radices)
        if self._memory is not None and (kind := (operand.dtype, how.average)) not in self._verdicts:
            self._verdicts[kind] = self._matches(self._memory, operand, scatter)
        return self._memory if self._verdicts.get((operand.dtype, how.average)) else None

    def _survey(self, device: torch.device) -> tuple[int, ...]:
        """The radices whose first is the ranks that share NVLink, or none."""
        try:
            gpu, place, made = symmetric.gpu_uuid(device).int, symmetric.sockets(), symmetric.made
        except Exception:
            gpu, place, made = 0, ("", ""), -1
        mine = [*map(number_of, (self._node, *place)), made, self._has_one_queue, uuid.uuid4().int >> 66]
        rows = gathered(
            self._transport, [*mine, *(gpu >> shift & (1 << 48) - 1 for shift in (0, 48, 96))], device
        )
        nodes, hosts, sockets, counts, queues, tokens, *_ = zip(*rows, strict=True)
        self._has_one_queue, self._name = any(queues), f"megatron_det/symmetric/{tokens[0]}"
        radices = schedule.shared_radices(nodes)
        if not can_share(radices) or min(counts) < 0:
            return ()
        rank = self._transport.rank
        near = slice(rank - rank % radices[0], rank - rank % radices[0] + radices[0])
        gpus = {str(uuid.UUID(int=row[-3] | row[-2] << 48 | row[-1] << 96)) for row in rows[near]}
        able = len(gpus) == radices[0] and len(set(counts[near])) == 1
        if len(set(hosts[near])) > 1:
            able &= self._node == nvml.domain()
        else:
            own = str(uuid.UUID(int=gpu))
            able &= len(set(sockets[near])) == 1 and nvml.has_nvlink(own, gpus - {own})
        return radices if gathered(self._transport, [able], device) == [[1]] * len(rows) else ()

    def _connect(self, device: torch.device, radices: tuple[int, ...]) -> SymmetricMemory | None:
        block, place = divmod(self._transport.rank, radices[0])

        def allocated() -> bool:
            # It is kept even after a failure, since freeing it waits for every stream of the device.
            self._segment = symmetric.allocate(self._nbytes, device)
            return True

        def mapped() -> SymmetricMemory:
            name = f"{self._name}/{block}"
            addresses = symmetric.rendezvous(self._segment, self._store, name, place, radices[0])
            return SymmetricMemory(self._transport, self._segment, addresses, radices)

        return self._together(mapped, device) if self._together(allocated, device) else None

    def _matches(self, memory: SymmetricMemory, operand: Tensor, scatter: Scatter) -> bool:
        """Whether sums on this group have the bits of those that are sent. The second would show a stale read."""
        size, rank, errors = self._transport.size, self._transport.rank, []
        columns = min(_TRIAL_ELEMENTS, self._nbytes // 4 // operand.itemsize) // size | 1

        def kernel(*args: Any) -> None:
            try:
                peer_sum(*args)
            except Exception as error:  # This rank must still come to each meeting.
                errors.append(error)

        def compare() -> bool:
            if errors:
                raise errors[0]
            if not torch.equal(*results.view(torch.uint8)):
                raise ArithmeticError(f"its sum of {operand.dtype} has other bits")
            return True

        results, memory.kernel = operand.new_zeros((2, 2, columns)), kernel
        for turn in range(2):
            rows = revealing_data((size, columns), operand.dtype, seed=turn * size + rank)
            rows[:, 0], rows[:, 1 % columns] = -0.0, torch.finfo(rows.dtype).smallest_normal / 4
            rows = rows.to(operand.device)
            scatter(results[0, turn], rows, None)
            scatter(results[1, turn], rows, memory)
        memory.kernel = peer_sum
        return bool(self._together(compare, operand.device))

    def _together(self, step: Callable[[], Any], device: torch.device) -> Any:
        """What `step` returns, or None on every rank if it failed on any."""
        try:
            result = step()
        except Exception as error:
            result, problem = None, str(error)
        agreed = gathered(self._transport, [result is not None], device) == [[1]] * self._transport.size
        if result is None:
            warnings.warn(
                f"Symmetric memory does not work here ({problem}). The group's sums are sent through NCCL instead, "
                "which gives the same bits more slowly.",
                DeterminismWarning,
                stacklevel=2,
            )
        return result if agreed else None
