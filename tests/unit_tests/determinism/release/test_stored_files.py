"""The files that the release wrote still open, compare and resume. `data/README.md` says how they were made."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import megatron_det
from megatron_det.cli import main

from .interface import DATA, report

FLAGS = """--nproc 3 --deterministic-collectives --portable-cpu --num-layers 1 --hidden-size 8
    --num-attention-heads 2 --seq-length 8 --vocab-size 32 --make-vocab-size-divisible-by 32
    --disable-bias-linear --hidden-dropout 0.1 --use-distributed-optimizer --global-batch-size 6
    --train-iters 4 --trace-steps 2:3"""
SCRIPT_FLAGS = """--deterministic-collectives --portable-cpu --num-layers 1 --hidden-size 8
    --num-attention-heads 2 --vocab-size 31 --make-vocab-size-divisible-by 32 --disable-bias-linear
    --global-batch-size 4 --train-iters 4"""

GOLDEN = DATA / "golden.json"
every_environment = pytest.mark.parametrize("old", sorted(DATA.glob("torch-*")), ids=lambda path: path.name)


@pytest.fixture
def here(tmp_path):
    """A copy of the files that were written with this environment's torch and megatron-core."""
    torch, core = (".".join(version(name).split(".")[:2]) for name in ("torch", "megatron-core"))
    if not (folder := DATA / f"torch-{torch}_mcore-{core}").exists():
        pytest.skip(f"the release wrote no files with torch {torch} and megatron-core {core}")
    return shutil.copytree(folder, tmp_path / "copy")


def launch(folder, command):
    """Everything that the command prints."""
    paths = [str(Path(megatron_det.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-m", "megatron_det", *command.split()],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(paths)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def assert_identical(a, b, *, steps, traced, left_out=("data", "aux-state")):
    """The release recorded no `data` or `aux-state`, so only a new run has them."""
    status, found = report("diff", a, b)
    assert (status, found["verdict"], found["origin"]) == (0, "identical", None), found
    assert (found["steps"]["count"], found["trace"]["steps"]["count"]) == (steps, traced)
    assert (found["trace"]["notes"], found["not_compared"]) == ([], list(left_out))
    assert {"lm loss", "grad-norm", "num-zeros", "params-norm", "state"} <= set(found["metrics"])
    return found


def assert_the_decay_is_found(a, b):
    status, found = report("diff", a, b)
    assert (status, found["verdict"], found["first_difference"]["step"]) == (1, "differs", 2)
    origin = [found["origin"][key] for key in ("step", "rank", "module", "phase", "cause")]
    assert origin == [2, 0, "decoder.layers.0.mlp.linear_fc1", "optimizer", "optimizer"]
    assert "lr_decay_style" in found["arguments"]


def assert_continued_without_warning(run, output):
    first, second = json.loads((run / "run.json").read_text())["launches"]
    assert (second["resumed_from"], second["first_step"], second["status"]) == (2, 3, "finished")
    assert not list(run.glob("superseded-*"))
    # The environments do not pin these builds, and a resume is right to mention another one.
    libraries = ("torch", "numpy", "triton", "nccl")
    upgraded = {name for name in libraries if first["platform"][name] != second["platform"][name]}
    for line in output.splitlines():
        if re.search(r"DeterminismWarning|megatron-det.*warning|^warning:", line):
            named = set(re.findall(r"([\w.]+) was ", line))
            assert named and named <= upgraded, line


@every_environment
def test_old_records_compare_with_each_other(old, tmp_path):
    assert_identical(old / "whole", old / "stopped", steps=2, traced=1, left_out=())
    assert_the_decay_is_found(old / "whole", old / "decayed")
    page = tmp_path / "report.html"
    assert main(["diff", str(old / "whole"), str(old / "decayed"), "--html", str(page)]) == 1
    assert "decoder.layers.0.mlp.linear_fc1" in page.read_text(encoding="utf-8")


@every_environment
def test_the_old_golden_file_compares_and_is_recorded_again(old, tmp_path):
    assert report("golden", "compare", GOLDEN, old / "whole")[0] == 0
    assert report("golden", "compare", GOLDEN, old / "decayed")[0] == 1
    assert report("golden", "record", old / "whole", "-o", tmp_path / "again.json")[0] == 0
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(GOLDEN.read_text())


def test_a_new_run_has_the_bits_and_the_trace_of_the_old_one(here):
    launch(here, f"pretrain {FLAGS} --run-dir new")
    assert_identical(here / "whole", here / "new", steps=4, traced=2)
    assert_the_decay_is_found(here / "decayed", here / "new")
    assert report("golden", "compare", GOLDEN, here / "new")[0] == 0


def test_an_old_checkpoint_resumes_and_continues_its_record(here):
    assert report("golden", "compare", GOLDEN, here / "stopped")[0] == 1
    output = launch(here, f"pretrain {FLAGS} --run-dir stopped --load saves --save saves")
    assert_continued_without_warning(here / "stopped", output)
    assert_identical(here / "whole", here / "stopped", steps=4, traced=2)
    assert_the_decay_is_found(here / "decayed", here / "stopped")
    assert (here / "saves/latest_checkpointed_iteration.txt").read_text() == "4"


def test_a_scripts_old_checkpoint_resumes_and_continues_its_record(here):
    if not (here / "script_saves").exists():
        pytest.skip("this megatron-core has no megatron.training")
    shutil.copy(Path(__file__).parents[4] / "examples/pretrain_script.py", here)
    compare = ("golden", "compare", here / "script_golden.json", here / "script_stopped")
    assert report(*compare)[0] == 1
    folders = "--run-dir script_stopped --load script_saves --save script_saves --save-interval 2"
    output = launch(here, f"run pretrain_script.py {SCRIPT_FLAGS} {folders}")
    assert_continued_without_warning(here / "script_stopped", output)
    assert report(*compare)[0] == 0


def test_an_old_kernel_manifest_still_registers_its_kernels(tmp_path):
    folder = shutil.copytree(DATA / "kernels", tmp_path / "kernels")
    status, found = report("kernels", "check", folder)
    assert (status, found["kernels"], found["problems"]) == (0, 3, [])
    source = folder / "ops.py"
    source.write_text(source.read_text().replace("copied", "cloned"))
    status, found = report("kernels", "check", folder)
    assert (status, sorted(problem["kind"] for problem in found["problems"])) == (
        1,
        ["stale", "unregistered"],
    )
