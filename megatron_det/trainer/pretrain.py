"""Launching the built-in trainer. What can be refused is refused here, before torch is imported."""

import argparse

from megatron_det.guarantee import Guarantee
from megatron_det.integrations import checkpoint_folder
from megatron_det.integrations.flags import needs_recorder
from megatron_det.integrations.setup import prepare_environment
from megatron_det.launch import launcher
from megatron_det.trainer import arguments


def pretrain(args: argparse.Namespace) -> int:
    """Returns the exit status."""
    prepare_environment(arguments.complete(args, launcher.world_size(args.nproc)))
    checkpoint_folder.to_load(args)
    needs_recorder(args)  # refuses a trace that has no folder
    # A script's or library's sum over the default group must be ordered too.
    backend = "fixed-order" if Guarantee.of(args) >= Guarantee.COLLECTIVES else "native"
    return launcher.run_job(_rank_main, (args,), args.nproc, backend=backend)


def _rank_main(args: argparse.Namespace) -> None:
    from megatron_det.trainer.loop import train_quietly

    train_quietly(args)
