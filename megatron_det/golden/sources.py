"""Taking metrics from a run folder, a TensorBoard folder or a golden file, and choosing those to keep."""

import os
from collections.abc import Sequence
from pathlib import Path

from megatron_det.errors import InputError
from megatron_det.golden import tensorboard_events
from megatron_det.golden.values import Metrics, Series, as_sample, load_golden
from megatron_det.records import run
from megatron_det.records.compare import is_measurement

_OF_A_STEP = ("grad-norm", "params-norm", "num-zeros")


def load_metrics(given: str | os.PathLike[str]) -> Metrics:
    path = Path(given)
    if os.path.isfile(path / run.HEADER) or (path.name in (run.HEADER, run.STEPS) and path.is_file()):
        return from_run(run.load_run(path))
    if os.path.exists(path) and tensorboard_events.event_files(path):
        return tensorboard_events.load_events(path)
    if os.path.isdir(path):
        raise InputError(
            f"{path} has no {run.HEADER} and no TensorBoard event file. "
            "Name a run's --run-dir or --tensorboard-dir, or a golden file."
        )
    return load_golden(path)


def from_run(record: run.Run) -> Metrics:
    found: dict[str, dict[int, run.Value]] = {}
    for step, line in record.steps.items():
        for name, value in line.items():
            found.setdefault(name, {})[step] = value if isinstance(value, str) else as_sample(name, value)
    series = {name: Series(values) for name, values in found.items()}
    return Metrics(str(record.path), series, unfinished_because=record.unfinished_because)


def is_loss(metric: str) -> bool:
    return metric.endswith("loss")


def to_record(metrics: Metrics, names: Sequence[str] | None = None) -> dict[str, Series]:
    """The series that a golden file should hold: `names`, or by default those that repeat exactly."""
    if metrics.unfinished_because:
        raise InputError(f"{metrics.source} {metrics.unfinished_because}. Record a run that finished.")
    available = {name: series for name, series in metrics.series.items() if series.values}
    if not names:
        # TensorBoard also has settings, such as the batch size, that a run record lacks.
        names = [
            name
            for name, series in available.items()
            if not is_measurement(name) and (not series.float32 or is_loss(name) or name in _OF_A_STEP)
        ]
    absent = [name for name in names if name not in available]
    if absent or not names:
        raise InputError(
            f"{metrics.source} has no {' or '.join(absent) or 'loss, norm or count'}. "
            f"Choose with --metric from what it has: {', '.join(available) or 'nothing'}."
        )
    if unusable := [name for name in names if available[name].rounded]:
        raise InputError(
            f"{metrics.source} holds {unusable[0]} at five decimals, so its bits are lost. Record the run itself."
        )
    return {name: available[name] for name in names}
