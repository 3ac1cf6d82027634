"""Moving tensors between threads that stand for ranks, in one process or in several."""

import collections
import dataclasses
import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.collectives.work import Done
from megatron_det.errors import DeterminismError
from megatron_det.invariance.hooks.threads import FIRST, Threads
from megatron_det.invariance.placement import Address

_ALL = -1
"""In place of the receiving thread, for a tensor that goes once to each process."""


@dataclasses.dataclass
class _Post:
    """What a thread sends, and a tensor like each that it expects."""

    sent: list[tuple[Address, Tensor]] = dataclasses.field(default_factory=list)
    expected: list[tuple[Address, Tensor]] = dataclasses.field(default_factory=list)
    is_to_all: bool = False


class _Message(Done):
    def __init__(self, complete: Callable[[], None]) -> None:
        super().__init__([])
        self._complete = complete

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._complete()
        return True


class Network:
    """`real` is the group of the stage's ranks. Two of them exchange one message each way when their threads meet."""

    def __init__(self, threads: Threads, real: Any) -> None:
        self._threads, self._real = threads, real
        self._open: dict[int, _Post] = {}

    @property
    def is_inside(self) -> bool:
        return self._threads.is_inside

    def exchange(
        self,
        key: object,
        members: Sequence[Address],
        sent: Tensor | Sequence[Tensor],
        likes: Sequence[Tensor],
    ) -> list[Tensor]:
        """One collective. Other threads may read the same tensors that it returns."""
        parts = [_copy(sent)] * len(members) if isinstance(sent, Tensor) else [_copy(each) for each in sent]
        if len(members) == 1 and self.is_inside:  # Waiting would keep every thread's logits alive at once.
            return [parts[0].view(likes[0].dtype).view(likes[0].shape)]
        pairs = (list(zip(members, each, strict=True)) for each in (parts, likes))
        return self._threads.meet(
            key, _Post(next(pairs), next(pairs), isinstance(sent, Tensor)), self._deliver
        )

    def send(self, peer: Address, tensor: Tensor) -> Done:
        post = self._open.setdefault(self._threads.index, _Post())
        post.sent.append((peer, _copy(tensor)))
        self._threads.publish()
        return _Message(lambda: self._complete(post))

    def receive(self, peer: Address, tensor: Tensor) -> Done:
        post = self._open.setdefault(self._threads.index, _Post())
        post.expected.append((peer, tensor))
        return _Message(lambda: self._complete(post))

    def _complete(self, post: _Post) -> None:
        if self._open.get(self._threads.index) is post:
            del self._open[self._threads.index]
            for (_, tensor), value in zip(
                post.expected, self._threads.meet(FIRST, post, self._deliver), strict=True
            ):
                tensor.data.copy_(value)
            self._threads.publish()  # for a wait on another stream
        self._threads.catch_up()

    def _deliver(self, posts: Mapping[int, _Post]) -> dict[int, list[Tensor]]:
        """A message is known by the other process, the two threads, and how many went that way before it."""
        outgoing: dict[tuple[int, ...], Tensor] = {}
        incoming: dict[tuple[int, ...], Tensor] = {}
        keys: dict[int, list[tuple[int, ...]]] = {}
        for index, post in posts.items():
            routes = [(rank, index, _ALL if post.is_to_all else other) for (rank, other), _ in post.sent]
            numbered = [(*each, 0) for each in routes] if post.is_to_all else _numbered(routes)
            outgoing.update(zip(numbered, (tensor for _, tensor in post.sent), strict=True))
            keys[index] = _numbered([(*peer, _ALL if post.is_to_all else index) for peer, _ in post.expected])
            incoming.update(zip(keys[index], (like for _, like in post.expected), strict=True))
        own = self._real.rank()
        arrived = {key: tensor for key, tensor in outgoing.items() if key[0] == own}
        if {key: each.nbytes for key, each in arrived.items()} != {
            key: like.nbytes for key, like in incoming.items() if key[0] == own
        }:
            raise DeterminismError(
                "This rank's shards have issued different collectives: their sizes differ."
            )
        arrived |= self._transfer(_by_process(outgoing, own), _by_process(incoming, own))
        return {
            index: [
                arrived[key].view(like.dtype).view(like.shape)
                for key, (_, like) in zip(keys[index], post.expected, strict=True)
            ]
            for index, post in posts.items()
        }

    def _transfer(self, outgoing: Mapping[int, Any], incoming: Mapping[int, Any]) -> dict[Any, Tensor]:
        sent = {
            rank: torch.cat([each.view(torch.uint8) for each in its.values()])
            for rank, its in outgoing.items()
        }
        sizes = {rank: [like.nbytes for like in its.values()] for rank, its in incoming.items()}
        buffers = {
            rank: next(iter(its.values())).new_empty(sum(sizes[rank]), dtype=torch.uint8)
            for rank, its in incoming.items()
        }
        operations = [
            dist.P2POp(operation, tensor, group=self._real, group_peer=rank)  # type: ignore[arg-type]
            for operation, tensors in ((dist.irecv, buffers), (dist.isend, sent))
            for rank, tensor in tensors.items()
            if len(tensor)
        ]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        return {
            key: part.clone()  # which aligns it for its own type
            for rank, its in incoming.items()
            for key, part in zip(its, buffers[rank].split(sizes[rank]), strict=True)
        }


def _copy(tensor: Tensor) -> Tensor:
    """Its owner may run on, and change it, before the receiver's turn comes."""
    return tensor.new_empty(tensor.numel()).copy_(tensor.data.reshape(-1))


def _numbered(routes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
    seen: collections.Counter[tuple[int, ...]] = collections.Counter()
    found = []
    for route in routes:
        found.append((*route, seen[route]))
        seen[route] += 1
    return found


def _by_process(messages: Mapping[tuple[int, ...], Tensor], own: int) -> dict[int, dict[Any, Tensor]]:
    """Those of each other process, in an order on which both ends agree."""
    found: dict[int, dict[Any, Tensor]] = collections.defaultdict(dict)
    for key in sorted(key for key in messages if key[0] != own):
        found[key[0]][key] = messages[key]
    return found
