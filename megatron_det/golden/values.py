"""Reading and writing golden values in Megatron-LM's JSON format. docs/formats.md has the format."""

import dataclasses
import io
import itertools
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from megatron_det.errors import InputError
from megatron_det.files import read_text, write_atomically
from megatron_det.records.metrics import DIGESTS
from megatron_det.records.steps import Value

MAX_BYTES = 128 * 2**20
MAX_DEPTH = 16

_FULL = "full"
_ROUNDED = (None, "rounded_5_decimals")
_NO_SAMPLE = "nan"
_INFERENCE_FIELDS = {"generated_tokens", "generated_text", "logprobs", "generated_logprobs"}
_AGAIN = "Restore it, or write it again with `megatron-det golden record`."


@dataclasses.dataclass(frozen=True)
class Series:
    """One metric's samples by step, in increasing order."""

    values: dict[int, Value]
    rounded: bool = False
    """Whether they were rounded to five decimals."""
    float32: bool = False
    """Whether they have been through TensorBoard, which holds no more than that."""
    by_position: bool = False
    """Whether the keys count a run's samples from 0, as in the oldest form, and are not steps."""


@dataclasses.dataclass(frozen=True)
class Metrics:
    """What a golden file, a run record or a TensorBoard folder holds."""

    source: str
    series: dict[str, Series]
    notes: tuple[str, ...] = ()
    unfinished_because: str | None = None
    from_tensorboard: bool = False


def load_golden(path: str | os.PathLike[str]) -> Metrics:
    document = _parse(path, read_text(path, limit=MAX_BYTES))
    if not isinstance(document, dict):
        raise InputError(f"{path} is JSON, but not an object of metrics. Name a golden file.")
    if not document:
        raise InputError(f"{path} is empty: it holds {{}} and no metric. {_AGAIN}")
    if any(
        isinstance(part, dict) and _INFERENCE_FIELDS & part.keys() and not any(map(_is_metric, part.values()))
        for part in (document, *document.values())
    ):
        raise InputError(
            f"{path} is an inference result (generated tokens), with no training steps. Name a training run's file."
        )
    if not any(map(_is_metric, document.values())):
        raise InputError(f'{path} has no metric with "values", so it is not a golden file. Name one.')
    series, notes = {}, []
    for name, entry in document.items():
        if type(entry) in (int, float):
            notes.append(f"{name} in {path} is one number and has no steps, so it was left out.")
            continue
        try:
            series[name] = _series(name, entry)
        except ValueError as error:
            raise InputError(f"{path}, metric {_short(name)}: {error}. {_AGAIN}") from None
    return Metrics(str(path), series, tuple(sorted(notes)))


def write_golden(path: str | os.PathLike[str], series: Mapping[str, Series]) -> None:
    """Replace the file, or leave it as it was. Equal values give equal bytes."""
    text = io.StringIO()
    json.dump({name: _entry(one) for name, one in series.items()}, text, indent=4)
    refuse_too_large(str(path), text.tell() + 1)
    write_atomically(path, text.getvalue() + "\n")


def sample_size(metric: str, step: int, value: Value) -> int:
    """The bytes that a sample takes in a golden file."""
    sample = value if isinstance(value, str) else as_sample(metric, value)
    return len(f'{"":12}"{step}": {json.dumps(sample)},\n')


def refuse_too_large(what: str, size: float) -> None:
    if size > MAX_BYTES:
        raise InputError(
            f"{what} would take about {size / 2**20:.0f} MiB, which is over the limit of {MAX_BYTES >> 20} MiB. "
            "Choose fewer metrics with --metric, or record a shorter run."
        )


def as_sample(metric: str, number: float) -> int | float:
    """One type for each metric, so that 1 and 1.0 are the same sample, and counts are subtracted."""
    if metric == "num-zeros" and (isinstance(number, int) or number.is_integer()):
        return int(number)
    return number if isinstance(number, int) and abs(number) > 2**53 else float(number)


