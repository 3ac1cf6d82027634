"""Passing a small message from every rank to every rank."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.errors import DeterminismError, InputError

_HEADER = 4
_MISTAKES = (DeterminismError, InputError)


class Exchange:
    """An all-gather of JSON values among `groups`: a collection, one process group, or None for all ranks.

    It takes one collective, and a second only when a message is longer than any before it. Bytes are moved
    and never summed, and no rank unpickles what another sends.
    """

    def __init__(self, groups: Any = None) -> None:
        found = [group for group in _spanning(groups) if group.size() > 1]
        # None is the default group of the moment, which a trainer may destroy and make again.
        self._groups = [None if group is dist.group.WORLD else group for group in found]
        self._room, self.is_left = 256, False
        self.rank, self.size = 0, 1
        for group in found:
            self.rank += group.rank() * self.size
            self.size *= group.size()

    @property
    def is_open(self) -> bool:
        return not self._groups or (dist.is_initialized() and not self.is_left)

    def __call__(self, message: Any) -> list[Any]:
        """Every rank's message, in rank order."""
        data = json.dumps(message, separators=(",", ":")).encode()
        if not self._groups:
            return [json.loads(data)]
        while True:
            slots = self._gather(len(data).to_bytes(_HEADER, "little") + data)
            lengths = [int.from_bytes(slot[:_HEADER], "little") for slot in slots]
            if _HEADER + max(lengths) <= self._room:
                texts = (slot[_HEADER : _HEADER + n] for slot, n in zip(slots, lengths, strict=True))
                return json.loads(b"[" + b",".join(texts) + b"]")
            self._room = 2 * (_HEADER + max(lengths))

    def _gather(self, data: bytes) -> list[bytes]:
        room = self._room
        held = torch.frombuffer(bytearray(data[:room].ljust(room)), dtype=torch.uint8)
        for group in (each or dist.distributed_c10d._get_default_group() for each in self._groups):
            held = held.to(_device_of(group))
            gathered = held.new_empty((group.size(), held.numel()))
            dist.all_gather(list(gathered.unbind()), held, group=group)
            held = gathered.view(-1)
        everything = held.cpu().numpy().tobytes()
        return [everything[start : start + room] for start in range(0, len(everything), room)]


class Alone(Exchange):
    """This rank by itself."""

    def __init__(self) -> None:
        self._groups, self.rank, self.size, self.is_left = [], 0, 1, False


def _spanning(groups: Any) -> list[Any]:
    """Groups that reach every rank when gathered over in turn."""
    if not dist.is_initialized():
        return []
    if groups is None:
        return [dist.group.WORLD]
    if isinstance(groups, dist.ProcessGroup):
        return [groups]
    data = getattr(groups, "dp_cp", None) or getattr(groups, "dp", None)
    axes = [group for group in (getattr(groups, "tp", None), data, getattr(groups, "pp", None)) if group]
    if not axes:
        raise TypeError(
            f"groups is {groups!r}. Pass a ProcessGroupCollection, or a process group that has this rank."
        )
    size = math.prod(group.size() for group in axes)
    return [dist.group.WORLD] if size == dist.get_world_size() else axes


def _device_of(group: Any) -> torch.device:
    backend = str(dist.get_backend(group))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or "gloo" in backend or "mpi" in backend:
        return torch.device("cpu")
    return accelerator


class Lockstep:
    """An exchange that also carries faults, so that an error on one rank is raised on all."""

    def __init__(self, exchange: Callable[[Any], list[Any]]) -> None:
        self._exchange = exchange
        self._fault: Exception | None = None

    @contextlib.contextmanager
    def keeping_faults(self) -> Iterator[None]:
        """Keep an error for the next `share`."""
        try:
            yield
        except Exception as error:
            self._fault = self._fault or error

    def share(self, place: str, message: Any = None) -> list[Any]:
        """Every rank's message. Raises on every rank if one has a fault or is somewhere else."""
        return self.judge(self._exchange(self.report(place, message)))

    def report(self, place: str, message: Any = None) -> list[Any]:
        """What this rank sends."""
        fault = self._fault
        kind = next((kind.__name__ for kind in _MISTAKES if isinstance(fault, kind)), None)
        return [place, message, fault and [kind, str(fault)]]

    @staticmethod
    def objections(reports: list[Any]) -> list[Any]:
        """Empty if `judge` would pass them. Otherwise what it needs of them to raise."""
        are_sound = all(place == reports[0][0] and not fault for place, _, fault in reports)
        return [] if are_sound else [[place, None, fault] for place, _, fault in reports]

    def judge(self, reports: list[Any]) -> list[Any]:
        """The second half of `share`, on every rank's `report`."""
        mine = self.report("")[2]
        # A mistake is the lowest rank's, so that all say the same. Any other fault keeps its traceback.
        if self._fault and (not mine[0] or next((each for *_, each in reports if each), mine) == mine):
            raise self._fault
        for rank, (_, _, theirs) in enumerate(reports):
            if theirs:
                mistake = next((kind for kind in _MISTAKES if kind.__name__ == theirs[0]), None)
                raise (mistake(theirs[1]) if mistake else RuntimeError(f"rank {rank} failed: {theirs[1]}"))
        for rank, (their_place, _, _) in enumerate(reports):
            if their_place != reports[0][0]:
                raise InputError(
                    f"the Recorder is at {reports[0][0]} on its rank 0 and at {their_place} on its rank "
                    f"{rank}. Make each of its calls on every rank, with the same step number."
                )
        return [each for _, each, _ in reports]
