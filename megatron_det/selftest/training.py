"""One run of a model on a worker, and the comparison of its record with the job's."""

import argparse
import contextlib
import functools
import logging
import math
import random
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from megatron_det.checkpoints import save_folder
from megatron_det.compat import stack
from megatron_det.compat.megatron import cuda_graphs
from megatron_det.compat.torch import compiled
from megatron_det.files import write_atomically
from megatron_det.records.compare import compare_runs
from megatron_det.records.metrics import STATE
from megatron_det.records.run import load_run
from megatron_det.runtime import setup
from megatron_det.runtime.settings import RunSettings
from megatron_det.selftest import models
from megatron_det.selftest.models import Model
from megatron_det.selftest.team import Failed
from megatron_det.trainer import checkpoints
from megatron_det.trainer.trainer import Trainer

_CHARACTERS = 2**16


class _GraphedTrainer(Trainer):
    """Does for CUDA graphs what `megatron.training` does. Its first step is eager."""

    _is_seeded = has_graphs = False

    def __init__(self, given: argparse.Namespace) -> None:
        if stack.gpu_in_use():
            torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        super().__init__(given)

    def step(self) -> dict[str, float]:
        metrics = super().step()
        self.has_graphs = self.has_graphs or cuda_graphs.make(
            self.model, self.optimizer, self.config, self.args
        )
        return metrics

    def _seed(self, seed: int) -> None:
        """A graph reads the very generators that it was captured with. Layout invariance seeds those for each layer."""
        from megatron.core.tensor_parallel.random import initialize_rng_tracker

        if not self._is_seeded:
            initialize_rng_tracker(use_te_rng_tracker=True, force_reset=True)
            super()._seed(seed)
            self._is_seeded = True


def write_the_data(folder: Path) -> None:
    """Each node may write it: the bytes are the same."""
    letters = random.Random(0).choices("abcdefghijklmnop ", weights=range(1, 18), k=_CHARACTERS)
    write_atomically(folder / models.DATA, "".join(letters))


def train(join: Callable[[str], None], model: Model, run: str, ranks: int, folder: Path, saves: bool) -> None:
    """`ranks` are the job's."""
    args = model.settings(run, ranks, "cuda" if stack.gpu_in_use() else "cpu", folder)
    args.save = args.save if saves else None
    settings = RunSettings.of(args)
    setup.prepare_environment(settings)
    join("fixed-order" if settings.fixed_order else "native")
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    if stack.gpu_in_use():
        compiled.start_afresh()
    has_graphs = model.feature == models.GRAPHS and run != models.REPLAY
    with contextlib.ExitStack() as exits:
        trainer = (_GraphedTrainer if has_graphs else Trainer)(args)
        exits.push(lambda kind, error, _: trainer.close(error))
        if args.load:
            checkpoint = save_folder.step_folder(args.load, models.SAVED_STEP)
            trainer.run.load(trainer.state, lambda: checkpoints.load(trainer, checkpoint))
        trainer.start()
        while trainer.iteration < models.STEPS:
            metrics = trainer.step()
            trainer.run.step(trainer.iteration, metrics)
            if args.save and trainer.iteration == models.SAVED_STEP:
                trainer.run.save(
                    trainer.state, trainer.iteration, functools.partial(checkpoints.save, trainer)
                )
        if isinstance(trainer, _GraphedTrainer) and not trainer.has_graphs:
            raise Failed("Megatron captured no CUDA graph, so none was tested")
    if stack.gpu_in_use():
        torch.cuda.synchronize()


def compare(join: object, model: Model, run: str, folder: Path) -> str:
    """Raises `Failed` unless the run has the job's bits at each of its steps."""
    job, other = (load_run(model.record(folder, name)) for name in (models.JOB, run))
    lines = list(job.steps.values())
    if not all(math.isfinite(float(line[name])) for line in lines for name in ("lm loss", "grad-norm")):
        raise Failed("the job's loss or gradient is not finite, which would hide a difference")
    if len({line[STATE] for line in lines}) < models.STEPS:
        raise Failed("two of the job's steps have one state digest, so equal digests prove nothing")
    found = compare_runs(job, other)
    if found.first:
        raise Failed(f"step {found.first.step} differs from the job's, in {found.first}")
    due = range(1 if run == models.RERUN else models.SAVED_STEP + 1, models.STEPS + 1)
    if not found.identical or found.steps != list(due) or found.counts.get(STATE) != len(due):
        raise Failed(f"the {run} has no whole record of steps {due[0]} to {due[-1]}")
    return f"steps {due[0]} to {due[-1]}"
