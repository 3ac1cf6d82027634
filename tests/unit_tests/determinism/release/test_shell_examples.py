"""The commands on the released pages still run, and the files that the pages show are still read.

Sizes are shrunk, a cluster's job becomes one local rank, and a small script stands for `pretrain_gpt.py`.
"""

import argparse
import importlib.util
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from megatron_det.bench.leaderboard import STEP
from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.golden.values import load_golden
from megatron_det.records.run import load_run

from ..bench import test_nsight
from . import pages, shell
from .second_release import FILES

ROOT = Path(__file__).parents[4]
RECORDS = pages.DATA / "torch-2.13_mcore-0.16"
HAS_TRAINING = importlib.util.find_spec("megatron.training") is not None
SCRIPT = re.compile(r"pretrain_(gpt|script)\.py")
SHELLS = ("bash", "sh", "console", "text", "diff")

SMALL = "--hidden-size 16 --seq-length 4 --make-vocab-size-divisible-by 4"
# The index of Megatron's mock data takes longer for shorter sequences.
LONGER = "--seq-length 128 --max-position-embeddings 128"
ARGS = f"--hidden-size 16 {LONGER} --num-layers 2 --train-iters 2 --micro-batch-size 1 --global-batch-size 4"
# A pattern, and what takes its place. The first ones drop a launcher or a tool that CI does not have.
REPLACED = {
    r"^(srun )?torchrun .*-m megatron_det run": "megatron-det run",
    r"-- srun torchrun .*-m megatron_det run": f"-- {sys.executable} -m megatron_det run",
    r"^qemu-x86_64 .* -m megatron_det": "megatron-det",
    r"^nsys profile .* megatron-det": "megatron-det",
    r"\$ARGS|\bARGS\b|(?<=\.py )\.\.\.": ARGS,
    r"\[SCRIPT\]": "",
    r"\$SLURM_JOB_ID": "a",
    r"\$TRACE": "--deterministic-collectives --load ckpt --trace-steps 1:2",
    r"\b412:": "2:",
    r"--nproc 512": "--nproc 2",
    r"--resume-at 10": "--resume-at 1",
    r"Megatron-LM/pretrain_gpt.py": "pretrain_gpt.py --no-rope-fusion",  # which needs Transformer Engine
    r"replay --json scale_rows|replay --jobs 8": "replay --json bias_gelu",
}
# What is added to a command. Later flags win.
SHRUNK = {
    r"megatron-det pretrain": f"{SMALL} --train-iters 3",
    r"megatron-det verify (?!.*(\.py|-- ))": f"{SMALL} --train-iters 2 --micro-batch-size 1 --global-batch-size 6",
    r"megatron-det verify --nproc 4 (?!.*\.py)": "--global-batch-size 4",
    r"megatron-det verify .*examples/": f"{LONGER} --train-iters 1",
    r"megatron-det bench step (?!--nvtx)": f"{SMALL} --num-layers 1 --num-attention-heads 2 --ffn-hidden-size 8 "
    "--vocab-size 8 --rounds 1 --warmup 1 --profile-rounds 0 --max-ratio 1000",
    r"megatron-det bench counts": "--num-layers 1",
    r"megatron-det bench collectives": "--sizes 1KiB --samples 1",
    r"python scripts/bench_diff": "--events 1000 --steps 1",
    r"python scripts/bench_long_run": "--steps 100",
    r"pytest": "--collect-only -q",  # the suite runs those tests
}
# Commands that are only parsed, and what they need.
NEEDS = {
    "pip install": "a package index",
    "make": "a package index",
    "nsys stats": "Nsight Systems",
    "python scripts/update_kernel_data.py": "a GPU",
    "python scripts/torch_distributed_tests.py": "expecttest",
    "python scripts/invariance_accuracy.py": "minutes",
}


