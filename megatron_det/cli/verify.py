"""`megatron-det verify`: launch twice, or once on each of several layouts, and compare."""

import argparse
import contextlib
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_det.cli import DIFFERS, HOLDS, UNUSABLE, diff
from megatron_det.cli.output import parser_for, print_json, print_table
from megatron_det.errors import InputError
from megatron_det.launch import launcher
from megatron_det.records.compare import Comparison
from megatron_det.runtime.flags import add_nproc, count, parsed_by, split_flags
from megatron_det.text import printable
from megatron_det.verify import launches, layouts, resume_at

_DESCRIPTION = """\
Launch a run twice from scratch, the second time with perturbed timing, and compare every bit. If
they differ, launch both again with a trace, and show the origin. FLAGS are the script's and ours,
or without a script those of `megatron-det pretrain`. COMMAND is any that blocks until its job ends.
It finds its folder in MEGATRON_DET_RUN_DIR."""

_EPILOG = """\
It keeps no --save: the outputs of Megatron and Megatron-Bridge go to verify's own folder. A Python
process of a launch is stopped before it changes or removes an older file. The launches print to
standard error, and the verdict to standard output.

Example:
  megatron-det verify --deterministic-mode --train-iters 2"""


def _parser() -> argparse.ArgumentParser:
    parser = parser_for(
        "verify",
        _DESCRIPTION,
        _EPILOG,
        usage="%(prog)s [--nproc N | --layouts LIST] [--resume-at STEP] [[-m] SCRIPT] FLAGS\n"
        "       %(prog)s [--resume-at STEP] -- COMMAND...",
    )
    add_nproc(parser)
    parser.add_argument("-m", action="store_true", help="SCRIPT names a module, as for `python -m`")
    parser.add_argument(
        "--layouts",
        type=parsed_by(layouts.parse),
        metavar="LIST",
        help="launch once on each layout instead, as in dp1,tp4,dp2-tp2,pp2-ep2, or as DPxPP in 1x1,3x1,2x2",
    )
    parser.add_argument(
        "--resume-at",
        type=count,
        metavar="STEP",
        help="have the second run save after STEP, end, and resume in new processes",
    )
    parser.add_argument("--run-dir", type=Path, metavar="DIR", help="keep the records under DIR")
    return parser


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str], list[str]]:
    """verify's own flags, those of the launches, and the command. After a script, `--` is the script's."""
    at = argv.index("--") if "--" in argv else len(argv)
    args, flags = _parser().parse_known_args(argv[:at])
    if at == len(argv) or any(not word.startswith("-") for word in split_flags(flags)[1][:1]):
        return args, [*["-m"] * args.m, *flags, *argv[at:]], []
    if unused := [
        *flags,
        *["--nproc"] * bool(args.nproc),
        *["--layouts"] * bool(args.layouts),
        *["-m"] * args.m,
    ]:
        raise InputError(
            f"verify runs the command as it is, and cannot add {unused[0]}. Put that in the command."
        )
    if not argv[at + 1 :]:
        raise InputError("Give a command after `--`, as in `verify -- bash launch.sh`.")
    return args, [], argv[at + 1 :]


def main(argv: Sequence[str]) -> int:
    args, flags, command = _parse(list(argv))
    if launcher.is_one_rank_of_a_job():
        raise InputError(
            "verify starts its own ranks. On a cluster, put it before the launcher, as in `verify -- srun ...`, "
            "or submit the job twice with a --run-dir each, and compare them with `megatron-det diff`."
        )
    if args.layouts and args.nproc:
        raise InputError("--layouts sets the number of ranks for each launch. Drop --nproc.")
    if args.layouts and args.resume_at:
        raise InputError("--resume-at and --layouts are two checks. Run verify once with each.")
    recipe = launches.Recipe(None, (), command) if command else launches.Recipe.parse(flags)
    # Other machines see the working directory more often than they see this one's /tmp.
    workspace = launches.workspace(args.run_dir, Path.cwd() if command else None)
    with workspace as (folder, keep), contextlib.closing(recipe.launcher):
        try:
            status = _across_layouts(recipe, folder, args) if args.layouts else _twice(recipe, folder, args)
        except launches.LaunchFailed as failure:
            if failure.status != UNUSABLE:
                print(f"megatron-det verify: a launch failed with status {failure.status}", file=sys.stderr)
            return UNUSABLE if failure.status == UNUSABLE else DIFFERS
        if status != HOLDS:
            keep()
            print(f"The records are in {folder}.", file=sys.stderr)
        return status


