"""Small runs of the built-in trainer, for tests."""

import contextlib
import io
import json
import shlex
import warnings
from pathlib import Path

import torch

from megatron_det.errors import DeterminismWarning, InputError
from megatron_det.trainer.arguments import parse_arguments

TINY = "--hidden-size 32 --seq-length 16 --global-batch-size 12"

PP2, TP2 = "--pipeline-model-parallel-size 2", "--tensor-model-parallel-size 2"
VPP = f"{PP2} --num-layers-per-virtual-pipeline-stage 1"
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
SHARDED = "--use-distributed-optimizer"
OVERLAP = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather"


def arguments(flags):
    return parse_arguments(shlex.split(f"{TINY} {flags}"))


def train(flags):
    """Run `pretrain` on the ranks that exist. Returns its warnings, or its error's text."""
    from megatron_det.trainer import loop

    torch.use_deterministic_algorithms(False)
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        try:
            loop.train(arguments(flags))
        except InputError as error:
            return str(error)
    return [str(warning.message) for warning in caught if warning.category is DeterminismWarning]


def train_each(runs, folder):
    """`runs` maps the name of a run folder to flags. Returns what `train` does, by name."""
    return {
        name: train(f"--run-dir {shlex.quote(str(folder / name))} {flags}") for name, flags in runs.items()
    }


def steps(run_dir):
    """The record's lines. Floats round-trip exactly, and `state` digests every bit of the state."""
    return [json.loads(line) for line in (Path(run_dir) / "steps.jsonl").read_text().splitlines()]


def contents(folder):
    """Every file's bytes. A lock file is always empty, and is left out."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path: path.read_bytes() for path in files}
