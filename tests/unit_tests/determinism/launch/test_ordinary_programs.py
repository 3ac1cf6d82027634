"""Under `run`, a program leaves the files, the output and the exit status that Python or torchrun gives it."""

import os
import subprocess
import sys
import textwrap

import pytest

from megatron_det.records.run import load_run

from . import commands

# Each is compared with `python program.py`. They import no torch, so that costs nothing.
PROGRAMS = {
    "unclosed-log": "log = open('log', 'w'); log.write('kept')",
    "unclosed-log-in-a-function": """
        def main():
            log = open('log', 'w'); log.write('kept')
            sys.exit(3)
        main()
        """,
    "thread": "threading.Thread(target=save, args=['thread']).start()",
    "pool": "import concurrent.futures as f; f.ThreadPoolExecutor().submit(save, 'pool')",
    "child": "multiprocessing.get_context('fork').Process(target=save, args=['child']).start()",
    "background-command": "subprocess.Popen('sleep 0.3; echo kept > late', shell=True)",
    "temporary-folder": "import tempfile; kept = tempfile.TemporaryDirectory(dir='.')",
    "log-handler": """
        import logging.handlers
        log = logging.getLogger('program')
        log.addHandler(logging.handlers.MemoryHandler(99, target=logging.FileHandler('log')))
        log.warning('kept')
        """,
    "log-file": "import logging; logging.basicConfig(filename='log'); logging.warning('kept')",
    "exit-handler": """
        class Own: pass
        atexit.register(lambda: open('own', 'wb').write(pickle.dumps(Own())))
        """,
    "fork-that-exits": """
        if not (child := os.fork()):
            sys.exit(5)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        """,
    "main-module": "print(__name__, os.path.isabs(__file__), __spec__, sys.modules[__name__].save is save)",
    "input": "print(input())",
    "spawned-pool": """
        class Own: pass
        def make(): return Own()
        if __name__ == '__main__':
            multiprocessing.set_start_method('spawn')
            with multiprocessing.Pool(1) as pool:
                print(type(pool.apply(make)) is Own, multiprocessing.parent_process())
        """,
    "status-2": "sys.exit(2)",
    "status-3-and-a-late-save": "threading.Thread(target=save, args=['thread']).start(); sys.exit(3)",
    "status-that-is-caught": "try: sys.exit(3)\nexcept SystemExit: print('caught')",
    "message": "sys.exit('no data')",
    "exception": "atexit.register(print, 'last'); raise KeyError('planted')",
    "syntax-error": "def",
    "hard-exit": "os._exit(0)",
}
START = """\
import atexit, multiprocessing, os, pickle, subprocess, sys, threading, time
def save(name):
    time.sleep(0.2)
    with open(name, 'w') as file:
        file.write('kept')
"""

UNEVEN = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch import nn
dist.init_process_group('gloo')
rank = dist.get_rank()
torch.manual_seed(0)
def train(model, optimizer, value=1.0):
    optimizer.zero_grad()
    model(torch.full((2, 4), value)).square().sum().backward()
    optimizer.step()
model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
optimizer = torch.optim.Adam(model.parameters())
with model.join():
    for _ in range(2 + 2 * rank):
        train(model, optimizer)
if rank == int(sys.argv[1]):
    probe = nn.Linear(4, 1)
    train(probe, torch.optim.SGD(probe.parameters()), float(sys.argv[2]))
    print(probe.bias.item())
dist.barrier()
torch.save(model.state_dict(), f'rank{rank}.pt')
dcp.async_save(model.state_dict(), checkpoint_id='late')
"""


@pytest.fixture(scope="module")
def forked():
    with commands.server() as call:
        yield call


def python(folder, *argv):
    folder.mkdir()
    command = [sys.executable, *map(str, argv)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200, input="in")
    return done.returncode, done.stdout, done.stderr


def files(folder):
    """A checkpoint's `.metadata` has its own path and a random name."""
    found = (path for path in folder.rglob("*") if "record" not in path.parts)
    return {
        path.relative_to(folder): path.is_file() and path.name != ".metadata" and path.read_bytes()
        for path in found
    }