_Launch = tuple[str, launches.Recipe, int | None]
"""The name of its folder, what to run, and on how many ranks."""


def _launch_each(
    folder: Path, each: Sequence[_Launch], suffix: str = "", flags: Sequence[str] = ()
) -> list[Path]:
    run_dirs = launches.claim(folder, [name + suffix for name, _, _ in each])
    for index, (run_dir, (_, recipe, nproc)) in enumerate(zip(run_dirs, each, strict=True)):
        timing = ", with perturbed timing" * (index > 0)
        print(f"Launch {index + 1} of {len(each)}{timing}: {run_dir.name}", file=sys.stderr)
        recipe.launch(run_dir, nproc, *flags, perturbed=index > 0)
    return run_dirs


def _compare(folder: Path, pair: Sequence[_Launch], suffix: str, flags: list[str]) -> Comparison:
    return launches.compare(*_launch_each(folder, pair, suffix, flags))


def _twice(recipe: launches.Recipe, folder: Path, args: argparse.Namespace) -> int:
    if args.resume_at:
        return diff.report(resume_at.compare(recipe, folder, args.nproc, args.resume_at), as_json=args.json)
    compare = functools.partial(
        _compare, folder, [(name, recipe, args.nproc) for name in ("first", "second")]
    )
    return diff.report(launches.with_origin(compare("", []), compare), as_json=args.json)


def _across_layouts(recipe: launches.Recipe, folder: Path, args: argparse.Namespace) -> int:
    names = [layout.name for layout in args.layouts]
    variants = layouts.launches(recipe, args.layouts)
    planned = [(name, *variant) for name, variant in zip(names, variants, strict=True)]
    run_dirs = _launch_each(folder, planned)
    comparisons = [launches.compare(run_dirs[0], run_dir) for run_dir in run_dirs]
    if odd := next((index for index, each in enumerate(comparisons) if each.verdict == "differs"), None):
        rerun = functools.partial(_compare, folder, [planned[0], planned[odd]])
        comparisons[odd] = launches.with_origin(comparisons[odd], rerun)
    different = [comparison for comparison in comparisons if not comparison.identical]
    reports, table = [], []
    for (name, _, nproc), comparison in zip(planned, comparisons, strict=True):
        last = comparison.b.steps[max(comparison.b.steps)]
        reports.append({"layout": name, "ranks": nproc, "state": last.get("state"), **comparison.to_json()})
        verdict = f"differs from step {comparison.first.step}" if comparison.first else comparison.verdict
        table.append(
            [name, nproc, *(last.get(key, "-") for key in ("lm loss", "grad-norm", "state")), verdict]
        )
    if args.json:
        origin = next((report["origin"] for report in reports if report["origin"]), None)
        print_json({"identical": not different, "origin": origin, "layouts": reports})
        return DIFFERS if different else HOLDS
    print_table(
        ["layout", "ranks", "last loss", "last grad-norm", "state digest", f"against {names[0]}"], table
    )
    if different:
        print(different[0])
        return DIFFERS
    print(f"All {len(names)} layouts are bit-identical at each of {len(comparisons[0].steps)} steps.")
    for note in dict.fromkeys(note for comparison in comparisons[1:] for note in comparison.notes):
        print(printable([note]))
    return HOLDS
