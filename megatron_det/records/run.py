"""Reading a run record. docs/formats.md has the format."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError, other_format
from megatron_det.files import read_lines, read_text
from megatron_det.records.metrics import DIGESTS, FINAL_DIGESTS, INPUTS
from megatron_det.records.steps import Line as Line
from megatron_det.records.steps import Span, StepsOnDisk
from megatron_det.records.steps import Value as Value

FORMAT_VERSION = 1
HEADER = "run.json"
STEPS = "steps.jsonl"
RUNNING, FINISHED, FAILED = "running", "finished", "failed"

MOST_BYTES_IN_MEMORY = 2**22
_LONGEST_LINE = 2**24
_NUMBERS = ("first_step", "last_step", "step_count")


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    header: dict[str, Any]
    steps: Mapping[int, Line]
    """In increasing order."""
    torn: bool = False
    """Whether half a line was left out at the end."""
    reordered: bool = False
    """Whether the file had its lines in another order, which no writer does."""

    @functools.cached_property
    def span(self) -> Span:
        return Span(self.steps)

    @property
    def launches(self) -> list[dict[str, Any]]:
        return self.header.get("launches") or [self.header]

    @property
    def notes(self) -> list[str]:
        return [
            f"{self.path / STEPS} has its lines out of order, so it was changed after the run."
        ] * self.reordered

    @property
    def step_count(self) -> int | None:
        """How many lines there should be. None if the last launch is older than this field, or did not end."""
        return self.launches[-1].get("step_count")

    @property
    def final(self) -> Line:
        """The digests that were taken when training ended. Older records have none."""
        trained = [launch for launch in self.launches if launch.get("final")]
        final = trained[-1]["final"] if trained else {}
        is_current = self.finished and final.get("step") == self.span.last
        return {name: str(final[name]) for name in FINAL_DIGESTS if is_current and name in final}

    @property
    def traced(self) -> bool:
        return any(launch.get("trace") for launch in self.launches)

    @property
    def finished(self) -> bool:
        return self.unfinished_because is None

    @functools.cached_property
    def unfinished_because(self) -> str | None:
        """A phrase that completes "the run ...", or None if it finished and the record is whole."""
        last = self.span.last if self.span else None
        when = "before its first step" if last is None else f"after step {last}"
        if self.header.get("status") == FAILED:
            return f"ended with {self.launches[-1].get('error', 'an error')} {when}"
        if self.header.get("status") != FINISHED:
            return f"was killed {when}, or is still running"
        if self.torn or last is None or last < (self.header.get("last_step") or last):
            return f"has a record that is cut short {when}"
        if lost := Span(itertools.islice(self._lost_steps(), 10**6)):
            return f"has lost the line{'s' * (lost.count > 1)} of {lost} from its {STEPS}"
        if (written := self.step_count) not in (None, self.span.count):
            return f"wrote {written} lines, and its {STEPS} has {self.span.count}"
        if last > (self.header.get("last_step") or last):
            return f"ended at step {self.header['last_step']}, and its {STEPS} goes on to step {last}"
        return None

    def _lost_steps(self) -> Iterator[int]:
        """The steps that must have had a line. A trainer of a user's own may number its steps as it likes."""
        arguments = [launch.get("arguments") or {} for launch in self.launches]
        skips = [each.get("iterations_to_skip") for each in arguments]  # Megatron's, which get no line
        skipped = [step for each in skips if isinstance(each, list) for step in each]
        if all({"digest_interval", "train_iters"} <= each.keys() for each in arguments):
            interval = 1  # `pretrain` and `run` record every step
        elif self.step_count is None:
            intervals = collections.Counter(b - a for a, b in itertools.pairwise(self.steps))
            regular = (each for each in sorted(intervals) if 2 * intervals[each] >= self.span.count - 1)
            interval = next(regular, 0)
        else:
            return
        starts = (launch.get("first_step") for launch in self.launches)
        first = int(min((step for step in starts if step is not None), default=self.span.first))
        yield from range(first, self.span.first, interval) if interval else range(first, self.span.first)[:1]
        for a, b in itertools.pairwise(self.steps) if interval else ():
            if b - a > interval and (b - a) % interval == 0:
                yield from (step for step in range(a + interval, b, interval) if step not in skipped)

    def launch_at(self, step: int) -> dict[str, Any]:
        """The launch that wrote this step's line, with its "arguments", "guarantee" and "platform"."""
        for launch in reversed(self.launches):
            if launch.get("first_step") is not None and launch["first_step"] <= step:
                return launch
        return self.launches[0]


