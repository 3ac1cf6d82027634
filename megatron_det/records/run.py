"""Reading a run record. docs/run-record.md has the format."""

import dataclasses
import json
import os
import sys
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError
from megatron_det.files import read_text

FORMAT_VERSION = 1
HEADER = "run.json"
STEPS = "steps.jsonl"
RUNNING, FINISHED, FAILED = "running", "finished", "failed"

Value = int | float | str
Line = dict[str, Value]
"""A step's metrics, and "state" where it was digested."""


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    header: dict[str, Any]
    steps: dict[int, Line]
    """In increasing order."""
    torn: bool = False
    """Whether half a line was left out at the end."""

    @property
    def launches(self) -> list[dict[str, Any]]:
        return self.header.get("launches") or [self.header]

    @property
    def finished(self) -> bool:
        return self.unfinished_because is None

    @property
    def unfinished_because(self) -> str | None:
        """A phrase that completes "the run ...", or None if it finished and the record is whole."""
        last = max(self.steps, default=None)
        when = "before its first step" if last is None else f"after step {last}"
        if self.header.get("status") == FAILED:
            return f"ended with {self.launches[-1].get('error', 'an error')} {when}"
        if self.header.get("status") != FINISHED:
            return f"was killed {when}, or is still running"
        if self.torn or last is None or last < (self.header.get("last_step") or last):
            return f"has a record that is cut short {when}"
        return None

    def launch_at(self, step: int) -> dict[str, Any]:
        """The launch that wrote this step's line, with its "arguments", "guarantee" and "platform"."""
        for launch in reversed(self.launches):
            if launch.get("first_step") is not None and launch["first_step"] <= step:
                return launch
        return self.launches[0]


def load_run(path: str | os.PathLike[str]) -> Run:
    """The record in a run folder, which may be named by either of its files."""
    folder = Path(path)
    if folder.name in (HEADER, STEPS) and folder.is_file():
        folder = folder.parent
    if not os.path.exists(folder / HEADER):
        problem = f"has no {HEADER}" if os.path.isdir(folder) else "is not a folder"
        raise InputError(f"{folder} {problem}, so it holds no run record. Name a run's --run-dir.")
    header = _read_header(folder / HEADER)
    steps, torn = _read_steps(folder / STEPS) if (folder / STEPS).exists() else ({}, False)
    return Run(folder, header, steps, torn)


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
        raise InputError(
            f"{path} has format_version {header['format_version']!r}, and this megatron-det reads "
            f"{FORMAT_VERSION}. Upgrade megatron-det."
        )
    launches = header.get("launches", [])
    if not isinstance(launches, list) or not all(map(_is_launch, [header, *launches])):
        raise InputError(f"{path} does not have the fields of a run record. Copy the run folder again.")
    return header


def _is_launch(launch: object) -> bool:
    return (
        isinstance(launch, dict)
        and all(isinstance(launch.get(name), dict | None) for name in ("arguments", "platform"))
        and all(isinstance(launch.get(name), int | float | None) for name in ("first_step", "last_step"))
    )


def _read_steps(path: Path) -> tuple[dict[int, Line], bool]:
    steps: dict[int, Line] = {}
    texts = read_text(path).rstrip().split("\n")
    for number, text in enumerate(texts, start=1):
        if not text.strip():
            continue
        try:
            step, line = _parse_line(text)
            if step in steps:
                raise ValueError(f"step {step} appears twice")
        except (ValueError, RecursionError) as error:
            if not isinstance(error, json.JSONDecodeError):
                problem = str(error)
            elif number == len(texts):
                return dict(sorted(steps.items())), True
            else:
                problem = f"not valid JSON ({error.msg})"
            raise InputError(f"{path}, line {number}: {problem}. Copy the run folder again.") from None
        steps[step] = line
    return dict(sorted(steps.items())), False


def _parse_line(text: str) -> tuple[int, Line]:
    fields = json.loads(text)
    step: Any = fields.pop("step", None) if isinstance(fields, dict) else None
    if type(step) is not int and not (type(step) is float and step.is_integer()):
        raise ValueError('it has no whole number for "step"')
    for name, value in fields.items():
        if value is not None and type(value) not in ((str,) if name == "state" else (int, float)):
            raise ValueError(f"{name!r} is {value!r}, not a {'digest' if name == 'state' else 'number'}")
    return int(step), {sys.intern(name): value for name, value in fields.items() if value is not None}