def write(folder, text):
    (folder / "program.py").write_text(text)
    return folder / "program.py"


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_ends_as_under_python(forked, tmp_path, name):
    script = write(tmp_path, START + textwrap.dedent(PROGRAMS[name]))
    assert forked(tmp_path / "ours", "run", script) == python(tmp_path / "plain", script)
    assert files(tmp_path / "ours") == files(tmp_path / "plain")


def test_a_program_that_is_refused_at_its_end_still_closes_its_files(forked, tmp_path):
    script = write(tmp_path, PROGRAMS["unclosed-log"])
    status, _, err = forked(tmp_path / "job", "run", "--nproc", 2, "--run-dir=record", script)
    assert status == 2 and err.count("no step recorded") == 1
    assert (tmp_path / "job/log").read_text() == "kept"


def test_uneven_ranks_and_a_late_checkpoint_end_as_under_torchrun(forked, tmp_path):
    script = write(tmp_path, UNEVEN)
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    plain = python(tmp_path / "plain", *torchrun, script, 0, 1)
    ours = forked(tmp_path / "ours", "run", "--nproc", 2, "--run-dir=record", script, 0, 1)
    assert ours[:2] == plain[:2] and plain[0] == 0
    assert files(tmp_path / "ours") == files(tmp_path / "plain")
    assert (tmp_path / "ours/late/.metadata").exists()
    record = load_run(tmp_path / "ours/record")
    assert record.finished and list(record.steps) == [1, 2, 3, 4]


def test_a_step_that_one_rank_makes_alone_is_compared(forked, tmp_path, command):
    script = write(tmp_path, UNEVEN)
    for name, value in (("a", 1), ("b", 1), ("c", 2)):
        flags = "--deterministic-collectives", "--trace", "--run-dir=record"
        assert forked(tmp_path / name, "run", "--nproc", 2, *flags, script, 1, value)[0] == 0
    assert command("diff", tmp_path / "a/record", tmp_path / "b/record")[0] == 0
    status, text = command("diff", tmp_path / "a/record", tmp_path / "c/record")
    assert status == 1 and "first at step 5" in text


TRAINS = f"""{START}
import torch, torch.distributed as dist
if os.environ['WORLD_SIZE'] != '1':  # a fork cannot free a gloo group, under Python either
    dist.init_process_group('gloo')
rank, model = int(os.environ['RANK']), torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
def train(steps):
    for _ in range(steps):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
"""
FORKS = "train(2)\nif not os.fork(): sys.exit(0)\nos.wait(); train(4)"
OWN_RECORDER = """
import megatron_det
with megatron_det.Recorder(None, model, optimizer) as recorder:
    for step in range(1, 7):
        train(1); recorder.step(step)
        if step == 2 and not (os.fork() and os.wait()):
            sys.exit(0)
"""


@pytest.mark.parametrize(
    ("ranks", "text", "status", "steps", "message"),
    [
        (1, FORKS, 0, 6, ""),
        (1, OWN_RECORDER, 0, 6, ""),
        (1, "threading.Thread(target=lambda: (time.sleep(0.2), train(3))).start()", 0, 3, ""),
        (1, "train(2); sys.exit(2)", 2, 2, ""),
        (2, "train(3 * (rank == 0)); dist.barrier(); dist.destroy_process_group()", 0, 3, ""),
        (2, "train(3 * (rank == 1)); dist.barrier(); dist.destroy_process_group()", 0, 3, ""),
        (2, "train(1); dist.barrier(); sys.exit(3) if rank else dist.barrier()", 3, None, ""),
        (2, "train(1); rank and dist.barrier()", 1, None, "barrier"),
        (2, "os.kill(os.getpid(), 9) if rank else time.sleep(99)", 137, None, "rank 1 died (SIGKILL)"),
    ],
    ids=["fork", "own", "thread", "status", "rank-0", "rank-1", "one-exits", "one-waits", "one-dies"],
)
def test_the_record_is_finished_when_every_rank_has_ended_well(
    forked, tmp_path, ranks, text, status, steps, message
):
    found = forked(
        tmp_path / "job", "run", "--nproc", ranks, "--run-dir=record", write(tmp_path, TRAINS + text)
    )
    assert found[0] == status and message in found[2], found
    assert ranks > 1 or not found[2]
    record = (tmp_path / "job/record/run.json").exists() and load_run(tmp_path / "job/record")
    assert (record and record.finished) == (status == 0)
    assert steps is None or len(record.steps) == steps


