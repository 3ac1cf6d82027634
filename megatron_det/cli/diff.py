"""megatron-det diff: the first place where two runs differ."""

import argparse
from collections.abc import Sequence

from megatron_det.cli import DIFFERS, HOLDS
from megatron_det.cli.output import print_json
from megatron_det.records.compare import Comparison, compare_runs
from megatron_det.records.run import load_run


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-det diff",
        description="Compare two run records bit for bit, and show the first step and metric that differ.",
        epilog="Exit status: 0 identical, 1 they differ or one did not finish, 2 unusable input.",
    )
    parser.add_argument("a", metavar="A", help="a run's --run-dir")
    parser.add_argument("b", metavar="B", help="the other run's")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    args = parser.parse_args(argv)
    return report(compare_runs(load_run(args.a), load_run(args.b)), as_json=args.json)


def report(comparison: Comparison, *, as_json: bool) -> int:
    """Print the comparison, and return the exit status."""
    if as_json:
        print_json(comparison.to_json())
    else:
        print(comparison)
    return HOLDS if comparison.identical else DIFFERS