def _entry(series: Series) -> dict[str, Any]:
    steps = list(series.values)
    # Megatron-LM samples step 1, then the multiples of its interval.
    regular = steps[1:] if len(steps) > 2 else steps
    return {
        "start_step": steps[0],
        "end_step": steps[-1],
        "step_interval": math.gcd(*(b - a for a, b in itertools.pairwise(regular))) or 1,
        **({} if series.rounded else {"value_precision": _FULL}),
        **({"value_width": "float32"} if series.float32 and not series.rounded else {}),
        "values": {str(step): value for step, value in series.values.items()},
    }


def _parse(path: str | os.PathLike[str], text: str) -> Any:
    text = text.rstrip("\0 \t\n")
    if not text:
        raise InputError(f"{path} is empty. {_AGAIN}")
    too_deep = InputError(f"{path} nests deeper than the limit of {MAX_DEPTH}. Name a golden file.")
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path} {_diagnose(text, error)}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}. {_AGAIN}") from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [part for item in containers for part in (item.values() if isinstance(item, dict) else item)]
    if containers:
        raise too_deep
    return document


def _diagnose(text: str, error: json.JSONDecodeError) -> str:
    if text.startswith("version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself. Run `git lfs pull`."
    if re.search(r"^<{7} ", text, re.MULTILINE):
        return "has the markers of a merge conflict. Take one side, or record it again."
    rest = text[error.pos :]
    cut = error.msg.startswith("Unterminated") or re.fullmatch(r"[\w.+\\-]{0,12}", rest)
    if cut and error.msg != "Extra data" and text.lstrip().startswith("{"):
        return f"is truncated: its JSON breaks off at line {error.lineno}. {_AGAIN}"
    return f"is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}. {_AGAIN}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {_short(key)} appears twice in one object")
        found[key] = value
    return found


def _is_metric(entry: object) -> bool:
    return isinstance(entry, dict) and "values" in entry


def _series(name: str, entry: Any) -> Series:
    if not _is_metric(entry) or not isinstance(given := entry["values"], dict | list):
        raise ValueError('it has no "values" by step')
    precision, width = entry.get("value_precision"), entry.get("value_width")
    if precision != _FULL and precision not in _ROUNDED:
        raise ValueError(f'"value_precision" is {_short(precision)}, and only "full" or none is known')
    if width not in (None, "float32"):
        raise ValueError(f'"value_width" is {_short(width)}, and only "float32" or none is known')
    if isinstance(given, list):
        start, interval = (_whole(entry.get(key), f'"{key}"') for key in ("start_step", "step_interval"))
        steps = [start + index * interval for index in range(len(given))]
    else:
        steps, given = [_whole(key, "a step") for key in given], list(given.values())
    if len(set(steps)) < len(steps):
        raise ValueError("a step appears twice")
    if isinstance(entry["values"], dict) and steps:
        _check_ends(entry, min(steps), max(steps))
    values = {
        step: _sample(name, step, value)
        for step, value in sorted(zip(steps, given, strict=True), key=lambda pair: pair[0])
        if value != _NO_SAMPLE
    }
    return Series(
        values,
        rounded=precision != _FULL and name not in DIGESTS,
        float32=width == "float32",
        by_position=isinstance(entry["values"], list) and steps[:1] == [0],
    )


def _check_ends(entry: Any, first: int, last: int) -> None:
    """Megatron-LM's last sample may come less than an interval before its "end_step"."""
    declared = start, end, interval = [entry.get(key) for key in ("start_step", "end_step", "step_interval")]
    if all(type(each) is int for each in declared) and max(first - max(start, 1), end - last) >= interval > 0:
        raise ValueError(f"it declares steps {start} to {end}, and has values from {first} to {last}")


def _whole(given: object, what: str) -> int:
    if match := re.fullmatch(r"([0-9]{1,18})(\.0+)?", str(given)):
        return int(match[1])
    raise ValueError(f"{what} is {_short(given)}, not a whole number")


def _sample(name: str, step: int, value: Any) -> Value:
    if name in DIGESTS:
        if isinstance(value, str):
            return value
        raise ValueError(f"step {step} is {_short(value)}, not a digest")
    if type(value) is float or (type(value) is int and value.bit_length() < 1024):
        return as_sample(name, value)
    raise ValueError(f'step {step} is {_short(value)}, not a number or "nan" (no sample)')


def _short(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
