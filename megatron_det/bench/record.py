"""What the run record adds to a step of a real model on a GPU, counted on a CPU."""

import argparse
import dataclasses
import logging
import tempfile
import warnings

import torch

from megatron_det.bench.counted_device import CountedDevice, Counts
from megatron_det.compat import stack
from megatron_det.trainer.trainer import Trainer

_EARLIER_STEPS = 2  # the first one waits, and the step that is counted should have one to read


@dataclasses.dataclass(frozen=True)
class Result:
    tensors: int
    """The number of this rank's parameter tensors."""
    without: Counts
    recorded: Counts

    @property
    def added(self) -> Counts:
        return Counts(
            self.recorded.kernels - self.without.kernels, self.recorded.host_waits - self.without.host_waits
        )


def measure(args: argparse.Namespace) -> Result:
    """Every rank calls it, with the flags of `megatron-det pretrain`."""
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(prefix="megatron-det-bench-") as folder:
        (tensors, without), (_, recorded) = (_count(args, run_dir) for run_dir in (None, folder))
    return Result(tensors, without, recorded)


def _count(args: argparse.Namespace, run_dir: str | None) -> tuple[int, Counts]:
    with CountedDevice() as device:
        trainer = Trainer(argparse.Namespace(**vars(args) | {"run_dir": run_dir}))

        def step() -> None:
            metrics = trainer.step()
            loss = torch.full((), metrics["lm loss"], device=stack.device())  # as megatron.training has it
            trainer.run.step(trainer.iteration, {**metrics, "lm loss": loss})

        with trainer.run.closing():
            trainer.start()
            *_, counts = [device.count(step) for _ in range(_EARLIER_STEPS + 1)]
        trainer.close()
    return sum(1 for chunk in trainer.model for _ in chunk.parameters()), counts
