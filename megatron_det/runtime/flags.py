"""The flags that `pretrain` has, and that `run` adds to a script's own. Nothing here imports torch."""

import argparse
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from megatron_det.errors import InputError
from megatron_det.guarantee import add_determinism_args
from megatron_det.invariance import reference
from megatron_det.invariance.batches import DEFAULT_GRID
from megatron_det.trace.targets import Target


def number(kind: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        value = kind(text)
        if not low <= value < high:
            fix = f". Give {low} or more" * (high == math.inf)
            raise argparse.ArgumentTypeError(f"{text} is not in the range [{low}, {high}){fix}")
        return value

    parse.__name__ = kind.__name__
    return parse


count, whole = number(int, 1), number(int, 0)
amount, fraction = number(float, 0), number(float, 0, 1)


def _step_span(text: str) -> tuple[int, int | None]:
    found = re.fullmatch(r"\s*(\d{0,15})\s*(:?)\s*(\d{0,15})\s*", text)
    if found and (found[1] or found[3]) and (found[2] or not found[3]):
        first, last = int(found[1] or 0), found[3] if found[2] else found[1]
        if not last or first <= int(last):
            return first, int(last) if last else None
    raise argparse.ArgumentTypeError(f"{text!r} is not a span of steps such as 410:412, 410:, :412 or 412")


def _rank_list(text: str) -> list[int]:
    ranks: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"\s*(\d{1,6})\s*(?:-\s*(\d{1,6})\s*)?", part)
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of ranks such as 0,4-7")
        ranks.update(range(int(found[1]), int(found[2] or found[1]) + 1))
    return sorted(ranks)


def parsed_by(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """A flag's type. argparse would drop the message of an `InputError`."""

    def keeping_the_message(text: str) -> Any:
        try:
            return parse(text)
        except InputError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return keeping_the_message


def add_record_args(parser: argparse.ArgumentParser) -> None:
    """The flags that `pretrain` has, and that `run` adds to a script's own."""
    add_determinism_args(parser)
    parser.add_argument(
        "--reference-layout",
        type=parsed_by(reference.normalise),
        metavar="LAYOUT",
        help="--layout-invariant, with the arithmetic of this layout, where it costs almost nothing: "
        "`current`, or as in dp=8,cp=2,ep=2 (default: the checkpoint's)",
    )
    parser.add_argument(
        "--job-dir",
        metavar="DIR",
        help="stop at a step that differs from this run record; `none` checks nothing "
        "(default: the --run-dir of the checkpoint's job, if that had another number of ranks)",
    )
    parser.add_argument(
        "--offload-to-host",
        action="store_true",
        help="keep on the host what the running module does not need, which changes no bit",
    )
    parser.add_argument(
        "--gradient-grid",
        type=int,
        metavar="E",
        help=f"under --layout-invariant, round gradients to 2**-E (default: the checkpoint's, or {DEFAULT_GRID})",
    )
    parser.add_argument(
        "--portable-cpu",
        action="store_true",
        help="use slower CPU kernels that give the same bits on every x86-64 CPU with AVX2",
    )
    parser.add_argument(
        "--audit-kernels",
        action="store_true",
        help="list what the first step dispatches, and stop at a kernel that is unregistered or refused",
    )
    add = parser.add_argument_group("run record").add_argument
    add("--run-dir", metavar="DIR", help="keep the run record here")
    add(
        "--digest-interval",
        type=whole,
        default=1,
        metavar="N",
        help="digest the state every N steps; 0 is never",
    )
    add(
        "--trace", action="store_true", help="digest every module's tensors, so that diff can find the origin"
    )
    add("--trace-steps", type=_step_span, metavar="A:B", help="trace only steps A to B, both included")
    add("--trace-ranks", type=_rank_list, metavar="LIST", help="trace only these ranks, as in 0,4-7")
    target: dict[str, Any] = {
        "type": parsed_by(lambda text: str(Target.parse(text))),
        "metavar": "STEP:MODULE",
    }
    add("--trace-operators", **target, help="also trace each operator inside that module, at that step")
    add(
        "--capture",
        **target,
        help="save that module's calls at that step, for `megatron-det replay` to reproduce",
    )
    add("--check-replicas", type=whole, default=0, metavar="N", help="compare the replicas every N steps")
    add(
        "--spot-check",
        type=whole,
        default=0,
        metavar="N",
        help="every N steps, and before each save, name a rank that computes otherwise than its replicas",
    )


def split_flags(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our flags, and the script's own."""
    parser = argparse.ArgumentParser(prog="megatron-det run", add_help=False, allow_abbrev=False)
    add_record_args(parser)
    return parser.parse_known_args(argv)


def add_nproc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nproc", type=count, metavar="N", help="start N local ranks; omit under torchrun or Slurm"
    )
