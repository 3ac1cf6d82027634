"""The points that the charts draw, taken in one pass. Their number does not grow with the run's length."""

import itertools
import math
import operator
import sys
from collections.abc import Iterable
from typing import Any

from megatron_det.numerics.ulp import same_bits, ulp_distance
from megatron_det.records.metrics import DIGESTS
from megatron_det.records.steps import Line
from megatron_det.report.charts import Points

_SLICES = 2000  # several for each pixel column
_Row = tuple[int, Line, Line]


class Drawn:
    """Of each slice of `span`, every metric's extremes in both runs, and in their distance."""

    def __init__(self, rows: Iterable[_Row], metrics: list[str], span: tuple[int, int]) -> None:
        self.metrics, self.span = metrics, span
        self.a: dict[str, Points] = {metric: [] for metric in metrics}
        self.b: dict[str, Points] = {metric: [] for metric in metrics}
        self.distances: dict[str, Points] = {metric: [] for metric in metrics}
        self.floats: set[str] = set()
        """The metrics that are not counts."""
        self.bands: list[tuple[int, int]] = []
        """Where a digest differs. It has no distance, and often differs some steps before any metric does."""
        self._in_band = False
        width = (span[1] - span[0]) // _SLICES + 1
        for _, group in itertools.groupby(rows, key=lambda row: (row[0] - span[0]) // width):
            part = list(group)
            self._add_bands(part)
            for metric in metrics:
                self._add(metric, part)

    def _add(self, metric: str, rows: list[_Row]) -> None:
        ours = [(step, a[metric]) for step, a, _ in rows if metric in a]
        if any(isinstance(value, float) for _, value in ours):
            self.floats.add(metric)
        self.a[metric] += _extremes(ours)
        self.b[metric] += _extremes([(step, b[metric]) for step, _, b in rows if metric in b])
        self.distances[metric] += _extremes(
            [(step, _distance(a[metric], b[metric])) for step, a, b in rows if metric in a and metric in b]
        )

    def _add_bands(self, rows: list[_Row]) -> None:
        before = len(self.bands)
        for step, a, b in rows:
            if equal := [a[name] == b[name] for name in DIGESTS if name in a and name in b]:
                if not all(equal):
                    joins = self._in_band or len(self.bands) > before
                    self.bands.append((self.bands.pop()[0] if joins else step, step))
                self._in_band = not all(equal)


def _extremes(points: list[tuple[int, Any]]) -> Points:
    """The lowest, the highest, and the first that is not finite."""
    most, value = sys.float_info.max, operator.itemgetter(1)
    finite = [point for point in points if abs(point[1]) <= most]
    kept = {step: float(y) for step, y in (min(finite, key=value), max(finite, key=value))} if finite else {}
    if len(finite) < len(points):
        kept[next(step for step, y in points if not abs(y) <= most)] = math.nan
    return sorted(kept.items())


def _distance(a: Any, b: Any) -> float:
    if same_bits(a, b):
        return 0.0
    distance = ulp_distance(a, b)
    return float(min(distance.ulps, 2**64)) if distance else math.nan