def test_a_step_that_a_failed_rank_did_not_make_gets_no_line(forked, tmp_path):
    script = write(
        tmp_path, TRAINS + "train(1 + rank); dist.barrier(); sys.exit(3) if rank == 0 else time.sleep(9)"
    )
    assert forked(tmp_path / "job", "run", "--nproc", 2, "--run-dir=record", script)[0] == 3
    assert list(load_run(tmp_path / "job/record").steps) == [1]


def test_a_replica_check_names_a_rank_that_makes_no_step(forked, tmp_path):
    script = write(tmp_path, TRAINS + "train(rank)")
    status, _, err = forked(tmp_path / "job", "run", "--nproc", 2, "--check-replicas", 1, script)
    assert status == 2 and "rank 0 did not make the step that rank 1 has" in err


def test_ranks_that_start_afresh_as_with_a_gpu_end_alike(tmp_path):
    script = write(tmp_path, START + PROGRAMS["status-3-and-a-late-save"])
    launcher = (
        "from megatron_det import cli; from megatron_det.compat import stack; stack.gpu_in_use = lambda: True"
    )
    found = python(tmp_path / "job", "-c", f"{launcher}; exit(cli.main(['run', {str(script)!r}]))")
    assert found == (3, "", "") and (tmp_path / "job/thread").read_text() == "kept"


def test_ranks_do_not_share_an_unseeded_generator(forked, tmp_path):
    text = "import numpy, torch; print(f'{torch.rand(1).item()} {numpy.random.rand()}\\n', end='')"
    assert len(set(forked(tmp_path / "job", "run", "--nproc", 2, write(tmp_path, text))[1].split())) == 4


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_to_the_launcher_reaches_the_programs_handler(forked, tmp_path, name):
    text = f"import signal; signal.signal(signal.{name}, lambda *_: (save('last'), sys.exit(0)))\n"
    text += f"os.kill(os.getppid(), signal.{name}); time.sleep(30); sys.exit(1)"
    assert forked(tmp_path / "job", "run", write(tmp_path, START + text)) == (0, "", "")
    assert (tmp_path / "job/last").exists()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("RANK=0 WORLD_SIZE=", "WORLD_SIZE is ''"),
        ("RANK=first WORLD_SIZE=2", "RANK is 'first'"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE is '0'"),
        ("RANK=2 WORLD_SIZE=2", "RANK is '2'"),
        ("RANK=0 WORLD_SIZE=1 LOCAL_RANK=-1", "LOCAL_RANK is '-1'"),
        ("RANK=0 WORLD_SIZE=1 LOCAL_WORLD_SIZE=", "LOCAL_WORLD_SIZE is ''"),
        ("RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=70000", "MASTER_PORT is '70000'"),
        ("RANK=0 WORLD_SIZE=1 MASTER_ADDR= MASTER_PORT=29500", "MASTER_ADDR must be set"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=", "SLURM_STEP_NUM_TASKS is ''"),
        ("SLURM_PROCID=x SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=2", "SLURM_PROCID is 'x'"),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", "SLURM_NTASKS is not set"),
    ],
)
def test_a_malformed_variable_of_a_launcher_is_named(monkeypatch, command, variables, message):
    monkeypatch.setattr(os, "environ", {**os.environ, **dict(each.split("=") for each in variables.split())})
    status, text = command("pretrain", "--train-iters", 1)
    assert status == 2 and message in text
