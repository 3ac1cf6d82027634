"""A verdict of `diff` rests only on what was compared, and says what that was."""

import json
import math
import os
import shutil
import tracemalloc

import pytest
import torch

from megatron_det import Recorder
from megatron_det.records import run as run_format
from megatron_det.records.compare import compare_runs, describe_steps, is_measurement
from megatron_det.records.run import load_run

from .test_diff import record

OURS = {"train_iters": 5, "digest_interval": 1}


@pytest.fixture
def diff(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: command("diff", "a", "b", *flags)


def recorded(folder, steps, resumed_from=0, trace=False):
    model = torch.nn.Linear(1, 1)
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
    with Recorder(folder, model, trace=trace, resumed_from=resumed_from) as recorder:
        for step in steps:
            recorder.step(step, {"lm loss": 1 / step})
    return folder


def drop_line(folder, index):
    lines = (folder / "steps.jsonl").read_text().splitlines(keepends=True)
    del lines[index]
    (folder / "steps.jsonl").write_text("".join(lines))


@pytest.mark.parametrize(
    ("steps", "header", "lost"),
    [
        ([1, 2, 4, 5], {}, "step 3"),
        ([1, 5], {"arguments": OURS}, "3 steps (2 to 4)"),
        ([10, 20, 30, 50], {}, "step 40"),
        ([3, 4, 5], {"launches": [{"first_step": 1}]}, "2 steps (1 to 2)"),
        ([1, 2, 3], {"last_step": 2}, "goes on to step 3"),
    ],
)
def test_an_older_record_that_lost_lines_is_incomplete(diff, tmp_path, steps, header, lost):
    record(tmp_path / "a", range(1, 51))
    record(tmp_path / "b", steps, **header)
    status, text = diff()
    assert status == 1 and text.startswith("Incomplete") and lost in text


@pytest.mark.parametrize(
    ("steps", "header"),
    [
        ([1, 10, 20, 30], {}),
        ([1, 2, 4, 8], {}),
        ([1, 2, 4], {"arguments": OURS | {"iterations_to_skip": [3]}}),
    ],
)
def test_steps_that_were_never_written_are_not_lost(tmp_path, steps, header):
    assert load_run(record(tmp_path / "a", steps, **header)).finished


def test_a_line_lost_among_uneven_steps_is_missed_even_after_a_resume(tmp_path):
    whole, damaged = (recorded(tmp_path / name, [1, 2, 3, 7, 30]) for name in "ab")
    drop_line(damaged, 3)
    assert compare_runs(load_run(whole), load_run(damaged)).verdict == "incomplete"
    for folder in (whole, damaged):
        recorded(folder, [30, 31], resumed_from=2)
    assert load_run(whole).finished and not load_run(damaged).finished


def test_what_only_one_run_has_is_named_metric_by_metric(diff, tmp_path):
    record(tmp_path / "a", changes={2: {"state": None}, 4: {"validation lm loss": 3.0}})
    record(tmp_path / "b", range(1, 7), {step: {"aux-state": "0a"} for step in range(1, 7)})
    status, text = diff()
    assert status == 0 and "num-zeros, state (at 4 steps)." in text
    assert [line for line in text.splitlines() if line.startswith("Not compared")] == [
        "Not compared: validation lm loss at step 4, which only a has.",
        "Not compared: lm loss, grad-norm, num-zeros at step 6, which only b has.",
        "Not compared: state at 2 steps (2, 6), which only b has.",
        "Not compared: aux-state at 6 steps (1 to 6), which only b has.",
    ]
    report = json.loads(diff("--json")[1])
    assert {"metric": "state", "only_in": "b", "steps": {"first": 2, "last": 6, "count": 2}} in report[
        "left_out"
    ]
    assert report["compared_steps"]["state"] == 4
    assert report["not_compared"] == ["aux-state", "validation lm loss"]


def test_a_step_with_nothing_in_common_does_not_count(diff, tmp_path):
    record(tmp_path / "a")
    record(tmp_path / "b", changes={3: dict.fromkeys(("lm loss", "grad-norm", "num-zeros", "state"))})
    assert "over 4 steps (1, 2, 4 to 5)" in diff()[1]


def test_aux_state_is_a_digest_and_its_absence_is_said(diff, tmp_path):
    for name in "ab":
        record(tmp_path / name, changes={3: {"aux-state": f"0{name}"}})
    status, text = diff()
    assert status == 1 and "step 3, aux-state: 0a against 0b" in text
    older = (load_run(record(tmp_path / name)) for name in "cd")
    assert "neither side has aux-state" in str(compare_runs(*older))


@pytest.mark.parametrize(
    "metric", ["memory loss", "validation memory loss", "loss/time", "time-embedding-norm"]
)
def test_a_result_is_compared_whatever_other_words_it_has(diff, tmp_path, metric):
    record(tmp_path / "a", changes={1: {metric: 1.0}})
    record(tmp_path / "b", changes={1: {metric: 2.0}})
    assert diff()[0] == 1


def test_an_evaluation_before_the_first_step_is_compared_and_never_traced(diff, tmp_path):
    untrained = dict.fromkeys(("lm loss", "grad-norm", "num-zeros", "state"))
    for name, loss in (("a", 1.0), ("b", 2.0)):
        record(tmp_path / name, range(6), {0: untrained | {"validation lm loss": loss}}, arguments=OURS)
    status, text = diff()
    assert status == 1 and "step 0 in validation lm loss" in text and "begins in an evaluation" in text
    assert compare_runs(load_run("a"), load_run("b")).steps_to_trace() == (1, 1)


@pytest.mark.parametrize(
    ("metric", "value", "advice"),
    [("aux-state", "0a", "a buffer"), ("validation lm loss", 1.0, "evaluation")],
)
def test_equal_traces_point_to_what_they_do_not_hold(diff, tmp_path, metric, value, advice):
    for name, each in (("a", value), ("b", 2 * value)):
        steps = recorded(tmp_path / name, [1], trace=True) / "steps.jsonl"
        steps.write_text(json.dumps(json.loads(steps.read_text()) | {metric: each}))
    status, text = diff()
    assert status == 1 and advice in text and "outside the model" not in text


def test_times_and_memory_are_still_measurements():
    names = ["iteration-time", "mem-max-allocated-bytes", "throughput", "step_time_ms", "time/forward"]
    assert all(map(is_measurement, names))


def test_runs_that_went_nan_are_said_to_have(diff, tmp_path):
    for name in "ab":
        record(tmp_path / name, changes={step: {"lm loss": math.nan} for step in (4, 5)})
    assert "NaN or infinite: lm loss at 2 steps (4 to 5)" in diff()[1]


@pytest.mark.parametrize("other", ["./a/", "a/run.json", "link", "linked"])
def test_a_record_is_not_compared_with_itself(diff, command, tmp_path, other):
    record(tmp_path / "a")
    os.symlink("a", "link")
    shutil.copytree("a", "linked", copy_function=os.link)
    status, text = command("diff", "a", other)
    assert status == 2 and "one and the same" in text


def test_a_copy_and_a_trace_on_one_side_are_mentioned(diff, tmp_path):
    shutil.copytree(record(tmp_path / "a", arguments={"run_dir": "a"}), "b")
    assert "seems to be a copy" in diff()[1]
    traced = record(tmp_path / "c", launches=[{"trace": {"id": "0"}}])
    assert "Not compared: the trace" in str(compare_runs(load_run("a"), load_run(traced)))


@pytest.mark.parametrize(
    ("steps", "text"),
    [
        ([1, 5, 10, 15, 20], "5 steps (1, 5 to 20 at intervals of 5)"),
        ([1, 2, 3, 9, 12], "5 steps (1 to 3, 9, 12)"),
        ([n * n for n in range(1, 20)], "19 steps (1, 4, 9, 16, 25, 36, and more up to 361)"),
    ],
)
def test_steps_are_described_with_their_gaps(steps, text):
    assert describe_steps(steps) == text


def test_a_long_record_reads_the_same_and_is_not_held_in_memory(diff, tmp_path, monkeypatch):
    a = record(tmp_path / "a", range(1, 4001), {9: {"grad-norm": math.nan, "num-zeros": -0.0}})
    b = record(tmp_path / "b", range(3, 4003), {77: {"state": "0"}})
    in_memory, report = load_run(a).steps, diff("--json")
    monkeypatch.setattr(run_format, "MOST_BYTES_IN_MEMORY", 0, raising=False)
    assert repr(dict(load_run(a).steps)) == repr(in_memory) and diff("--json") == report
    tracemalloc.start()
    try:
        compare_runs(load_run(a), load_run(b))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4000 * 100  # The list of compared steps takes 40 bytes for each.
