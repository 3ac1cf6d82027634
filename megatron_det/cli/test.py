"""`megatron-det test`: run functional cases against their golden values."""

import argparse
import collections
import os
from collections.abc import Sequence
from pathlib import Path

from megatron_det.cli import DIFFERS, HOLDS, UNUSABLE
from megatron_det.cli.output import parser_for, print_json
from megatron_det.errors import InputError
from megatron_det.golden.case_file import Case, find_cases, load_case
from megatron_det.launch import launcher
from megatron_det.records.run import FORMAT_VERSION
from megatron_det.runtime.flags import count
from megatron_det.verify.cases.runner import FAILED, REFUSED, Outcome, Runner

_DESCRIPTION = """\
Run functional cases, written as Megatron-LM's model_config.yaml, against their golden values.
Without a GPU, they run under the portable CPU profile."""

_EPILOG = """\
Exit status: 0 all passed, 1 one failed, 2 none failed but one was unusable.

Example, in a clone of megatron_det:
  megatron-det test tests/functional_tests/test_cases/dense_fp32"""


def _parser() -> argparse.ArgumentParser:
    parser = parser_for("test", _DESCRIPTION, _EPILOG, allow_abbrev=False)
    add = parser.add_argument
    add("cases", nargs="+", metavar="CASE", help="a case's folder, or a folder of cases")
    add("--script", metavar="SCRIPT", help="your own pretrain script (default: the built-in trainer)")
    add("--golden", metavar="PATH", help="a folder of golden values, or one file (default: golden_values/)")
    add("--nproc", type=count, metavar="N", help="ranks (default: GPUS_PER_NODE, or 8)")
    strictness = parser.add_mutually_exclusive_group().add_argument
    strictness("--update", action="store_true", help="rewrite this platform's values, and show what moved")
    strictness(
        "--require-goldens", action="store_true", help="fail unless this platform's values cover the run"
    )
    return parser


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_intermixed_args(argv)
    if launcher.is_one_rank_of_a_job():
        raise InputError(
            "test starts its own ranks, on one machine. On a cluster, run the job with --run-dir, and check it "
            "with `megatron-det golden compare`."
        )
    loaded = [_load(folder) for folder in find_cases(args.cases)]
    if args.golden is not None and not args.update and not os.path.exists(args.golden):
        raise InputError(
            f"--golden {args.golden} does not exist. Check the path, or pass --update to write it."
        )
    outcomes = []
    with Runner(script=args.script, golden=args.golden, nproc=args.nproc) as runner:
        runner.check_sharing([case for case in loaded if isinstance(case, Case)])
        for case in loaded:
            if isinstance(case, Case):
                outcomes.append(runner.run(case, update=args.update, require_goldens=args.require_goldens))
            else:
                outcomes.append(case)
            if not args.json:
                print(outcomes[-1], flush=True)
    counts = collections.Counter(outcome.verdict for outcome in outcomes)
    status = DIFFERS if counts[FAILED] else UNUSABLE if counts[REFUSED] else HOLDS
    if args.json:
        cases = [outcome.to_json() for outcome in outcomes]
        print_json({"format_version": FORMAT_VERSION, "passed": status == HOLDS, "cases": cases})
    else:
        tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        print(f"{len(outcomes)} case{'s' * (len(outcomes) != 1)}: {tally}.")
    return status


def _load(folder: Path) -> Case | Outcome:
    try:
        return load_case(folder)
    except InputError as error:
        return Outcome(folder.name, REFUSED, lines=[str(error)])
