"""Run one half of the suite of `compare`, in bf16 and fp32, and count its answers. It needs the `te-cpu` extra.

The tuning half also gives the limits of megatron_det/rounding/errors.py: 2.5 times the largest ratio of a harmless
change, rounded up to a half.
"""

import argparse
import collections
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from megatron_det.rounding.errors import LIMITS
from tests.unit_tests.determinism.rounding import forks, suite


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("half", choices=suite.HALVES)
    parser.add_argument("--log", type=Path, default=Path(os.devnull), help="for what the launches print")
    args = parser.parse_args()
    counts = collections.defaultdict(collections.Counter)
    largest = dict.fromkeys(LIMITS, 0.0)
    with forks.server(args.log) as server:
        for precision in suite.PRECISIONS:
            for case in (each for each in suite.HALVES[args.half] if each.runs_in(precision)):
                verdict = server.call(suite.compare, case, precision)
                rows = {precision: verdict} | (
                    {"bf16 alone": verdict.coarse or verdict} if precision == "bf16" else {}
                )
                for row, its in rows.items():
                    if case.module is None:
                        counts[row].update({"harmless": 1, "flagged": not its.holds(allow_rounding=True)})
                        for name in largest:
                            largest[name] = max([largest[name], *(each.ratios[name] for each in its.errors)])
                    else:
                        counts[row].update(
                            bugs=1, found=its.verdict == "differs", named=case.is_named_by(its)
                        )
                is_right = (
                    verdict.holds(allow_rounding=True) if case.module is None else case.is_named_by(verdict)
                )
                print(
                    "right" if is_right else "WRONG", precision, case.name, "->", verdict.headline, flush=True
                )
        server.call(suite.finish)
    for row, its in counts.items():
        print(f"{row}: " + ", ".join(f"{name} {int(count)}" for name, count in its.items()))
    print(
        "Largest ratios of harmless changes:",
        ", ".join(f"{name} {value:.2f}" for name, value in largest.items()),
    )


if __name__ == "__main__":
    main()
