import argparse
import contextlib
import enum
import json
import math
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_det import DeterminismWarning, Recorder
from megatron_det.errors import InputError
from megatron_det.records import fingerprint
from megatron_det.records.arguments import storable
from megatron_det.records.compare import compare_runs
from megatron_det.records.run import load_run
from megatron_det.testing import run_on_ranks

pytestmark = pytest.mark.filterwarnings("error::megatron_det.errors.DeterminismWarning")


def train(folder, steps, *, start=0, seed=1, crash=None, drift_at=None, **options):
    """A run whose one weight is `seed + step` after each step."""
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(seed + start)
    with Recorder(folder, model, **{"arguments": {"seed": seed}, **options}) as recorder:
        for step in range(start + 1, steps + 1):
            model.weight.data += 1
            recorder.step(step, {"lm loss": 1 / step + (step >= (drift_at or math.inf))})
        if crash:
            crash()


def crashed(folder, steps, **options):
    with pytest.raises(ZeroDivisionError):
        train(folder, steps, crash=lambda: 1 / 0, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_numbers_round_trip_exactly(tmp_path):
    values = {"a": 0.1 + 0.2, "b": -0.0, "c": 5e-324, "d": math.inf, "e": math.nan, "f": 2**63 + 1}
    tensors = {"g": torch.tensor([0.1], dtype=torch.bfloat16), "h": torch.tensor(7), "absent": None}
    with Recorder(tmp_path, torch.nn.Linear(1, 1), digest_interval=0) as recorder:
        recorder.step(1, values | tensors)
    assert repr(load_run(tmp_path).steps) == repr({1: values | {"g": 0.10009765625, "h": 7}})


def test_the_interval_thins_out_the_digest(tmp_path):
    train(tmp_path, 5, digest_interval=2)
    assert [step for step, line in load_run(tmp_path).steps.items() if "state" in line] == [2, 4]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_recording_changes_no_bit_and_draws_no_number(tmp_path, device):
    def run(recorded):
        random.seed(0)
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Dropout()).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        with Recorder(tmp_path, model, optimizer) if recorded else contextlib.nullcontext() as recorder:
            for step in range(1, 4):
                (loss := model(torch.randn(4, 9, device=device)).square().sum()).backward()
                optimizer.step()
                if recorder:
                    recorder.step(step, {"lm loss": loss})
        return model[0].weight.view(torch.int32).tolist(), torch.rand(1).item(), random.random()

    assert run(True) == run(False)
    assert len({line["state"] for line in load_run(tmp_path).steps.values()}) == 3
    assert (load_run(tmp_path).header["platform"]["device"] == "cpu") == (not torch.cuda.device_count())


@pytest.mark.parametrize(
    ("error", "finished"),
    [(SystemExit(0), True), (SystemExit(), True), (SystemExit(3), False), (KeyboardInterrupt(), False)],
)
def test_only_a_clean_end_counts_as_finished(tmp_path, error, finished):
    def leave():
        raise error

    with pytest.raises(type(error)):
        train(tmp_path, 2, crash=leave)
    assert load_run(tmp_path).finished == finished


@pytest.mark.parametrize("resumed_from", [10, None])
def test_a_resume_into_the_record_equals_a_straight_run(tmp_path, resumed_from):
    straight, resumed = tmp_path / "straight", tmp_path / "resumed"
    train(straight, 20)
    crashed(resumed, 15)
    with open(resumed / "steps.jsonl", "a") as file:
        file.write('{"step": 16, "lm lo')
    train(resumed, 20, start=10, resumed_from=resumed_from)

    lines = (straight / "steps.jsonl").read_text().splitlines()
    assert (resumed / "steps.jsonl").read_text().splitlines() == lines
    assert (resumed / "superseded-2.jsonl").read_text().splitlines() == lines[10:15]
    run = load_run(resumed)
    assert [(each["status"], each["first_step"]) for each in run.launches] == [
        ("failed", 1),
        ("finished", 11),
    ]
    assert compare_runs(load_run(straight), run).identical


def test_a_replay_warns_once_at_its_first_mismatch(tmp_path):
    crashed(tmp_path, 15)
    with pytest.warns(DeterminismWarning, match="Step 13 does not repeat.*lm loss") as caught:
        train(tmp_path, 20, start=10, resumed_from=10, drift_at=13)
    assert len(caught) == 1