def load_run(path: str | os.PathLike[str]) -> Run:
    """The record in a run folder, which may be named by either of its files."""
    folder = folder_of(path)
    if not os.path.exists(folder / HEADER):
        problem = f"has no {HEADER}" if os.path.isdir(folder) else "is not a folder"
        raise InputError(f"{folder} {problem}, so it holds no run record. Name a run's --run-dir.")
    header = _read_header(folder / HEADER)
    if not (folder / STEPS).exists():
        return Run(folder, header, {})
    if (folder / STEPS).stat().st_size <= MOST_BYTES_IN_MEMORY:
        steps: dict[int, Line] = {}
        torn, reordered = _read_steps(folder / STEPS, steps)
        return Run(folder, header, dict(sorted(steps.items())), torn, reordered)
    import sqlite3

    try:
        on_disk = StepsOnDisk()
        return Run(folder, header, on_disk, *_read_steps(folder / STEPS, on_disk))
    except sqlite3.OperationalError as error:
        raise InputError(
            f"cannot make a temporary copy of {folder / STEPS}: {error}. Point TMPDIR at a folder with room."
        ) from None


def folder_of(path: str | os.PathLike[str]) -> Path:
    path = Path(path)
    return path.parent if path.name in (HEADER, STEPS) and path.is_file() else path


def refuse_one_source(a: str | os.PathLike[str], b: str | os.PathLike[str]) -> None:
    """Refuse two names for one record or file, which cannot but match."""
    left, right = folder_of(a), folder_of(b)
    for pair in ((left, right), (left / STEPS, right / STEPS)):
        with contextlib.suppress(OSError):
            if os.path.samefile(*pair):
                raise InputError(
                    f"{a} and {b} are one and the same, so comparing them proves nothing. Name another run."
                )


def sample_lines(folder: Path, interval: int) -> tuple[int, list[tuple[int, Line]]]:
    """The number of lines, and one in each `interval` with its step. It takes a fraction of `load_run`'s time."""
    count, samples = 0, []
    for count, text in enumerate(filter(str.strip, read_lines(folder / STEPS, longest=_LONGEST_LINE)), 1):
        if (count - 1) % interval == 0:
            with contextlib.suppress(ValueError, RecursionError):  # `load_run` names it
                samples.append(_parse_line(text))
    return count, samples


def format_line(step: int, line: Line) -> str:
    return json.dumps({"step": step, **line}) + "\n"


def _read_header(path: Path) -> dict[str, Any]:
    text = read_text(path, limit=2**28)
    try:
        header = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Copy the run folder again.") from None
    if not isinstance(header, dict) or "format_version" not in header:
        raise InputError(f"{path} has no format_version, so it is not a run record. Name a run's --run-dir.")
    if header["format_version"] != FORMAT_VERSION:
        raise other_format(path, header["format_version"], FORMAT_VERSION)
    launches = header.get("launches", [])
    if not isinstance(launches, list) or not all(map(_is_launch, [header, *launches])):
        raise InputError(f"{path} does not have the fields of a run record. Copy the run folder again.")
    return header


def _is_launch(launch: object) -> bool:
    return (
        isinstance(launch, dict)
        and all(isinstance(launch.get(name), dict | None) for name in ("arguments", "platform", "final"))
        and all(launch.get(name) is None or _is_step(launch[name]) for name in _NUMBERS)
    )


def _is_step(value: Any) -> bool:
    return (type(value) is int or (type(value) is float and value.is_integer())) and abs(value) < 2**62


def _read_steps(path: Path, steps: MutableMapping[int, Line]) -> tuple[bool, bool]:
    """Fill `steps`. Returns whether the last line is torn, and whether the lines are out of order."""
    highest, reordered = -(2**62), False
    torn: InputError | None = None
    for number, text in enumerate(read_lines(path, longest=_LONGEST_LINE), start=1):
        if not text.strip():
            continue
        if torn:
            raise torn
        try:
            step, line = _parse_line(text)
            if step <= highest and step in steps:
                raise ValueError(f"step {step} appears twice")
        except json.JSONDecodeError as error:
            torn = InputError(
                f"{path}, line {number}: not valid JSON ({error.msg}). Copy the run folder again."
            )
            continue
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: {error}. Copy the run folder again.") from None
        steps[step] = line
        if step < highest:
            reordered = True
        else:
            highest = step
    return torn is not None, reordered


def _parse_line(text: str) -> tuple[int, Line]:
    fields = json.loads(text)
    step: Any = fields.pop("step", None) if isinstance(fields, dict) else None
    if not _is_step(step):
        raise ValueError('it has no whole number for "step"')
    for name, value in fields.items():
        if name in INPUTS and type(value) is str:
            continue
        if value is not None and type(value) not in ((str,) if name in DIGESTS else (int, float)):
            raise ValueError(f"{name!r} is {value!r}, not a {'digest' if name in DIGESTS else 'number'}")
    if None in fields.values():
        fields = {name: value for name, value in fields.items() if value is not None}
    return int(step), fields
