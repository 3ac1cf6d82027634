"""Judging real training runs: a few steps of a very small model."""

import json
import tempfile
from pathlib import Path

import pytest

from megatron_det.golden.case_file import load_case
from megatron_det.verify.cases import training
from megatron_det.verify.cases.runner import Runner

from ..golden.files import next_float32

CASE = """\
ENV_VARS:
  GPUS_PER_NODE: 1
  {environment}
MODEL_ARGS:
  --num-layers: 1
  --hidden-size: 32
  --seq-length: 16
  --global-batch-size: 2
  --train-iters: 4
  --deterministic-mode: true
{more}
"""
RESUME = "  --save-interval: 2\nTEST_TYPE: ckpt-resume\n"
EXAMPLE = Path(__file__).parents[4] / "examples" / "pretrain_script.py"

needs_megatron_training = pytest.mark.needs("megatron.training")


@pytest.fixture(scope="module")
def runner():
    with Runner() as runner:
        yield runner


@pytest.fixture
def make(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))  # where a failed case keeps its logs
    (tmp_path / "golden_values" / "case").mkdir(parents=True)

    def make(more="", name="case", environment=""):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "model_config.yaml").write_text(CASE.format(more=more, environment=environment))
        return load_case(tmp_path / name)

    return make


@pytest.fixture(scope="module")
def recorded(runner, tmp_path_factory):
    """This platform's name, and the golden file of the plain case."""
    root = tmp_path_factory.mktemp("recorded")
    for folder in ("golden_values", "case"):
        (root / folder).mkdir()
    (root / "case" / "model_config.yaml").write_text(CASE.format(more="", environment=""))
    outcome = runner.run(load_case(root / "case"), update=True)
    assert outcome.verdict == "updated", str(outcome)
    return outcome.platform, (root / "golden_values" / "case" / f"{outcome.platform}.json").read_text()


@pytest.fixture
def place(tmp_path, make, recorded):
    """Puts the recorded values in place, with `change` applied to the given steps of one metric."""

    def place(metric="lm loss", steps="", change=None, platform=None):
        document = json.loads(recorded[1])
        values = document[metric]["values"]
        values |= {step: change(values[step]) for step in steps}
        path = tmp_path / "golden_values" / "case" / f"{platform or recorded[0]}.json"
        path.write_text(json.dumps(document))
        return path

    return place


@pytest.mark.parametrize("metric", ["lm loss", "grad-norm"])
def test_one_ulp_in_one_step_fails_the_case(runner, make, place, metric):
    place(metric, "3", next_float32)
    outcome = runner.run(make())
    assert outcome.verdict == "failed"
    assert f"{metric}: first differs at step 3" in str(outcome) and "1 float32 ULP apart" in str(outcome)


def test_a_case_that_opts_out_survives_an_ulp_but_not_a_drift(runner, make, place):
    case = make(environment="NON_DETERMINISTIC_RESULTS: 1")
    place("lm loss", "1234", next_float32)
    assert runner.run(case).verdict == "approximate"
    place("lm loss", "1234", lambda loss: 1.1 * loss)
    assert runner.run(case).verdict == "failed"


def test_a_metric_that_the_run_never_logs_fails(runner, make, place):
    place()
    outcome = runner.run(make("METRICS: [lm loss, mtp_1 loss]"))
    assert outcome.verdict == "failed" and "mtp_1 loss" in str(outcome)


def test_required_values_must_cover_the_whole_run(runner, make, place):
    path = place()
    document = json.loads(path.read_text())
    for metric in document.values():
        metric.update(end_step=2, values={step: metric["values"][step] for step in "12"})
    path.write_text(json.dumps(document))
    outcome = runner.run(make(), require_goldens=True)
    assert outcome.verdict == "failed" and "lm loss: no golden values at 2 steps (3 to 4)" in str(outcome)
    outcome = runner.run(make())
    assert outcome.passed and "at 2 steps (3 to 4), which only the first run has" in str(outcome)


def test_a_run_without_digests_fails_against_golden_ones(runner, make, place):
    place()
    outcome = runner.run(make("  --digest-interval: 0\nMETRICS: [lm loss]"), require_goldens=True)
    assert outcome.verdict == "failed" and "state: missing" in str(outcome)