def test_evaluations_join_their_step_and_overwrite_nothing(tmp_path):
    with Recorder(tmp_path, torch.nn.Linear(1, 1), digest_interval=0) as recorder:
        recorder.evaluation(0, {"lm loss": 9.0})
        recorder.step(1, {"lm loss": 1.0})
        recorder.evaluation(1, {"lm loss": 2.0})
        recorder.evaluation(1, {"lm loss": torch.tensor(3.0)})
        recorder.evaluation(1, {"lm loss": 4.0}, name="test")
        recorder.step(2, {"lm loss": 5.0})
    assert load_run(tmp_path).steps == {
        0: {"validation lm loss": 9.0},
        1: {"lm loss": 1.0, "validation lm loss": 2.0, "validation lm loss (2)": 3.0, "test lm loss": 4.0},
        2: {"lm loss": 5.0},
    }


def test_a_launch_that_only_evaluates_keeps_the_line_of_its_checkpoint(tmp_path):
    train(tmp_path, 2)
    before = dict(load_run(tmp_path).steps)
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(3)
    with Recorder(tmp_path, model, resumed_from=2) as recorder:
        recorder.evaluation(2, {"lm loss": 7.0}, name="test")
    assert load_run(tmp_path).steps == {1: before[1], 2: {**before[2], "test lm loss": 7.0}}


def test_a_replayed_evaluation_that_differs_warns(tmp_path):
    def launch(value):
        with Recorder(tmp_path, torch.nn.Identity(), arguments={}) as recorder:
            recorder.step(1)
            recorder.evaluation(1, {"lm loss": value})
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        launch(1.0)
    with pytest.raises(KeyboardInterrupt), pytest.warns(DeterminismWarning, match="validation lm loss"):
        launch(2.0)


def test_a_resume_from_another_state_warns(tmp_path):
    train(tmp_path, 3)
    with pytest.warns(DeterminismWarning, match="state after step 3"):
        train(tmp_path, 4, start=3, resumed_from=3, seed=2, arguments={"seed": 1})


@pytest.mark.parametrize("resumed_from", [0, None])
@pytest.mark.parametrize("options", [{}, {"arguments": None}])
def test_a_run_that_died_before_its_first_checkpoint_starts_again(tmp_path, resumed_from, options):
    crashed(tmp_path, 2, **options)
    train(tmp_path, 4, resumed_from=resumed_from, **options)
    run = load_run(tmp_path)
    assert (run.finished, list(run.steps), len(run.launches)) == (True, [1, 2, 3, 4], 2)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (train, {}),
        (train, {"resumed_from": 0}),
        (crashed, {"seed": 2}),
        (crashed, {"seed": 2, "resumed_from": 0}),
        (crashed, {"seed": 2, "arguments": None}),
        (crashed, {"seed": 9, "start": 2}),
        (crashed, {"seed": 9, "start": 2, "resumed_from": 2}),
        (crashed, {"seed": 9, "start": 2, "resumed_from": 2, "arguments": None}),
    ],
)
def test_another_run_is_refused_and_nothing_is_overwritten(tmp_path, first, second):
    first(tmp_path, 3)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="holds another run"):
        train(tmp_path, 5, **second)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["run.json", "steps.jsonl"])