def commands(example):
    """The example's lines as the tests run them."""
    text = example.text.replace("\\\n", " ")
    if example.language == "diff":
        text = re.sub(r"\s-\s+pretrain_gpt.*\n\+", "", text)
    elif example.language in ("console", "text"):
        text = "\n".join(line[2:] for line in text.splitlines() if line.startswith("$ "))
    for line in text.splitlines():
        line = " ".join(re.sub(r"(^| )#.*| > \S+$", "", line).split())
        for pattern, new in REPLACED.items():
            line = re.sub(pattern, new, line)
        if line and not line.startswith("TRACE="):
            yield " ".join(
                [line, *(more for pattern, more in SHRUNK.items() if re.match(pattern, line + " "))]
            )


def need(line):
    if not HAS_TRAINING and SCRIPT.search(line):
        return "megatron.training"
    return next((what for start, what in NEEDS.items() if line.startswith(start)), None)


def _cases(*, with_a_script):
    """A `verify` or a `bench` leaves nothing for a later line, so each runs once for all pages."""
    seen = set()
    for example in pages.examples(*SHELLS):
        lines = [line for line in commands(example) if line not in seen]
        seen.update(line for line in lines if re.match(r"megatron-det (verify|bench)", line))
        needs = ", ".join(dict.fromkeys(filter(None, map(need, lines))))
        if lines and any(map(SCRIPT.search, lines)) == with_a_script:
            yield pytest.param(
                example, lines, id=example.name + f" (partly only parsed: needs {needs})" * bool(needs)
            )


def shown(language):
    return [example.text for example in pages.examples(language)]


@pytest.fixture
def folder(tmp_path, example):
    """With the files that the example takes for granted."""
    files = {
        "pretrain_gpt.py": FILES / "examples/pretrain_script.py",
        "examples/pretrain_script.py": FILES / "examples/pretrain_script.py",
        "unmodified.py": FILES / "examples/unmodified.py",
        "LICENSE": ROOT / "LICENSE",
        "corpus.txt": ROOT / "LICENSE",
    }
    texts = {name: path.read_text() for name, path in files.items()}
    case = shown("yaml")[0].replace("iters: 20", "iters: 2\n  --hidden-size: 16\n  --seq-length: 16")
    if "--script" in example.text:  # which has no tokenizer for a text file
        case = re.sub(r".*--data-path.*\n", "", case)
    for place in ("cases/gpt_tp2", "tests/functional_tests/case", "path/to", "more/cases/one"):
        texts[f"{place}/model_config.yaml"] = case
    texts |= dict.fromkeys(
        ["nsys-nondet.csv", "nsys-det.csv"], test_nsight.report([(":train_step", 2000, 2)])
    )
    texts["bench.csv"] = test_nsight.report(
        [(f":[dense {variant}] {STEP}", 2000, 2) for variant in ("default", "deterministic-mode")]
    )
    texts["launch.sh"] = f"{sys.executable} -m megatron_det run unmodified.py --deterministic-mode"
    texts["kernels.toml"] = shown("toml")[0]
    texts["src/ops/rope.py"] = "import torch\n\n@torch.compile\ndef apply_rope(x):\n    return x\n"
    texts["tests/test_rope.py"] = "def test_replays():\n    apply_rope\n"
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path


def _in_place_of_a_new_interpreter(file, argv, execute=os.execvp):
    """`verify` and `test` start Python again. Their own tests cover that, and here it would take most of the time."""
    if argv[0] == "bash":
        argv = Path(argv[1]).read_text().split()
    if argv[1:3] == ["-m", "megatron_det"]:
        status = shell.command(argv[3:])
    elif argv[1:2] == ["-c"]:
        status = exec(argv[2], {}) or 0
    else:
        execute(file, argv)
    sys.stdout.flush()
    os._exit(status)


