"""`megatron-det kernels`: list the manifest, check source against it, and repeat its cases."""

import argparse
import collections
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_det.cli import DIFFERS, HOLDS
from megatron_det.cli.output import print_json, print_table
from megatron_det.compat import probes, stack
from megatron_det.errors import InputError
from megatron_det.kernels import check, installed, manifest, records
from megatron_det.kernels.entry import Entry, Mode, Status
from megatron_det.kernels.families import FAMILIES
from megatron_det.runtime.flags import count, number
from megatron_det.text import count_of


def main(argv: Sequence[str]) -> int:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="megatron-det kernels",
        description="The manifest of kernels.",
        epilog="Example:\n  megatron-det kernels list --family moe",
        formatter_class=raw,
    )
    commands = parser.add_subparsers(required=True, metavar="list|check|replay")

    def command(name: str, function: Any, summary: str, example: str, *, selects: bool) -> Any:
        added = commands.add_parser(
            name,
            help=summary,
            description=summary.capitalize() + ".",
            epilog=f"Example:\n  megatron-det kernels {example}",
            formatter_class=raw,
        )
        added.set_defaults(function=function)
        added.add_argument("--json", action="store_true", help="print the report as JSON")
        if selects:
            added.add_argument(
                "words", nargs="*", metavar="WORD", help="only kernels with one of these in the name"
            )
            added.add_argument("--family", action="append", choices=[family.name for family in FAMILIES])
        return added.add_argument

    add = command(
        "list", _list, "show each registered kernel and its status", "list --family moe", selects=True
    )
    add("--status", choices=[status.name.lower() for status in Status])

    add = command(
        "check", _check, "hold source against the manifest, without importing it", "check", selects=False
    )
    add(
        "paths", nargs="*", type=Path, metavar="PATH", help="your own source; by default, Megatron's and ours"
    )
    add(
        "--manifest",
        type=Path,
        metavar="FILE",
        help="your own manifest; by default, the nearest kernels.toml",
    )
    add(
        "--base",
        metavar="REVISION",
        help="a kernel that changed since then needs a changed test (origin/HEAD)",
    )
    add("--hazards", action="store_true", help="list Megatron's hazards, and not only count them")

    add = command(
        "replay",
        _replay,
        "repeat each case on this machine, and compare the bytes",
        "replay bias_gelu",
        selects=True,
    )
    add(
        "--interpret", action="store_true", help="run the Triton cases on the CPU, under Triton's interpreter"
    )
    add("--runs", type=number(int, 2), default=4, metavar="N", help="runs of each case (4)")
    add("--jobs", type=count, default=1, metavar="N", help="worker processes, which share one device (1)")
    add("--timeout", type=count, default=300, metavar="S", help="seconds for one case (300)")
    add("--time-limit", type=count, default=float("inf"), metavar="S", help="then skip what is left")
    args = parser.parse_args(argv)
    return args.function(args)


def _select(args: argparse.Namespace) -> list[Entry]:
    entries = [
        entry
        for entry in manifest.entries()
        if entry.family in (args.family or [entry.family])
        and any(word.lower() in entry.id.lower() for word in args.words or [""])
    ]
    if not entries:
        raise InputError(
            f"No kernel matches {' '.join(args.words)}. `megatron-det kernels list` shows them all."
        )
    return entries


def _counted(values: Any) -> str:
    return ", ".join(f"{count} {value}" for value, count in collections.Counter(values).most_common())


def _list(args: argparse.Namespace) -> int:
    rows = [
        {
            "id": entry.id,
            "source": entry.source,
            "name": entry.name,
            "family": entry.family,
            "needs": entry.needs,
            "status": manifest.status(entry),
            "remark": manifest.remark(entry),
            "tests": [case.id for case in entry.cases] + [entry.test] * bool(entry.test),
            "releases": manifest.releases_of(entry),
        }
        for entry in _select(args)
        if args.status in (None, manifest.status(entry).name.lower())
    ]
    if args.json:
        print_json({"kernels": rows})
    else:
        columns = ("family", "status", "needs", "id")
        print_table((*columns[:3], "kernel"), ([row[column] for column in columns] for row in rows))
        print(
            f"\n{count_of(len(rows), 'kernel')}: {_counted(row['status'] for row in rows) or 'none has that status'}."
        )
    return HOLDS


def _check(args: argparse.Namespace) -> int:
    theirs = bool(args.paths or args.manifest)
    report = (
        check.check_paths(args.paths, args.manifest, args.base)
        if theirs
        else check.check_installed(args.base)
    )
    if args.json:
        print_json({"holds": not report.problems, **dataclasses.asdict(report)})
    else:
        listed = theirs or args.hazards
        for line in (*(report.hazards if listed else ()), *report.notes, *report.problems):
            print(line)
        hazards = _counted(f"with {hazard.kind}" for hazard in report.hazards)
        hazards = hazards and f" Hazards: {hazards}" + ("." if listed else " (--hazards lists them).")
        verdict = _counted(problem.kind for problem in report.problems) or "all are registered"
        print(f"{count_of(report.kernels, 'kernel')}: {verdict}.{hazards}")
    return DIFFERS if report.problems else HOLDS


def _replay(args: argparse.Namespace) -> int:
    import torch

    from megatron_det.determinism import check as check_rules
    from megatron_det.verify import kernel_cases, kernel_workers

    check_rules().raise_if_refused()
    mode = Mode.INTERPRETER if args.interpret else Mode.GPU if stack.gpu_in_use() else Mode.CPU
    entries = _select(args)
    cases = list({case.id: case for entry in entries for case in entry.cases}.values())

    def progress(result: kernel_cases.Result) -> None:
        if args.json or sys.stderr.isatty():
            print(f"{result.outcome:<8}{result.seconds:6.1f} s  {result.id}", file=sys.stderr, flush=True)

    limits = {name: getattr(args, name) for name in ("runs", "jobs", "timeout", "time_limit")}
    results = kernel_workers.replay_all(cases, mode, progress=progress, **limits)
    outcomes = [result.outcome for result in results]
    failed = not {kernel_cases.DIFFERS, kernel_cases.ERROR}.isdisjoint(outcomes)
    platform = {
        "device": torch.cuda.get_device_name() if mode is Mode.GPU else "CPU",
        "torch": str(torch.__version__),
        "megatron-core": probes.megatron_version(),
        **probes.library_versions(),
    }
    if args.json:
        own = {(kernel.source, kernel.name): kernel.digest for kernel in installed.own_kernels()}
        digests = {
            case.id: own.get((entry.source, entry.name), "") for entry in entries for case in entry.cases
        }
        rows = [{**dataclasses.asdict(result), "digest": digests[result.id]} for result in results]
        heading = {
            "format_version": records.FORMAT_VERSION,
            "holds": not failed and kernel_cases.SAME in outcomes,
        }
        print_json({**heading, "mode": mode, "runs": args.runs, "platform": platform, "cases": rows})
    else:
        shown = [(r.outcome, r.id, r.detail.partition("\n")[0][:200]) for r in results]
        print_table(("result", "case", ""), sorted(shown, key=lambda row: row[0] in ("differs", "error")))
        print(f"\n{platform['device']}, {args.runs} runs of each case: {_counted(outcomes) or 'no case'}.")
        if mode is not Mode.GPU:
            print(
                "This says nothing about a GPU: compiled functions ran eagerly, and no two blocks ran at once."
            )
    if not failed and kernel_cases.SAME not in outcomes:
        raise InputError("No case could run here. Choose others, or try --interpret.")
    return DIFFERS if failed else HOLDS
