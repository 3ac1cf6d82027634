"""The trace's stored format, and its writer. docs/formats.md defines it."""

import contextlib
import enum
import json
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from megatron_det.errors import InputError

FORMAT_VERSION = 1
FOLDER = "trace"
MAGIC = b"megatron-det trace\n"

FRAME = struct.Struct("<qIIII")
"""The step, the length and CRC-32 of the frame's JSON, and the number and CRC-32 of its events."""

EVENT = np.dtype([("label", "<u4"), ("microbatch", "<i4"), ("digest", "<u8"), ("random", "<u8")])
GENERATORS = ("torch's CPU generator", "the GPU's generator", "Megatron's RNG tracker", "Python's or NumPy's")
"""`random` has 16 bits of the state of each, from its low end."""


class Kind(enum.IntEnum):
    START = 0  # a parameter, buffer or optimizer state as the step begins
    CALL = 1
    DATA = 2  # an input of an outermost call
    INPUT = 3
    OUTPUT = 4
    LOSS_GRADIENT = 5  # of an outermost call's output
    OUTPUT_GRADIENT = 6
    INPUT_GRADIENT = 7
    HOOKED_GRADIENT = 8  # what a tensor hook made of a gradient, if it changed it
    PARAMETER_GRADIENT = 9  # of one microbatch
    LOCAL_GRADIENT = 10  # summed over this rank's microbatches
    REDUCED_GRADIENT = 11
    END = 12  # a parameter or optimizer state after the update
    COLLECTIVE_INPUT = 13
    COLLECTIVE_OUTPUT = 14


class Label(NamedTuple):
    """What an event is a digest of. A file states each label once."""

    kind: int
    module: str
    """The global name. For a collective, its group's ranks."""
    item: str = ""
    """The argument, output, parameter or operation."""
    type: str = ""
    """The module's class."""
    stage: int = 0
    recomputed: bool = False
    crosses: bool = False
    """The tensor passes between pipeline stages."""
    portable: bool = True
    """It means the same on another data- or pipeline-parallel layout."""
    piece: tuple[str, int, int, int] | None = None
    """For a shard: which tensor-parallel part, the offset, the number of elements, and the part's."""
    tp_rank: int | None = None
    """Whose event it is, where the rank stands for several. Otherwise it is left out of the file."""


class Vocabulary:
    """One number for each label, in a rank's log, or over all the files that are compared."""

    def __init__(self) -> None:
        self.labels: list[Label] = []
        self._numbers: dict[Label, int] = {}

    def number(self, label: Label) -> int:
        if label not in self._numbers:
            self._numbers[label] = len(self.labels)
            self.labels.append(label)
        return self._numbers[label]


def file_of(run_dir: Path, launch_id: str, rank: int) -> Path:
    return run_dir / FOLDER / launch_id / f"rank-{rank}.bin"


class TraceWriter:
    """Appends one frame for each step. The file is created with the first."""

    def __init__(self, run_dir: Path, launch_id: str, rank: int, place: dict[str, Any]) -> None:
        self.path = file_of(run_dir, launch_id, rank)
        self._header = {"format_version": FORMAT_VERSION, "id": launch_id, "rank": rank, "place": place}
        self._file: BinaryIO | None = None
        self._stated = 0

    def append(self, step: int, labels: list[Label], events: np.ndarray, patterns: dict[str, int]) -> None:
        """`labels` has every label so far. `patterns` has a checksum of each group's sequence of calls."""
        stated = [label[:-1] if label.tp_rank is None else label for label in labels[self._stated :]]
        metadata = json.dumps({"labels": stated, "patterns": patterns}).encode()
        data = events.tobytes()
        try:
            if self._file is None:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self.path.open("xb")
                self._file.write(MAGIC + json.dumps(self._header).encode() + b"\n")
            self._file.write(
                FRAME.pack(step, len(metadata), zlib.crc32(metadata), len(events), zlib.crc32(data))
            )
            self._file.writelines((metadata, data))
            self._file.flush()
        except OSError as error:
            raise InputError(
                f"cannot write the trace {self.path}: {error.strerror}. Choose a --run-dir with free space "
                "that every traced rank can write, or narrow the trace with --trace-steps and --trace-ranks."
            ) from None
        self._stated = len(labels)

    def close(self, *, discard: bool = False) -> None:
        if self._file is None:
            return
        with contextlib.suppress(OSError):  # `append` has reported it; or other ranks still have files here
            self._file.close()
            if discard:
                self.path.unlink()
                self.path.parent.rmdir()
                self.path.parent.parent.rmdir()
