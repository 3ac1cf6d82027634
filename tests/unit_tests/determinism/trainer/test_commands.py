"""The commands as users type them, in new processes."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from megatron_det import cli
from megatron_det.records.run import load_run

from ..integrations.test_examples import SCRIPT, needs_training
from .runs import DROPOUT, SHARDED, TINY, steps

ROOT = Path(__file__).parents[4]
SMALL = f"{TINY} --num-layers 2 --global-batch-size 6"


def start(arguments, module="megatron_det", **options):
    command = [sys.executable, "-m", module, *shlex.split(arguments)]
    return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)


def finish(process):
    out, err = process.communicate()
    return process.returncode, out, err


def wait_for_step(process, step):
    for line in process.stdout:
        if line.split("/")[0].split() == ["step", str(step)]:
            return psutil.Process(process.pid).children(recursive=True)
    raise AssertionError(process.stderr.read())


def assert_all_end(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert processes
    deadline = time.monotonic() + 60
    while any(map(running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


FULL = f"pretrain {SMALL} --deterministic-collectives {DROPOUT} {SHARDED} --data-path {ROOT / 'LICENSE'}"


@pytest.fixture(scope="module")
def verified(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    flags = FULL.removeprefix("pretrain")
    return folder, *finish(
        start(f"verify --nproc 3 {flags} --json --run-dir {folder} --tensorboard-dir unused")
    )


def test_verify_trains_on_text_and_finds_every_step_identical(verified):
    folder, status, out, err = verified
    assert status == 0, err
    assert json.loads(out)["identical"] and json.loads(out)["steps"]["count"] == 20
    assert steps(folder / "first")[-1]["lm loss"] < steps(folder / "first")[0]["lm loss"] - 0.5
    assert "step 20/20" in err and "Warning" not in err
    assert list((folder / "second-tensorboard").glob("events.*")) and not Path("unused").exists()
    assert json.loads(out)["arguments"] == {}


def test_a_run_killed_at_step_15_resumes_into_the_same_record(verified, tmp_path):
    command = f"{FULL} --nproc 3 --run-dir {tmp_path}/run --save {tmp_path}/s --load {tmp_path}/s --save-interval 10"
    process = start(command)
    ranks = wait_for_step(process, 15)
    process.kill()
    finish(process)
    assert_all_end(ranks)
    assert not load_run(tmp_path / "run").finished
    status, out, err = finish(start(command))
    assert (status, err) == (0, "") and "resumed after step 10" in out
    assert steps(tmp_path / "run") == steps(verified[0] / "first")


def test_two_torchrun_nodes_give_the_bits_of_one(verified, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {port} --local-addr 127.0.0.1"
    nodes = [
        start(
            f"{job} --node-rank {node} --nproc-per-node {ranks} -m megatron_det -- {FULL} --exit-interval 3 "
            f"--run-dir {tmp_path}/run",
            module="torch.distributed.run",
        )
        for node, ranks in enumerate([2, 1])
    ]
    for status, _, err in map(finish, nodes):
        assert status == 0, err
    assert steps(tmp_path / "run") == steps(verified[0] / "first")[:3]


@pytest.mark.parametrize(
    ("fault", "expected", "message"), [("ctrl-c", 130, "interrupted"), ("rank", 1, "died (SIGKILL)")]
)
def test_a_fault_ends_every_rank(fault, expected, message):
    # A shell's background jobs ignore SIGINT, and Python would inherit that.
    process = start(
        f"pretrain --nproc 2 {SMALL} --global-batch-size 4 --train-iters 100000",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    ranks = wait_for_step(process, 2)
    process.send_signal(signal.SIGINT) if fault == "ctrl-c" else ranks[-1].kill()
    status, _, err = finish(process)
    assert status == expected and message in err and "Traceback" not in err
    assert_all_end(ranks)


WITH_A_HELPER = """
import os, signal, subprocess, sys, time
from megatron_det.launch.local_ranks import start_ranks

