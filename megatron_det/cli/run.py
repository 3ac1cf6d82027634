"""`megatron-det run`: the user's own script, with our flags added to its own."""

import argparse
from collections.abc import Sequence

from megatron_det.launch import run
from megatron_det.runtime.flags import add_nproc, add_record_args

_DESCRIPTION = """\
Run an unmodified script, on megatron.training, Megatron-Bridge or plain PyTorch. Our flags go among
its own."""

_EPILOG = """\
Example, in a clone of megatron_det:
  megatron-det run --nproc 2 examples/unmodified.py --deterministic-collectives --run-dir runs/ddp"""


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-det run",
        usage="%(prog)s [--nproc N] [-m] SCRIPT ARGS",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_nproc(parser)
    parser.add_argument("-m", action="store_true", help="SCRIPT names a module, as for `python -m`")
    add_record_args(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS")
    args = parser.parse_args(argv)
    command = args.command
    if not command:
        parser.error("give the script to run")
    # Our flags may stand on either side of the script.
    launcher = argparse.ArgumentParser(prog=parser.prog, add_help=False, allow_abbrev=False)
    add_nproc(launcher)
    before = [word for word in argv[: len(argv) - len(command)] if word != "-m"]
    launch, flags = launcher.parse_known_args([*before, *command[1:]])
    return run.run(command[0], flags, launch.nproc, is_module=args.m)