def test_update_shows_what_moved_and_restores_the_same_bytes(runner, make, place, recorded):
    path = place("grad-norm", "2", next_float32)
    outcome = runner.run(make(), update=True)
    assert outcome.verdict == "updated" and "grad-norm: first differs at step 2" in str(outcome)
    assert path.read_text() == recorded[1]


def test_a_new_platform_runs_twice_compares_loosely_and_says_so(runner, make, place):
    place("lm loss", "1234", lambda loss: 1.01 * loss, platform="another-gpu")
    outcome = runner.run(make())
    assert outcome.passed and outcome.verdict == "no-goldens"
    assert [comparison.precision for comparison in outcome.comparisons] == ["bit-exact", "approximate"]
    assert "no golden values for this platform" in str(outcome) and "another-gpu.json" in str(outcome)
    assert not runner.run(make(), require_goldens=True).passed
    place("lm loss", "1234", lambda loss: 1.1 * loss, platform="another-gpu")
    assert not runner.run(make()).passed


def test_a_run_that_does_not_repeat_neither_passes_nor_is_recorded(runner, make, tmp_path, monkeypatch):
    launch = training.Launcher.launch

    def unrepeatable(self, command, request, *rest):
        return launch(self, [*command, "--lr", "0.0010001" if request.perturbed else "0.001"], request, *rest)

    monkeypatch.setattr(training.Launcher, "launch", unrepeatable)
    assert runner.run(make()).verdict == runner.run(make(), update=True).verdict == "failed"
    assert not list((tmp_path / "golden_values").rglob("*.json"))


def test_cases_that_share_values_cannot_overwrite_each_other(runner, make, tmp_path, recorded):
    assert runner.run(make(), update=True).verdict == "updated"
    assert runner.run(make("  --seed: 1\nGOLDEN_VALUES: case", name="other"), update=True).verdict == "failed"
    assert (tmp_path / "golden_values" / "case" / f"{recorded[0]}.json").read_text() == recorded[1]


def test_a_resumed_run_that_strays_fails(runner, make, place):
    place()
    assert runner.run(make(RESUME)).verdict == "bit-exact"
    second = CASE.format(more="  --hidden-dropout: 0.1", environment="")
    outcome = runner.run(make(f"{RESUME}MODEL_ARGS_2:{second.partition('MODEL_ARGS:')[2]}"))
    assert outcome.verdict == "failed" and "lm loss: first differs at step 3" in str(outcome)


def test_a_refused_launch_gives_the_trainers_message(runner, make):
    outcome = runner.run(make("  --data-path: ${CASE_PATH}/absent.txt"))
    assert outcome.verdict == "refused" and "absent.txt: there is no such text file" in str(outcome)


def test_the_command_reaches_the_same_bits_from_new_processes(make, place, command):
    status, text = command("test", make().folder, "--golden", place(platform="mine"), "--json")
    assert status == 0
    assert [case["verdict"] for case in json.loads(text)["cases"]] == ["bit-exact"]


@needs_megatron_training
def test_a_script_gets_the_variables_and_flags_and_its_crash_fails_the_case(make, command, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import os, sys\nraise RuntimeError(f\"{os.environ['NOTE']} {sys.argv[-2:]}\")\n")
    case = make("  --own-flag: a b; c", environment="NOTE: seen")
    status, text = command("test", case.folder, "--script", script)
    assert status == 1 and "RuntimeError: seen ['--own-flag', 'a b; c']" in text


@needs_megatron_training
def test_a_users_own_script_is_recorded_with_what_it_gave_tensorboard_alone(make, command, tmp_path):
    case = make("  --tensorboard-dir: ${TENSORBOARD_PATH}\nMETRICS: [lm loss, learning-rate]")
    status, text = command(
        "test", case.folder, "--script", EXAMPLE, "--golden", tmp_path / "own.json", "--update"
    )
    assert status == 0, text
    recorded = json.loads((tmp_path / "own.json").read_text())
    assert all(
        len(recorded[name]["values"]) == 4 for name in ("lm loss", "grad-norm", "state", "learning-rate")
    )
