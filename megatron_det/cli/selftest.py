"""`megatron-det selftest`: the guarantees, tried on this machine's devices."""

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_det.cli import DIFFERS, HOLDS
from megatron_det.cli.output import parser_for, print_json, print_table
from megatron_det.compat import stack
from megatron_det.cpu import startup
from megatron_det.errors import InputError
from megatron_det.files import write_atomically
from megatron_det.launch import launcher
from megatron_det.runtime import outputs
from megatron_det.runtime.flags import number
from megatron_det.selftest import redaction
from megatron_det.selftest.report import FAILED, HELD, SKIPPED, Report, Row
from megatron_det.text import count_of, printable

if TYPE_CHECKING:
    from megatron_det.selftest.team import Team

_RANKS_ON_A_CPU = 3  # the fewest that can reveal an order
_LONGEST_DETAIL = 200
_MOST_SECONDS = 10**5

_DESCRIPTION = """\
Try the guarantees on this machine's devices: fixed-order sums against the pure sum, the kernel manifest,
and a rerun, a resume and a replay on one rank of a dense and an MoE model, also with each of
Transformer Engine, FP8, CUDA graphs and DeepEP that is installed. Then measure what they cost."""

_EPILOG = """\
Exit status: 0 nothing failed, 1 a check failed, 2 the machine breaks a rule or no chosen check can run.

Example:
  megatron-det selftest --only arithmetic -o selftest.json"""


def main(argv: Sequence[str]) -> int:
    parser = parser_for("selftest", _DESCRIPTION, _EPILOG)
    add = parser.add_argument
    add(
        "--nproc", type=int, metavar="N", help="start N local ranks (default: one for each GPU, or 3 without)"
    )
    add(
        "-o",
        "--output",
        metavar="FILE",
        help="write the report as JSON, with no host names, user names or paths",
    )
    add("--only", action="append", default=[], metavar="WORD", help="run the checks with WORD in their name")
    add(
        "--run-dir",
        type=Path,
        metavar="DIR",
        help="keep records, checkpoints and logs under DIR, which the nodes share (default: a temporary folder, "
        "made in the current one under torchrun or Slurm)",
    )
    add("--timeout", type=number(int, 1), default=900, metavar="S", help="seconds for one run or case (900)")
    args = parser.parse_args(argv)
    launcher.world_size(args.nproc)

    import torch

    # Workers are forked from this process on a CPU, and start afresh on a GPU.
    if not stack.gpu_in_use():
        startup.preload()
    from megatron_det.selftest import checks, team

    for word in args.only:
        if not any(checks.is_selected(name, [word]) for name in checks.names()):
            raise InputError(f"--only {word} is in no check's name. They are: {'; '.join(checks.names())}.")
    nproc = args.nproc or (torch.cuda.device_count() if stack.gpu_in_use() else _RANKS_ON_A_CPU)
    with contextlib.ExitStack() as exits:
        logs = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="megatron-det-")))
        ranks = exits.enter_context(team.gathered(nproc, logs, min(args.timeout, _MOST_SECONDS)))
        return _run(args, ranks, exits)


def _run(args: argparse.Namespace, team: "Team", exits: contextlib.ExitStack) -> int:
    from megatron_det.selftest import checks, training

    def changed(report: Report) -> None:
        """The file is kept current, so a job that is killed leaves what it had found."""
        if team.leads and report.rows and not report.finished and (row := report.rows[-1]).result != SKIPPED:
            print(f"{row.result:<8}{row.check}", file=sys.stderr, flush=True)
        if args.output:
            text = json.dumps(report.to_json(), indent=2) + "\n"
            team.on_each(lambda: write_atomically(args.output, text) if team.leads else None)

    if args.output:
        team.on_each(lambda: outputs.check_file("-o", args.output, []) if team.leads else None)
    folder = Path(team.on_each(lambda: team.leads and _new_folder(args.run_dir))[0])
    if not args.run_dir:
        exits.callback(shutil.rmtree, folder, ignore_errors=True)
        exits.callback(team.dismiss)
    shared = all(team.on_each(folder.is_dir))
    team.on_each(lambda: training.write_the_data(folder) if team.leads or not shared else None)
    if args.run_dir:
        team.logs = folder
    everyones = team.on_each(lambda: redaction.names_here(folder))
    report = Report(team.size, {name: kind for names in everyones for name, kind in names.items()}, changed)
    changed(report)
    checks.Checks(team, report, folder, args.only, shared=shared).run()
    report.finished = True
    if team.leads:
        print_json(report.to_json()) if args.json else _print(report)
        sys.stdout.flush()
    changed(report)
    if report.count(SKIPPED) == len(report.rows) and not report.costs:
        raise InputError("No chosen check can run here. Give another --only.")
    return DIFFERS if report.count(FAILED) else HOLDS


def _new_folder(parent: Path | None) -> str:
    """A relative path stays relative, since the nodes may mount one folder in different places."""
    if parent is None and launcher.is_one_rank_of_a_job():
        parent = Path()
    try:
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        made = tempfile.mkdtemp(prefix="megatron-det-selftest-", dir=parent)
    except OSError as error:
        raise InputError(f"cannot make a folder for the runs: {error}. Give a writable --run-dir.") from None
    return str(parent / os.path.basename(made)) if parent else made


def _print(report: Report) -> None:
    for platform in report.platforms:
        device = platform["cpu"] if platform["device"] == "cpu" else platform["device"]
        versions = f"torch {platform['torch']}, megatron-core {platform['megatron_core']}"
        print(f"{count_of(report.ranks, 'rank')} on {device}, over {platform['backend']}; {versions}")
    print()
    rows = sorted(report.rows, key=lambda row: (HELD, SKIPPED, FAILED).index(row.result))
    print_table(("result", "check", "detail"), ((row.result, row.check, _detail(row)) for row in rows))
    if report.costs:
        print()
        print_table(
            ("cost of", "under", "time", "ratio", "range", "against"),
            (
                (
                    cost["what"],
                    cost["variant"],
                    f"{cost['seconds'] * 1e3:.1f} ms",
                    f"{cost['ratio']:.2f}x",
                    f"{cost['low']:.2f} to {cost['high']:.2f}" if "low" in cost else "-",
                    cost["against"],
                )
                for cost in report.costs
            ),
        )
    print("\n" + ", ".join(f"{report.count(result)} {result}" for result in (HELD, FAILED, SKIPPED)) + ".")
    if not stack.gpu_in_use():
        print("No GPU was used. Stand-in kernels are torch versions of a GPU's, and say nothing about those.")
        if report.costs:
            print("These steps are short, which overstates fixed costs. `bench step` times longer ones.")


def _detail(row: Row) -> str:
    return printable([row.detail[:_LONGEST_DETAIL]]) + " (stand-in kernels)" * row.stand_ins
