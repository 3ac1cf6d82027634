"""megatron-det diff: the first place where two runs differ."""

from collections.abc import Sequence

from megatron_det.cli import DIFFERS, HOLDS
from megatron_det.cli.output import parser_for, print_report
from megatron_det.records.compare import Comparison
from megatron_det.records.metrics import is_evaluation
from megatron_det.records.run import load_run, refuse_one_source
from megatron_det.report import write_report
from megatron_det.runtime import outputs
from megatron_det.trace import compare_with_traces

_DESCRIPTION = """\
Compare two run records bit for bit, and show the first step and metric that differ. If both were
traced, also show the rank and module where the difference began."""

_EPILOG = """\
Exit status: 0 identical, 1 they differ or a record is not whole, 2 unusable input.

Example:
  megatron-det pretrain --deterministic-mode --train-iters 2 --run-dir runs/a
  megatron-det pretrain --deterministic-mode --train-iters 2 --run-dir runs/b
  megatron-det diff runs/a runs/b --html report.html"""


def main(argv: Sequence[str]) -> int:
    parser = parser_for("diff", _DESCRIPTION, _EPILOG)
    parser.add_argument("a", metavar="A", help="a run's --run-dir")
    parser.add_argument("b", metavar="B", help="the other run's")
    parser.add_argument("--html", metavar="FILE", help="also write it as one page that works offline")
    args = parser.parse_args(argv)
    refuse_one_source(args.a, args.b)
    if args.html is not None:
        outputs.check_file("--html", args.html, [args.a, args.b])
    comparison = compare_with_traces(load_run(args.a), load_run(args.b))
    if args.html is not None:
        write_report(comparison, args.html)
    status = report(comparison, as_json=args.json)
    if comparison.first and not comparison.trace and not args.json:
        first, last = comparison.steps_to_trace()
        if is_evaluation(comparison.first.metric):
            print("The difference begins in an evaluation: check its data, its order and its random numbers.")
        else:
            print(f"To find the rank and module, rerun both with --trace-steps {first}:{last}.")
    return status


def report(comparison: Comparison, *, as_json: bool) -> int:
    """Print the comparison, and return the exit status."""
    print_report(comparison, as_json)
    return HOLDS if comparison.identical else DIFFERS
