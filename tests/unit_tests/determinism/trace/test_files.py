"""Traces that are cut short, damaged, foreign or superseded."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_det import Recorder
from megatron_det.cli import main
from megatron_det.errors import InputError
from tests.unit_tests.determinism.trace import plain
from tests.unit_tests.determinism.trace.faults import compare, on_call


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    plain.train(folder / "a")
    plain.train(folder / "b", lambda *_: torch.rand(1))
    return folder


def file_of(run):
    (path,) = run.glob("trace/*/rank-0.bin")
    return path


@pytest.fixture
def runs(originals, tmp_path):
    return [shutil.copytree(originals / name, tmp_path / name) for name in "ab"]


def test_the_origin_is_printed_and_in_json_without_torch(runs, capsys):
    assert main(["diff", *map(str, runs)]) == 1
    assert "Origin: step 2, rank 0, blocks.0.dropout, forward, microbatch 0." in capsys.readouterr().out
    code = (
        "import sys; from megatron_det.cli import main; main(sys.argv[1:]); sys.exit('torch' in sys.modules)"
    )
    out = subprocess.check_output([sys.executable, "-c", code, "diff", "--json", *runs])
    assert json.loads(out)["origin"].items() >= {"step": 2, "rank": 0, "module": "blocks.0.dropout"}.items()


def test_a_trace_cut_anywhere_is_read_up_to_its_last_whole_step(runs):
    data = file_of(runs[1]).read_bytes()

    @given(st.integers(0, len(data) - 1) | st.integers(0, 150))
    def check(length):
        file_of(runs[1]).write_bytes(data[:length])
        trace = compare(*runs).trace
        assert "rank-0.bin is cut short" in trace.notes[0]
        assert trace.steps in ([], [1], [1, 2]) and (trace.origin is not None) == (2 in trace.steps)

    check()


def test_a_damaged_byte_never_gives_another_origin(runs):
    data, expected = file_of(runs[1]).read_bytes(), compare(*runs).origin

    @given(st.integers(0, len(data) - 1) | st.integers(0, 150), st.integers(1, 255))
    def check(position, change):
        file_of(runs[1]).write_bytes(
            data[:position] + bytes([data[position] ^ change]) + data[position + 1 :]
        )
        try:
            trace = compare(*runs).trace
        except InputError as error:
            assert "rank-0.bin" in str(error)
        else:
            assert trace.origin == expected or trace.notes

    check()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data, other: b'{"traceEvents": []}', "is not a megatron-det trace"),
        (lambda data, other: other, "is the trace of another run"),
        (lambda data, other: data.replace(b'"rank": 0', b'"rank": 3'), "is another rank's trace"),
        (lambda data, other: data.replace(b'version": 1', b'version": 2'), "Upgrade megatron-det"),
        (lambda data, other: data.replace(b"\n", b"\r\n"), "is not a megatron-det trace"),
    ],
)
def test_a_foreign_trace_gets_one_message(runs, capsys, change, message):
    file_of(runs[1]).write_bytes(change(file_of(runs[1]).read_bytes(), file_of(runs[0]).read_bytes()))
    assert main(["diff", *map(str, runs)]) == 2
    assert message in capsys.readouterr().err


def test_another_runs_trace_folder_is_not_used(runs):
    shutil.rmtree(runs[1] / "trace")
    assert "is missing or empty" in str(compare(*runs))
    shutil.copytree(runs[0] / "trace", runs[1] / "trace")
    assert "holds another run's trace" in str(compare(*runs))


def test_a_crash_keeps_the_whole_steps_and_a_relaunch_supersedes_them(originals, tmp_path):
    def spoil_then_crash(model, batch):
        torch.rand(1)
        model.register_forward_hook(on_call(2, lambda *_: 1 / 0))

    with pytest.raises(ZeroDivisionError):
        plain.train(tmp_path, spoil_then_crash)
    crashed = compare(originals / "a", tmp_path)
    assert (crashed.trace.steps, crashed.origin.step) == ([1, 2], 2)
    with pytest.warns(UserWarning, match="does not repeat"):
        plain.train(tmp_path, trace_steps=range(3, 4))
    relaunched = compare(originals / "a", tmp_path)
    assert relaunched.identical and relaunched.trace.steps == [3]


def test_a_refused_launch_leaves_no_trace(runs):
    before = sorted(runs[0].rglob("*"))
    with (
        pytest.raises(InputError, match="holds another run"),
        Recorder(runs[0], plain.Net(), trace=True) as it,
    ):
        it.step(1)
    assert sorted(runs[0].rglob("*")) == before
