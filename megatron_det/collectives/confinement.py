"""A guard against communication that leaves a group."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from megatron_det.collectives.log import call_site, format_site
from megatron_det.collectives.observers import Observer, Operation, observe
from megatron_det.compat.torch import native_calls
from megatron_det.errors import InputError
from megatron_det.text import name_ranks

# On native gloo, our sums are made of messages with such tags. Each is stopped whole, at its first message.
_FIRST_TAG_OF_A_SUM = 1 << 30


@contextlib.contextmanager
def confined_to(group: dist.ProcessGroup) -> Iterator[None]:
    """Raise `InputError`, before any data moves, when this process communicates with a rank outside `group`.

    A collective is allowed on any group whose ranks are all inside, and a send or receive on any group if its
    peer is. It covers native and fixed-order groups, compiled code and every thread, so backward too.
    """
    require_member(group, "confined_to")
    guard = _Guard(dist.get_process_group_ranks(group))
    with observe(guard), native_calls.watched_by(guard.native_call):
        yield


def require_member(group: object, caller: str) -> None:
    if isinstance(group, dist.ProcessGroup):
        return
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise InputError(f"Rank {dist.get_rank()} is not in this group. Call {caller} on its ranks only.")
    raise InputError(
        f"{caller} got {group!r} for its group. Pass a process group; for all ranks, "
        "that is torch.distributed.group.WORLD."
    )


class _Guard(Observer):
    def __init__(self, ranks: Sequence[int]) -> None:
        self._inside = frozenset(ranks)

    def issued(self, operation: Operation) -> None:
        is_message = operation.name in ("send", "recv")
        peer = operation.peer if is_message else None
        self._check(operation.name, operation.ranks if peer is None else [peer])

    def native_call(self, name: str, ranks: Sequence[int] | None, peer: int | None, tag: int) -> None:
        if tag >= _FIRST_TAG_OF_A_SUM:
            name = "a fixed-order sum"
        elif ranks is not None and peer is not None:
            ranks = ranks[peer : peer + 1]
        self._check(name, ranks)

    def _check(self, name: str, ranks: Sequence[int] | None) -> None:
        if ranks is not None and self._inside.issuperset(ranks):
            return
        outside = "ranks unknown to torch" if ranks is None else name_ranks(set(ranks) - self._inside)
        raise InputError(
            f"On rank {dist.get_rank()}, {name} at {format_site(call_site(sys._getframe(1)))} would reach "
            f"{outside}, but this block is confined to {name_ranks(self._inside)}. "
            "Pass that group as `group=`, and name its members with `group_src=`, `group_dst=` or `group_peer=`."
        )
