"""Reading the scalars of a TensorBoard folder, without torch."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError
from megatron_det.golden.values import Metrics, Series, as_sample
from megatron_det.numerics.ulp import same_bits
from megatron_det.records.metrics import is_measurement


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
    return Metrics(str(path), series, tuple(notes), from_tensorboard=True)


def _scalars(file: Path, notes: list[str]) -> Iterator[tuple[float, str, int, float]]:
    try:
        from google.protobuf.message import DecodeError
        from tensorboard.compat.proto import event_pb2, types_pb2
        from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise InputError(f"Reading {file} needs TensorBoard. Run `pip install tensorboard`.") from None
    offset = 0
    try:
        # TensorBoard's loaders, which wrap this reader, stop silently at damage.
        reader = pywrap_tensorflow.PyRecordReader_New(str(file))
        while True:
            reader.GetNext()
            event = event_pb2.Event.FromString(reader.record())
            offset += len(reader.record()) + 16  # its length and two checksums
            for value in event.summary.value:
                # Megatron-LM logs most metrics twice, the second time by samples and not by steps.
                if value.tag.endswith(" vs samples"):
                    continue
                if value.HasField("simple_value"):
                    yield event.wall_time, value.tag, event.step, value.simple_value
                elif value.tensor.dtype == types_pb2.DT_FLOAT and not value.tensor.tensor_shape.dim:
                    yield event.wall_time, value.tag, event.step, make_ndarray(value.tensor).item()
    except errors.OutOfRangeError:
        return
    except (errors.DataLossError, DecodeError) as error:
        if not re.search(r"has truncated record in [a-z ]+$", str(error)):
            raise InputError(
                f"{file} is corrupt at byte {offset}, or is not an event file. Copy it again."
            ) from None
        notes.append(f"{file} is truncated at byte {offset}, as a killed run leaves it.")
    except (OSError, errors.NotFoundError) as error:
        raise InputError(f"cannot read {file}: {error}. Check the path.") from None
