"""Reading a run's traces, one step at a time."""

import contextlib
import dataclasses
import json
import operator
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from megatron_det.errors import InputError, other_format
from megatron_det.records.run import HEADER, Run
from megatron_det.trace.format import (
    EVENT,
    FOLDER,
    FORMAT_VERSION,
    FRAME,
    MAGIC,
    Kind,
    Label,
    Vocabulary,
    file_of,
)

AXES = ("dp", "pp", "tp", "cp", "ep")
_LONGEST_HEADER = 2**20
_LABEL_TYPES = (int, str, str, str, int, bool, bool, bool)


@dataclasses.dataclass(frozen=True, slots=True)
class _Frame:
    offset: int
    count: int
    checksum: int
    patterns: dict[str, int]


class RankTrace:
    """One rank's file. Opening it reads the labels, and skips the events."""

    def __init__(self, path: Path, launch_id: str, rank: int, vocabulary: Vocabulary) -> None:
        self.path, self.rank = path, rank
        self.place: dict[str, Any] = {}
        self._order = np.empty(0, np.int64)
        self.frames: dict[int, _Frame] = {}
        numbers: list[int] = []
        with self._open() as file:
            if self._read_header(file, launch_id):
                numbers = [vocabulary.number(label) for label in self._read_frames(file)]
        self._numbers = np.array(numbers, np.uint32)

    def events(self, step: int) -> np.ndarray:
        """The step's events, with the vocabulary's numbers for their labels."""
        frame = self.frames[step]
        events = np.empty(frame.count, EVENT)
        with self._open() as file:
            file.seek(frame.offset)
            data = events.view(np.uint8).data
            if file.readinto(data) != len(data) or zlib.crc32(data) != frame.checksum:  # type: ignore[attr-defined]
                raise self._unusable(f"is damaged in step {step}")
        if frame.count and events["label"].max() >= len(self._numbers):
            raise self._unusable(f"is damaged in step {step}")
        events["label"] = self._numbers[events["label"]]
        return events

    def global_microbatches(self, local: np.ndarray) -> np.ndarray:
        """As Megatron's sampler assigns them, unless the header has the order. For other models, the count of calls."""
        replica, replicas = self.place.get("dp", (0, 1))
        found = local.astype(np.int64) * replicas + replica
        listed = (local >= 0) & (local < len(self._order))
        found[listed] = self._order[local[listed]]
        return found

    def _read_header(self, file: BinaryIO, launch_id: str) -> bool:
        """False if the file ends inside it."""
        magic, line = file.read(len(MAGIC)), file.readline(_LONGEST_HEADER)
        if not MAGIC.startswith(magic):
            raise self._unusable("is not a megatron-det trace")
        if not line.endswith(b"\n") and len(line) < _LONGEST_HEADER:
            return False
        try:
            header = json.loads(line)
            if (version := header["format_version"]) == FORMAT_VERSION:
                owner, self.place = (header["id"], header["rank"]), dict(header["place"])
                if self.place and not all(_is_position(self.place[axis]) for axis in AXES):
                    raise ValueError
                self._order = np.array([*map(operator.index, self.place.get("microbatches", ()))], np.int64)
        except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
            raise self._unusable("has a damaged header") from None
        if version != FORMAT_VERSION:
            raise other_format(self.path, version, FORMAT_VERSION)
        if owner != (launch_id, self.rank):
            raise self._unusable(
                "is the trace of another run" if owner[0] != launch_id else "is another rank's trace"
            )
        return True

    def _read_frames(self, file: BinaryIO) -> Iterator[Label]:
        size = os.fstat(file.fileno()).st_size
        while len(head := file.read(FRAME.size)) == FRAME.size and any(head):  # a crash may leave zeros
            step, length, metadata_checksum, count, checksum = FRAME.unpack(head)
            offset = file.tell() + length
            if offset + count * EVENT.itemsize > size:
                return
            metadata = file.read(length)
            try:
                if zlib.crc32(metadata) != metadata_checksum or step in self.frames:
                    raise ValueError
                fields = json.loads(metadata)
                yield from map(_label, fields["labels"])
                self.frames[step] = _Frame(offset, count, checksum, dict(fields["patterns"]))
            except (ValueError, KeyError, TypeError, RecursionError):
                raise self._unusable(f"is damaged at byte {offset - length}") from None
            file.seek(offset + count * EVENT.itemsize)

    @contextlib.contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file:
                yield file
        except OSError as error:
            raise self._unusable(f"cannot be read ({error.strerror})") from None

    def _unusable(self, problem: str) -> InputError:
        return InputError(
            f"{self.path} {problem}. Copy the run folder again, or move {self.path.parents[1]} away to "
            "compare the records alone."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class LaunchTrace:
    size: int
    """The number of ranks in the job, traced or not."""
    files: list[RankTrace]


class RunTrace:
    """The traces of a run. A step's trace is that of the launch which wrote the step's line."""

    def __init__(self, run: Run, vocabulary: Vocabulary) -> None:
        self.run = run
        self.notes: list[str] = []
        self.steps: dict[int, LaunchTrace] = {}
        written: dict[int, list[int]] = {}
        for step in run.steps:
            written.setdefault(id(run.launch_at(step)), []).append(step)
        for launch in run.launches:
            if launch.get("trace") and id(launch) in written:
                self._add(launch, written[id(launch)], vocabulary)

    def _add(self, launch: dict[str, Any], steps: list[int], vocabulary: Vocabulary) -> None:
        try:
            launch_id, (first, last), size = (
                launch["trace"]["id"],
                launch["trace"]["steps"],
                int(launch["ranks"]),
            )
            if not re.fullmatch("[0-9a-f]+", launch_id):
                raise ValueError
            asked = len(launch["trace"]["ranks"] or range(size))
            steps = [s for s in steps if (first is None or first <= s) and (last is None or s <= last)]
        except (ValueError, KeyError, TypeError, OverflowError):
            raise InputError(
                f"{self.run.path / HEADER} has a damaged entry for its trace. Copy it again."
            ) from None
        if not steps:
            return
        folder = file_of(self.run.path, launch_id, 0).parent
        names = (re.fullmatch(r"rank-(0|[1-9][0-9]*)\.bin", path.name) for path in folder.glob("*.bin"))
        ranks = sorted(int(name[1]) for name in names if name)
        if not ranks:
            others = any(folder.parent.glob("*/*.bin")) and len(self.run.launches) == 1
            found = f"{self.run.path / FOLDER} holds another run's trace, and " if others else ""
            self.notes.append(f"{found}{folder} is missing or empty. Copy the whole run folder.")
            return
        if len(ranks) < asked:
            self.notes.append(
                f"{folder} has {len(ranks)} of {asked} ranks' files. Collect the rest from their nodes."
            )
        files = [
            RankTrace(file_of(self.run.path, launch_id, rank), launch_id, rank, vocabulary) for rank in ranks
        ]
        if short := [file for file in files if steps[-1] not in file.frames]:
            whole = max(short[0].frames, default=None)
            more = f", as are {len(short) - 1} more files" if len(short) > 1 else ""
            where = "before its first step" if whole is None else f"after step {whole}"
            self.notes.append(f"{short[0].path} is cut short {where}{more}. Only whole steps were compared.")
        trace = LaunchTrace(size, files)
        self.steps.update({step: trace for step in steps if any(step in file.frames for file in files)})


def _is_position(value: Any) -> bool:
    return len(value) == 2 and all(type(each) is int for each in value) and 0 <= value[0] < value[1] < 2**31


def _label(fields: Any) -> Label:
    complete: Any = [*fields, None]
    *plain, piece, tp_rank = complete[: len(Label._fields)]
    if len(fields) > len(Label._fields) or not (
        tp_rank is None or (type(tp_rank) is int and 0 <= tp_rank < 2**31)
    ):
        raise ValueError
    if tuple(map(type, plain)) != _LABEL_TYPES or not 0 <= plain[4] < 2**31:
        raise ValueError
    if piece is not None and tuple(map(type, piece)) != (str, int, int, int):
        raise ValueError
    return Label(Kind(plain[0]), *plain[1:])._replace(piece=piece and tuple(piece), tp_rank=tp_rank)
