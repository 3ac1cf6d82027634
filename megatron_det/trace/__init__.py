"""Digests of every module's tensors, and finding where two runs began to differ. See docs/debugging.md.

`tracer`, `calls` and `log` record, with torch. The other modules read, with numpy alone.
"""

import dataclasses

from megatron_det.records.compare import Comparison, compare_runs
from megatron_det.records.run import Run


def compare_with_traces(a: Run, b: Run) -> Comparison:
    """`compare_runs`, and the diagnosis if both runs were traced."""
    comparison = compare_runs(a, b)
    if not (a.traced and b.traced):
        return comparison
    from megatron_det.trace.diagnosis import Diagnosis  # only a trace needs numpy

    return dataclasses.replace(comparison, trace=Diagnosis(comparison))