def test_a_foreign_file_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="holds another run"):
        train(tmp_path, 1)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_live_run_keeps_its_folder_and_a_killed_one_is_unfinished(tmp_path):
    code = (
        "import pathlib, sys\n"
        "from megatron_det.records.writer import RecordWriter\n"
        "launch = dict.fromkeys(['resumed_from', 'guarantee', 'arguments', 'platform'])\n"
        "writer = RecordWriter(pathlib.Path(sys.argv[1]), launch)\n"
        "writer.append(1, {'lm loss': 1.0}); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as job:
        job.stdout.readline()
        with pytest.raises(InputError, match="writing to it now"):
            train(tmp_path, 2)
        job.send_signal(signal.SIGKILL)
    assert "was killed after step 1" in load_run(tmp_path).unfinished_because
    train(tmp_path, 2)
    assert load_run(tmp_path).finished


@pytest.mark.parametrize(
    ("step", "metrics", "message"),
    [
        (1, {}, "step 1 follows step 1"),
        (2, {"loss": torch.ones(2)}, r"shape \(2,\)"),
        (2, {"loss": "high"}, "is a str"),
        (2, {"state": 1}, "is named 'state'"),
        (2, {"aux-state": 1}, "is named 'aux-state'"),
    ],
)
def test_a_bad_step_is_named(tmp_path, step, metrics, message):
    with pytest.raises(InputError, match=message), Recorder(tmp_path, torch.nn.Linear(1, 1)) as recorder:
        recorder.step(1)
        recorder.step(step, metrics)


def test_arguments_become_json_without_secrets():
    arguments = argparse.Namespace(
        wandb_api_key="hunter2",
        env={"HF_TOKEN": "hunter2", "dbPassword": "hunter2"},
        data="https://me:hunter2@localhost/x?a=1&token=hunter2",
        argv=["--api-key", "hunter2", "--auth-token=hunter2", "--lr", "3"],
        command="train --hf-token hunter2 --lr 3",
        tokenizer_type="GPT2",
        eod_token=50256,
        odd=[Path("/a"), torch.bfloat16, enum.Enum("Kind", "auto").auto, {2, 1}, math.inf, object(), len],
    )
    arguments.cycle = arguments
    stored = storable(arguments)
    assert "hunter2" not in json.dumps(stored, allow_nan=False)
    assert (stored["tokenizer_type"], stored["eod_token"], stored["argv"][3:]) == (
        "GPT2",
        50256,
        ["--lr", "3"],
    )
    assert stored["odd"] == [
        "/a",
        "torch.bfloat16",
        "auto",
        [1, 2],
        "inf",
        "<builtins.object>",
        "builtins.len",
    ]


def test_the_fingerprint_has_numerics_variables_and_no_others(monkeypatch):
    monkeypatch.delenv("NCCL_ALGO", raising=False)
    before = fingerprint.take()
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    monkeypatch.setenv("WANDB_API_KEY", "hunter2")
    after = json.loads(json.dumps(fingerprint.take())) | {"python": "4.0"}
    assert fingerprint.changes(before, after) == ["environment.NCCL_ALGO was unset and is Ring"]


def _on_four_ranks(folder):
    rank, seen = dist.get_rank(), {}
    model = torch.nn.Linear(1, 1)
    group = dist.new_group([1, 2, 3])
    if rank:
        with Recorder(folder / "subgroup", model, groups=group) as recorder:
            metrics = {"grad-norm": float(rank), "lm loss": 0.5 if rank == 3 else None}
            seen["line"] = recorder.step(1, metrics)
            seen["long"] = recorder.step(2, {f"metric {n}": n / 7 for n in range(99)} if rank == 2 else {})
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                recorder.step(3, metrics)
            seen["collectives"] = [
                event.name for event in profile.events() if event.name.startswith("c10d::")
            ]

    def outcome(name, step):
        try:
            with Recorder(folder / name, model) as recorder:
                for number in (1, 2, 3):
                    step(recorder, number)
        except InputError as error:
            return str(error)

    def fill_the_disk(recorder, number):
        if rank == 0 and number == 2:
            os.dup2(os.open("/dev/full", os.O_WRONLY), recorder._writer._steps.fileno())
        recorder.step(number)

    seen["faults"] = [
        outcome("subgroup", Recorder.step),
        outcome("full", fill_the_disk),
        outcome("metric", lambda recorder, n: recorder.step(n, {"x": [] if rank == 2 else 1})),
        outcome("apart", lambda recorder, n: (rank == 3 and n == 3) or recorder.step(n)),
    ]
    return seen


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, run_on_ranks(_on_four_ranks, 4, folder, timeout=120)


def test_a_group_without_rank_zero_merges_its_metrics(ranks):
    folder, seen = ranks
    run = load_run(folder / "subgroup")
    assert run.finished
    assert (run.steps[1]["grad-norm"], run.steps[1]["lm loss"], run.steps[2]["metric 98"]) == (1.0, 0.5, 14.0)
    assert all((rank["line"], rank["long"]) == (run.steps[1], run.steps[2]) for rank in seen[1:])


def test_a_step_costs_one_gather(ranks):
    assert ranks[1][1]["collectives"] == ["c10d::allgather_"]


@pytest.mark.parametrize(
    ("index", "message"), list(enumerate(["another run", "No space left", "'x' is a list", "its rank 3"]))
)
def test_a_fault_on_one_rank_reaches_them_all(ranks, index, message):
    assert all(message in rank["faults"][index] for rank in ranks[1])


def _over_the_default_group(folder):
    torch.manual_seed(0)
    with Recorder(folder, torch.nn.Linear(99, 99).cuda()) as recorder:
        return recorder.step(1, {"lm loss": torch.ones(1, device="cuda")})


@pytest.mark.gpu
def test_ranks_on_a_gpu_record_the_line_of_a_cpu(tmp_path):
    torch.manual_seed(0)
    with Recorder(tmp_path / "cpu", torch.nn.Linear(99, 99)) as recorder:
        expected = recorder.step(1, {"lm loss": 1.0})
    assert run_on_ranks(_over_the_default_group, 2, tmp_path / "gpu", backend="det_gloo") == [expected] * 2