def _run(words, only_parse):
    os.execvp = _in_place_of_a_new_interpreter
    scripts.skip_help_texts(Patches())
    os.environ["DATA_PATH"] = os.getcwd()
    while "=" in words[0]:
        os.environ.update([words.pop(0).split("=")])
    if only_parse:
        _end_after_parsing()
    if words[0] == "megatron-det":
        return shell.command(words[1:])
    if words[0] == "pytest":
        os.chdir(ROOT)
        return int(pytest.main(words[1:]))
    if words[1:3] == ["-m", "timeit"]:
        return importlib.import_module("timeit").main(["-n1", "-r1", *words[3:]])
    sys.argv = [str(ROOT / words[1]), *words[2:]]
    runpy.run_path(sys.argv[0], run_name="imported" if only_parse and len(words) == 2 else "__main__")


def _end_after_parsing():
    parse, depth = argparse.ArgumentParser.parse_known_args, []

    def parse_and_end(*args, **kwargs):
        depth.append(None)
        parsed = parse(*args, **kwargs)
        depth.pop()
        if not depth:
            # `run`, `check` and `verify` pass the rest on to the script.
            os._exit(2 if parsed[1] and sys.argv[0] != "megatron-det" else 0)
        return parsed

    argparse.ArgumentParser.parse_known_args = parse_and_end


@pytest.mark.parametrize(("example", "lines"), list(_cases(with_a_script=False)))
def test_commands(forked, folder, example, lines):
    _assert_they_run(forked, folder, example, lines)


@pytest.mark.parametrize(("example", "lines"), list(_cases(with_a_script=True)))
def test_commands_with_a_pretrain_script(forked, folder, example, lines):
    _assert_they_run(forked, folder, example, lines)


def _assert_they_run(forked, folder, example, lines):
    is_whole = True
    for line in lines:
        words = shlex.split(line)
        if words[0] == "make":
            subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, check=True, capture_output=True)
        elif words[0] == "pip":
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r'"\.\[(.*?)\]"', example.text)) <= set(extras)
        elif words[0] != "nsys":
            is_whole &= not need(line)
            expected = _prepare(forked, folder, example, words) if is_whole else 0
            status, printed = forked(
                folder, _run, words, bool(need(line)) or (not is_whole and "diff" in words)
            )
            assert status == expected, f"{line}\n{printed}"


def _prepare(forked, folder, example, words):
    """Make what the command reads and no earlier line wrote. Returns the exit status that the page shows."""
    differs = "The runs differ" in example.text
    if words[1] == "diff":
        a, b = (folder / name for name in words[2:])
        if not a.exists() and not b.exists():
            shutil.copytree(RECORDS / "whole", a)
            shutil.copytree(RECORDS / ("decayed" if differs else "stopped"), b)
        elif not a.exists() or not b.exists():
            # The line before, once more.
            old, new = (words[2], words[3]) if a.exists() else (words[3], words[2])
            (line,) = (line for line in commands(example) if old in line and "--run-dir" in line)
            assert forked(folder, _run, shlex.split(line.replace(old, new)), False)[0] == 0
    if words[1] == "test" and "--golden" in words:
        status, printed = forked(folder, _run, [*words, "--update"], False)
        assert status == 0, printed
    return 1 if differs else 2 if "--reference-layout dp=4" in example.text else 0


def test_the_golden_file_and_the_lines_of_a_record_that_are_shown_are_read(tmp_path):
    golden, *lines = shown("json")
    (tmp_path / "golden.json").write_text(golden)
    assert load_golden(tmp_path / "golden.json").series["lm loss"].values[2] == 5.534490585327148
    for number, line in enumerate(lines):
        run = shutil.copytree(RECORDS / "whole", tmp_path / str(number))
        (run / "steps.jsonl").write_text(line)
        assert load_run(run).steps[1]["state"] == json.loads(line)["state"]


def test_every_kind_of_example_has_a_test():
    assert {example.language for example in pages.examples()} <= {*SHELLS, "python", "json", "yaml", "toml"}
    assert len(shown("yaml")) == len(shown("toml")) == 1
