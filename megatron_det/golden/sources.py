"""Taking metrics from a run folder, a TensorBoard folder or a golden file, and choosing those to keep."""

import os
from collections.abc import Sequence
from pathlib import Path

from megatron_det.errors import InputError
from megatron_det.golden import tensorboard_events
from megatron_det.golden.values import Metrics, Series, as_sample, load_golden, refuse_too_large, sample_size
from megatron_det.records import run
from megatron_det.records.metrics import INPUTS, is_measurement

_OF_A_STEP = ("grad-norm", "params-norm", "num-zeros")
_SAMPLED = 251  # a prime, so that it meets the lines with a digest or an evaluation at their true rate


def load_metrics(given: str | os.PathLike[str]) -> Metrics:
    path = Path(given)
    if os.path.isfile(path / run.HEADER) or run.folder_of(path) != path:
        return from_run(run.load_run(path))
    if os.path.exists(path) and tensorboard_events.event_files(path):
        return tensorboard_events.load_events(path)
    if os.path.isdir(path):
        raise InputError(
            f"{path} has no {run.HEADER} and no TensorBoard event file. "
            "Name a run's --run-dir or --tensorboard-dir, or a golden file."
        )
    return load_golden(path)


def load_to_record(given: str | os.PathLike[str], names: Sequence[str] | None) -> Metrics:
    """`load_metrics`, but a run record whose golden file would be too large is refused before it is loaded."""
    folder = run.folder_of(given)
    if not all(os.path.isfile(folder / name) for name in (run.HEADER, run.STEPS)):
        return load_metrics(given)
    count, samples = run.sample_lines(folder, _SAMPLED)
    size = sum(
        sample_size(name, step, value)
        for step, line in samples
        for name, value in line.items()
        if (name in names if names else not is_measurement(name))
    )
    refuse_too_large(f"The golden values of {folder}", size * count / max(len(samples), 1))
    metrics = from_run(run.load_run(folder), names)
    # Only a mistake needs the other metrics, for its message.
    return metrics if metrics.series.keys() >= set(names or ()) else load_metrics(given)


def from_run(record: run.Run, names: Sequence[str] | None = None) -> Metrics:
    found: dict[str, dict[int, run.Value]] = {}
    for step, line in record.steps.items():
        for name, value in line.items():
            if (not names or name in names) and not (name in INPUTS and isinstance(value, str)):
                found.setdefault(name, {})[step] = value if isinstance(value, str) else as_sample(name, value)
    series = {name: Series(values) for name, values in found.items()}
    return Metrics(str(record.path), series, tuple(record.notes), record.unfinished_because)


def is_loss(metric: str) -> bool:
    return metric.endswith("loss")


def to_record(metrics: Metrics, names: Sequence[str] | None = None) -> dict[str, Series]:
    """The series that a golden file should hold: `names`, or by default those that repeat exactly."""
    if metrics.unfinished_because:
        raise InputError(f"{metrics.source} {metrics.unfinished_because}. Record a whole run.")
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
