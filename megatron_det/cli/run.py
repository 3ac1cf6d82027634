"""`megatron-det run`: the user's own pretrain script, with our flags added to its own."""

import argparse
from collections.abc import Sequence

from megatron_det.integrations import megatron_training
from megatron_det.integrations.flags import add_nproc, add_record_args


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-det run",
        usage="%(prog)s [--nproc N] SCRIPT ARGS",
        description="Run an unmodified script built on megatron.training. Our flags go among its own.",
        allow_abbrev=False,
    )
    add_nproc(parser)
    add_record_args(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS")
    command = parser.parse_args(argv).command
    if not command:
        parser.error("give the script to run")
    # Our flags may stand on either side of the script.
    launcher = argparse.ArgumentParser(prog=parser.prog, add_help=False, allow_abbrev=False)
    add_nproc(launcher)
    launch, flags = launcher.parse_known_args([*argv[: len(argv) - len(command)], *command[1:]])
    return megatron_training.run(command[0], flags, launch.nproc)
