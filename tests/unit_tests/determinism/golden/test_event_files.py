"""Damage to an event file, at every byte."""

import subprocess
import sys

import pytest

from megatron_det.errors import InputError
from megatron_det.golden.tensorboard_events import load_events

from .files import write_events


@pytest.fixture
def events(tmp_path):
    """The file, its bytes, and where its second step starts."""
    path = tmp_path / "events.out.tfevents.1"
    start = write_events(path, {1: {"lm loss": 5.0}}).stat().st_size
    return path, write_events(path, {1: {"lm loss": 5.0}, 2: {"lm loss": 4.0}}).read_bytes(), start


def test_a_cut_inside_a_record_is_truncation(events):
    path, data, start = events
    for size in range(start + 1, start + 16 + data[start]):  # a record begins with its payload's length
        path.write_bytes(data[:size])
        (note,) = load_events(path).notes
        assert f"is truncated at byte {start}," in note


def test_a_flipped_bit_anywhere_is_corruption(events):
    path, data, _ = events
    for at, byte in enumerate(data):
        path.write_bytes(data[:at] + bytes([byte ^ 1 << at % 8]) + data[at + 1 :])
        with pytest.raises(InputError, match="is corrupt at byte"):
            load_events(path)


def test_reading_imports_neither_torch_nor_tensorflow(events):
    code = (
        "import pathlib, sys; from megatron_det.golden.tensorboard_events import load_events; "
        "load_events(pathlib.Path(sys.argv[1])); assert not {'torch', 'tensorflow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, events[0]], check=True)
