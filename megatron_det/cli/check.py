"""`megatron-det check`: what each guarantee says of a job, with no rank started and no GPU."""

import argparse
import dataclasses
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_det.cli import HOLDS, UNUSABLE
from megatron_det.cli.output import parser_for, print_json, print_table
from megatron_det.errors import InputError
from megatron_det.golden import case_file
from megatron_det.preflight import job_verdicts, jobs
from megatron_det.preflight.job_verdicts import GUARANTEES, NOT_CHECKED, Answer, Checked
from megatron_det.runtime.flags import add_record_args, count
from megatron_det.text import count_of, printable

FORMAT_VERSION = 1

_DESCRIPTION = """\
Say what each guarantee makes of a job, and what to change, without a GPU and without starting it. A
CASE is a YAML file with MODEL_ARGS, or a folder of cases. FLAGS are the script's and ours. Without
a script they are the built-in trainer's if it has them all, and otherwise Megatron's."""

_EPILOG = """\
The exit status is 2 if the guarantee that the flags ask for is not accepted.

Example:
  megatron-det check --nproc 8 --tensor-model-parallel-size 2 --reference-layout current"""


def _parser() -> argparse.ArgumentParser:
    parser = parser_for(
        "check", _DESCRIPTION, _EPILOG, usage="%(prog)s [--nproc N] [--json] [SCRIPT] [CASE...] FLAGS"
    )
    parser.add_argument(
        "--nproc",
        type=count,
        metavar="N",
        help="the job's ranks, on all nodes (default: the fewest that fit)",
    )
    add_record_args(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    flags, rest = parser.parse_known_args(argv)
    if not argv:
        parser.error("give a script, a case or flags")
    if rest[:1] == ["-m"]:
        raise InputError(
            "check cannot read the command line of a trainer that runs as a module, as ms-swift and verl do. "
            "`run` refuses such a job before its first step, so try a small one under `megatron-det verify -m`."
        )
    ranks, as_json = vars(flags).pop("nproc"), vars(flags).pop("json")
    paths = list(itertools.takewhile(lambda word: not word.startswith("-"), rest))
    script, cases = _script_and_cases(paths)
    job = jobs.Job(script=script, flags=flags, argv=rest[len(paths) :], ranks=ranks)

    checked = [] if cases else [job_verdicts.check(job)]
    skipped, unusable = dict[str, str](), dict[str, str]()
    for path in cases:
        try:
            case = case_file.load_training(path)
            if isinstance(case, str):
                skipped[str(path)] = case
            else:
                checked.append(job_verdicts.check(job.of_case(case)))
        except InputError as error:
            unusable[str(path)] = str(error) if str(path) in str(error) else f"{path}: {error}"
    if not checked:
        raise InputError("\n".join([*unusable.values(), *(f"{path} {why}" for path, why in skipped.items())]))

    if as_json:
        report = {"jobs": list(map(_as_json, checked)), "skipped": skipped, "unusable": unusable}
        print_json({"format_version": FORMAT_VERSION, **report, "not_checked": NOT_CHECKED})
    else:
        _print(checked, skipped)
    for message in unusable.values():
        print(printable([f"megatron-det check: {message}"]), file=sys.stderr)
    return UNUSABLE if unusable or not all(one.holds for one in checked) else HOLDS


def _script_and_cases(paths: list[str]) -> tuple[str | None, list[Path]]:
    script, cases = None, list[Path]()
    for index, path in enumerate(paths):
        if os.path.isdir(path):
            cases += [folder / case_file.FILE for folder in case_file.find_cases([path])]
        elif not os.path.isfile(path):
            raise InputError(f"There is no script or case {path}. Check the path.")
        elif path.lower().endswith((".yaml", ".yml")):
            cases.append(Path(os.path.abspath(path)))
        elif index == 0:
            script = path
        else:
            raise InputError(f"{path} is not a YAML file or a folder. Give one script, before the cases.")
    return script, list(dict.fromkeys(cases))


def _as_json(one: Checked) -> dict[str, Any]:
    return {
        "case": one.job.case and str(one.job.case),
        "read_by": one.settings.read_by,
        "ranks": one.settings.ranks,
        "asked": one.settings.asked.label,
        "guarantees": {
            guarantee.label: {"accepted": answer.accepted, **dataclasses.asdict(answer)}
            for guarantee, answer in one.answers.items()
        },
        "notes": one.notes,
    }


def _describe(one: Checked) -> Iterator[str]:
    settings = one.settings
    ranks = count_of(settings.ranks, "rank") + ("" if one.job.ranks else " (assumed; pass --nproc)")
    yield f"{one.job.case or 'The job'}, read by {settings.read_by}, on {ranks}"
    yield from (f"  note: {note}" for note in one.notes)
    for guarantee, answer in one.answers.items():
        asked = " (asked for)" if guarantee == settings.asked else ""
        yield f"{guarantee.flag}{asked}: {answer.verdict}"
        yield from (f"  change the flags: {text}" for text in answer.flags.refusals)
        yield from (f"  change the environment: {text}" for text in answer.environment.refusals)
        yield from (f"  not examined: {text}" for text in answer.unexamined if text not in one.notes)
        yield from (f"  warning: {text}" for text in (*answer.flags.warnings, *answer.environment.warnings))
        if answer.not_verified_on_a_gpu and not answer.refused:
            yield f"  not yet verified on a GPU: {'; '.join(answer.not_verified_on_a_gpu)}"


def _print(checked: list[Checked], skipped: dict[str, str]) -> None:
    for one in checked:
        print(printable(_describe(one)), end="\n\n")
    if skipped:
        print(printable(f"Skipped: {path} {why}" for path, why in skipped.items()), end="\n\n")
    print("Not checked here:", *NOT_CHECKED, sep="\n  ")
    if len(checked) > 1:
        print()
        print_table(
            (f"of {len(checked)} cases", "undecided", "accepted", "their environments aside"),
            ((each.flag, *_counts([one.answers[each] for one in checked])) for each in GUARANTEES),
        )


def _counts(answers: list[Answer]) -> tuple[int, int, int]:
    verdicts = [answer.verdict for answer in answers]
    by_flags = sum(not answer.flags.refusals and not answer.unexamined for answer in answers)
    return verdicts.count("undecided"), verdicts.count("accepted"), by_flags
