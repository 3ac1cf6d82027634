"""`megatron-det golden`: record golden values, and compare a run with them."""

import argparse
from collections.abc import Sequence

from megatron_det.cli import DIFFERS, HOLDS
from megatron_det.cli.output import print_json, print_report
from megatron_det.golden.compare import compare_golden
from megatron_det.golden.coverage import describe_recorded
from megatron_det.golden.sources import load_metrics, load_to_record, to_record
from megatron_det.golden.values import write_golden
from megatron_det.records import run
from megatron_det.records.steps import describe_steps
from megatron_det.runtime import outputs
from megatron_det.text import printable

_RECORD = """\
Example:
  megatron-det pretrain --deterministic-mode --train-iters 2 --run-dir runs/a
  megatron-det golden record runs/a -o golden.json"""

_COMPARE = """\
Exit status: 0 they match, 1 they differ, 2 unusable input.

Example:
  megatron-det pretrain --deterministic-mode --train-iters 2 --run-dir runs/a
  megatron-det golden record runs/a -o golden.json
  megatron-det pretrain --deterministic-mode --train-iters 2 --run-dir runs/b
  megatron-det golden compare golden.json runs/b"""


def _parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="megatron-det golden",
        description="Golden values, in Megatron-LM's JSON format.",
        epilog=_COMPARE,
        formatter_class=raw,
    )
    actions = parser.add_subparsers(dest="action", required=True)
    text = "write every step of a run at full precision"
    record = actions.add_parser(
        "record", help=text, description=f"{text.capitalize()}.", epilog=_RECORD, formatter_class=raw
    )
    record.add_argument("run", metavar="RUN", help="a run's --run-dir or --tensorboard-dir")
    record.add_argument("-o", "--output", required=True, metavar="FILE", help="the golden file to write")
    text = "show the first step at which each metric leaves its golden values"
    compare = actions.add_parser(
        "compare", help=text, description=f"{text.capitalize()}.", epilog=_COMPARE, formatter_class=raw
    )
    compare.add_argument("golden", metavar="GOLDEN", help="a golden file")
    compare.add_argument(
        "actual", metavar="ACTUAL", help="a run folder, a TensorBoard folder or a golden file"
    )
    compare.add_argument(
        "--approximate", action="store_true", help="allow 5%% in a loss, as for an opted-out case"
    )
    for action in (record, compare):
        action.add_argument(
            "--metric", action="append", metavar="NAME", help="only this one; may be repeated"
        )
        action.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    return _record(args) if args.action == "record" else _compare(args)


def _record(args: argparse.Namespace) -> int:
    outputs.check_file("-o", args.output, [args.run])
    metrics = load_to_record(args.run, args.metric)
    series = to_record(metrics, args.metric)
    write_golden(args.output, series)
    steps = sorted({step for one in series.values() for step in one.values})
    notes = [*metrics.notes, *describe_recorded(series, len(steps), metrics)]
    if args.json:
        print_json({"golden": args.output, "metrics": list(series), "steps": len(steps), "notes": notes})
        return HOLDS
    width = ", as float32, which is all that TensorBoard holds" if next(iter(series.values())).float32 else ""
    wrote = f"Wrote {args.output}: {', '.join(series)} over {describe_steps(steps)}{width}."
    print(printable([wrote, *notes]))
    return HOLDS


def _compare(args: argparse.Namespace) -> int:
    run.refuse_one_source(args.golden, args.actual)
    golden, actual = load_metrics(args.golden), load_metrics(args.actual)
    comparison = compare_golden(golden, actual, metrics=args.metric, approximate=args.approximate)
    print_report(comparison, args.json)
    return HOLDS if comparison.holds else DIFFERS
