"""Launching the built-in trainer. What can be refused is refused here, before torch is imported."""

import argparse
import os

from megatron_det import determinism
from megatron_det.compat import portable_cpu
from megatron_det.guarantee import Guarantee
from megatron_det.training import arguments, checkpoint_folder, launch


def prepare_environment(args: argparse.Namespace) -> None:
    """Refuse what breaks the guarantee, and set the defaults that the ranks will inherit."""
    if Guarantee.of(args):
        report = determinism.check(args)
        report.raise_if_refused()
        os.environ.update(report.defaults)
    if getattr(args, "portable_cpu", False):
        portable_cpu.enable()


def pretrain(args: argparse.Namespace) -> int:
    """Returns the exit status."""
    prepare_environment(arguments.complete(args, launch.world_size(args.nproc)))
    checkpoint_folder.to_load(args)
    arguments.needs_recorder(args)  # refuses a trace that has no folder
    # A script's or library's sum over the default group must be ordered too.
    backend = "fixed-order" if Guarantee.of(args) >= Guarantee.COLLECTIVES else "native"
    return launch.run_job(_rank_main, (args,), args.nproc, backend=backend)


def _rank_main(args: argparse.Namespace) -> None:
    from megatron_det.training.loop import train_quietly

    train_quietly(args)
