"""Reading the scalars of a TensorBoard folder, without torch."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError
from megatron_det.golden.values import Metrics, Series, as_sample
from megatron_det.numerics.ulp import same_bits
from megatron_det.records.compare import is_measurement

_HEADER = struct.Struct("<QI")  # a record's length, and the length's checksum


def event_files(path: Path) -> list[Path]:
    """`path` if it is an event file, or those under it."""
    found = path.rglob("*tfevents*") if path.is_dir() else [path]
    return sorted(file for file in found if "tfevents" in file.name and file.is_file())


def load_events(path: Path) -> Metrics:
    """Every scalar by step. Where a resumed run logs a step again, the later value counts."""
    notes: list[str] = []
    # By the time of logging, which survives a copy as a file's own time does not.
    scalars = sorted(
        (scalar for file in event_files(path) for scalar in _scalars(file, notes)),
        key=lambda scalar: scalar[0],
    )
    if not scalars:
        state = "is truncated before its first scalar" if notes else "is empty: it has no scalars"
        raise InputError(f"{path} {state}. Name the --tensorboard-dir of a run that took a step.")
    found: dict[str, dict[int, Any]] = {}
    changed: dict[str, int] = {}
    for _, tag, step, value in scalars:
        values = found.setdefault(tag, {})
        if not same_bits(values.get(step, value), value):
            changed.setdefault(tag, step)
        values[step] = as_sample(tag, value)
    notes += [
        f"{tag} was logged again with another value, first at step {step}. The later values count."
        for tag, step in changed.items()
        if not is_measurement(tag)
    ]
    series = {tag: Series(dict(sorted(values.items())), float32=True) for tag, values in found.items()}
    return Metrics(str(path), series, tuple(notes))


def _scalars(file: Path, notes: list[str]) -> Iterator[tuple[float, str, int, float]]:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto import event_pb2, types_pb2
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError(f"Reading {file} needs TensorBoard. Run `pip install tensorboard`.") from None
    for offset, data, checksum in _records(file, notes):
        try:
            event = event_pb2.Event.FromString(data)
        except DecodeError:
            raise _corrupt(file, offset) from None
        for value in event.summary.value:
            # Megatron-LM logs most metrics twice, the second time by samples and not by steps.
            if value.tag.endswith(" vs samples"):
                continue
            if value.HasField("simple_value"):
                number = value.simple_value
            elif value.tensor.dtype == types_pb2.DT_FLOAT and not value.tensor.tensor_shape.dim:
                number = make_ndarray(value.tensor).item()
            else:
                continue
            if _checksum(data) != checksum:
                raise _corrupt(file, offset)
            yield event.wall_time, value.tag, event.step, number


def _records(file: Path, notes: list[str]) -> Iterator[tuple[int, bytes, int]]:
    """Each record's offset, bytes and checksum. TensorBoard's own loaders stop silently at damage."""
    try:
        size = file.stat().st_size
        with open(file, "rb") as stream:
            while (offset := stream.tell()) < size:
                header, length = stream.read(_HEADER.size), size
                if len(header) == _HEADER.size:
                    length, checksum = _HEADER.unpack(header)
                    if _checksum(header[:8]) != checksum:
                        raise _corrupt(file, offset)
                if stream.tell() + length + 4 > size:
                    notes.append(f"{file} is truncated at byte {offset}, as a killed run leaves it.")
                    return
                yield offset, stream.read(length), int.from_bytes(stream.read(4), "little")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}. Check the path.") from None


def _table_entry(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_TABLE = [_table_entry(byte) for byte in range(256)]


def _checksum(data: bytes) -> int:
    """The format's masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _corrupt(file: Path, offset: int) -> InputError:
    return InputError(f"{file} is corrupt at byte {offset}, or is not an event file. Copy it again.")
