"""The flags, verify's traced rerun, and the exit status of a drifted replica."""

import json
import subprocess
import sys

import pytest
import torch

from megatron_det.cli import main
from megatron_det.runtime.settings import RunSettings
from megatron_det.trainer import arguments
from megatron_det.verify import launches
from tests.unit_tests.determinism.trace import plain


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ("--trace-steps 410:412", "trace_steps", range(410, 413)),
        ("--trace-steps 7", "trace_steps", range(7, 8)),
        ("--trace-steps :7", "trace_steps", range(8)),
        ("--trace-steps 7:", "trace_steps", range(7, 2**62)),
        ("--trace-ranks 4-6,0", "trace_ranks", [0, 4, 5, 6]),
    ],
)
def test_the_flags_reach_the_recorder(flags, name, expected):
    assert (
        RunSettings.of(arguments.parse_arguments(flags.split()), run_dir="run").recorder_options[name]
        == expected
    )


@pytest.mark.parametrize(
    "flag", ["--trace-steps=5:2", "--trace-steps=:", "--trace-ranks=3-1", "--trace-ranks=a"]
)
def test_a_mistyped_flag_shows_its_form(flag, capsys):
    with pytest.raises(SystemExit):
        arguments.parse_arguments([flag])
    assert "such as" in capsys.readouterr().err


def test_a_trace_needs_a_run_dir(capsys):
    assert main(["pretrain", "--trace"]) == 2
    assert "Pass --run-dir" in capsys.readouterr().err


@pytest.fixture
def verified(monkeypatch, tmp_path, capsys):
    """Runs verify on the plain model. Each perturbed launch goes wrong at the next of `fault_steps`."""

    def run(fault_steps, *flags):
        fault_steps, traced = iter(fault_steps), []

        def launch(recipe, run_dir, nproc, *more, perturbed=False):
            args = arguments.parse_arguments([*recipe.flags, *more])
            traced.extend([args.trace_steps] * perturbed)
            steps = range(1, (args.exit_interval or 5) + 1)
            at = next(fault_steps) if perturbed else None
            plain.train(
                run_dir,
                lambda *_: torch.rand(1),
                at=at,
                steps=steps,
                **RunSettings.of(args, run_dir=run_dir).recorder_options,
            )

        monkeypatch.setattr(launches.Recipe, "launch", launch)
        status = main(["verify", "--json", "--run-dir", str(tmp_path), *flags])
        return status, json.loads(capsys.readouterr().out), traced

    return run


@pytest.mark.parametrize(
    ("fault_steps", "flags", "traced", "step"),
    [
        ([3, 3], "", [None, (3, 3)], 3),
        ([4, 4], "--digest-interval 2", [None, (3, 4)], 4),
        ([3, 2, 2], "", [None, (3, 3), (1, 3)], 2),
        ([3, 4, 5], "", [None, (3, 3), (1, 5)], 5),
        ([3], "--trace", [None], 3),
        ([None, 3, 3], "--layouts 1x1,2x1,3x1", [None, None, (3, 3)], 3),
    ],
)
def test_verify_traces_the_steps_that_matter_and_gives_the_origin(verified, fault_steps, flags, traced, step):
    status, report, launches = verified([*fault_steps, step], *flags.split())
    assert (status, launches) == (1, [*traced, (step, step)])
    assert report["origin"]["operator"] == "aten.bernoulli_"
    assert (report["origin"]["step"], report["origin"]["module"]) == (step, "blocks.0.dropout")


def test_verify_still_fails_when_the_difference_does_not_come_again(verified):
    status, report, _ = verified([3, None, None])
    assert (status, report["verdict"], report["origin"]) == (1, "differs", None)
    assert "did not come again" in report["trace"]["notes"][-1]


def test_verify_keeps_the_module_when_the_operator_does_not_differ_again(verified):
    status, report, _ = verified([3, 3, None])
    assert (status, report["origin"]["module"], report["origin"]["operator"]) == (1, "blocks.0.dropout", None)
    assert "No operator differed" in report["trace"]["notes"][-1]


def test_verify_does_not_rerun_what_is_identical(verified):
    assert verified([None])[::2] == (0, [None])


DRIFTING = """
import sys, torch
from megatron_det import Recorder
from megatron_det.launch.launcher import run_job

def train():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    with Recorder(None, model, check_replicas=2) as recorder:
        for step in range(1, 9):
            if (step, torch.distributed.get_rank()) == (3, 1):
                model[0].bias.data.view(torch.int32)[0] ^= 1
            recorder.step(step)

if __name__ == "__main__":
    sys.exit(run_job(train, (), 3, backend="gloo"))
"""


def test_a_drifted_replica_ends_the_job_with_one_message_and_status_1(tmp_path):
    (script := tmp_path / "drifting.py").write_text(DRIFTING)
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert ended.stderr.count("at step 4: rank 1 drifted from ranks 0, 2 in 0.bias.") == 1