os.register_at_fork(after_in_parent=lambda: time.sleep(float(sys.argv[1])))

def rank():
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    subprocess.Popen(["sleep", "300"], stdout=subprocess.DEVNULL)
    print("step 1/1", flush=True)
    time.sleep(300)

start_ranks(rank, (), 1, start_method="fork")
"""


@pytest.mark.parametrize("delay", ["0", "1"], ids=["running", "still-starting"])
def test_sigterm_also_ends_what_the_ranks_started(delay):
    command = [sys.executable, "-c", WITH_A_HELPER, delay]
    process = subprocess.Popen(command, text=True, stdout=subprocess.PIPE)
    family = wait_for_step(process, 1)
    assert "sleep" in [member.name() for member in family]
    process.terminate()
    assert finish(process)[0] == 143
    assert_all_end(family)


def test_a_folder_that_holds_another_run_gets_one_message(verified):
    run_dir = verified[0] / "first"
    before = {path: path.read_bytes() for path in run_dir.iterdir()}
    status, _, err = finish(start(f"{FULL} --nproc 3 --seed 5 --run-dir {run_dir}"))
    assert status == 2 and len(err.splitlines()) == 1 and str(run_dir) in err
    assert {path: path.read_bytes() for path in run_dir.iterdir()} == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("pretrain --nproc 3 --tensor-model-parallel-size 2", "multiple of 2 ranks"),
        ("pretrain --nproc 3 --pipeline-model-parallel-size 3", "--num-layers (4) must be a multiple"),
        ("pretrain --nproc 3 --global-batch-size 8", "--global-batch-size (8) must be a multiple"),
        ("pretrain --nproc 3 --global-batch-size 4 --layout-invariant", "Sizes 1 to 2 work"),
        ("pretrain --deterministic-mode --cross-entropy-loss-fusion --tp-comm-overlap", "2 settings break"),
        ("pretrain --overlap-param-gather", "needs --use-distributed-optimizer"),
        ("pretrain --load /nonexistent", "no checkpoint"),
        ("run /nonexistent.py", "no script"),
        ("verify --layouts 1x1,1x3 --layout-invariant", "--num-layers (4) must be a multiple"),
        ("verify --layouts 1x1,2x1 --nproc 2", "Drop --nproc"),
    ],
)
def test_a_mistake_is_refused_before_any_rank_starts(command, message, capsys):
    assert cli.main(command.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "variables", "message"),
    [
        ("verify", {"RANK": "0", "WORLD_SIZE": "2"}, "megatron-det diff"),
        ("pretrain --nproc 2", {"RANK": "0", "WORLD_SIZE": "2"}, "Drop --nproc"),
        (
            "pretrain",
            {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "2"},
            "MASTER_ADDR",
        ),
    ],
)
def test_a_job_under_torchrun_or_slurm_is_told_what_it_lacks(
    command, variables, message, capsys, monkeypatch
):
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"], **variables})
    assert cli.main(command.split()) == 2
    assert message in capsys.readouterr().err


@needs_training
def test_verify_takes_a_script_and_several_layouts():
    status, out, err = finish(
        start(f"verify --layouts 1x1,3x1,1x2 {SCRIPT} --layout-invariant --train-iters 2")
    )
    assert status == 0, err
    rows = [line.split() for line in out.splitlines()[1:4]]
    assert [row[:2] for row in rows] == [["1x1", "1"], ["3x1", "3"], ["1x2", "2"]]
    assert len({tuple(row[2:]) for row in rows}) == 1


def test_the_documented_modules_need_no_import_of_their_own():
    code = "import megatron_det as m; m.determinism.check, m.testing.assert_replays, m.collectives.observe"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_help_does_not_import_torch():
    code = """
import contextlib, sys
from megatron_det import cli
for command in cli._COMMANDS:
    with contextlib.suppress(SystemExit):
        cli.main([command, "--help"])
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0
