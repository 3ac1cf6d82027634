"""Launching the same run several times, independently, so that the records can be compared."""

import argparse
import contextlib
import dataclasses
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError
from megatron_det.records.compare import Comparison, in_order, is_measurement
from megatron_det.records.metrics import FINAL_DIGESTS
from megatron_det.records.run import STEPS, Run, load_run
from megatron_det.runtime import outputs
from megatron_det.runtime.flags import split_flags
from megatron_det.runtime.request_variable import RUN_DIR, Request
from megatron_det.trace import compare_with_traces
from megatron_det.trainer import arguments
from megatron_det.verify.launcher import Launcher, command_for

_UNUSABLE = 2


class LaunchFailed(Exception):
    """A launch ended with an error, which it has printed."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def take_flags(argv: Sequence[str], *flags: str) -> tuple[dict[str, str | None], list[str]]:
    """The values of `flags` (None where absent), and the rest of `argv`."""
    parser = argparse.ArgumentParser(prog="megatron-det", add_help=False, allow_abbrev=False)
    for flag in flags:
        parser.add_argument(flag, dest=flag)
    taken, rest = parser.parse_known_args(argv)
    return vars(taken), rest


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A training command: the built-in trainer's flags, a script and its arguments, or any `command`."""

    script: str | None
    flags: Sequence[str]
    command: Sequence[str] = ()
    request: Request = dataclasses.field(default_factory=Request)
    """What each of its launches is asked."""
    is_module: bool = False
    launcher: Launcher = dataclasses.field(default_factory=Launcher, compare=False)
    name: str = "verify"
    """The command that launches it."""

    @classmethod
    def parse(cls, argv: Sequence[str], name: str = "verify") -> "Recipe":
        """Our own flags may come before the script. Nothing else may."""
        is_module = list(argv[:1]) == ["-m"]
        _, rest = split_flags(argv := argv[is_module:])
        if rest and not rest[0].startswith("-"):
            at = list(argv).index(rest[0])
            return cls(rest[0], [*argv[:at], *argv[at + 1 :]], is_module=is_module, name=name)
        if is_module:
            raise InputError("Give the module's name after -m.")
        arguments.build_parser(f"megatron-det {name}").parse_args(argv)
        return cls(None, argv, name=name)

    def launch(self, run_dir: Path, nproc: int | None, *more_flags: str, **asked: Any) -> None:
        """Run it in new processes, with its record in `run_dir`, and its other outputs at `outputs.place`.

        `asked` are further fields of its `Request`.
        """
        ending, more = take_flags(more_flags, "--exit-interval")
        last, folder = ending["--exit-interval"], os.path.abspath(run_dir)
        asked |= {"flags": [*self.request.flags, *more], "last_step": int(last) if last else None}
        request = dataclasses.replace(self.request, run_dir=folder, prefix=folder, **asked)
        command = self.command or command_for(self.script, nproc, self.flags, is_module=self.is_module)
        status = self.launcher.launch(command, request, os.environ, 2)
        if (run_dir / STEPS).exists():
            if status == _UNUSABLE:
                print(f"megatron-det {self.name}: a launch ended with status {status}", file=sys.stderr)
            if status:
                raise LaunchFailed(status)
        elif not status:
            raise InputError(
                f"the launch recorded no step in {run_dir}. It must train under `megatron-det run`, `pretrain`, "
                f"attach() or Recorder, with {RUN_DIR} passed on, and that folder shared with rank 0."
            )
        else:  # there is nothing to compare, so nothing differs
            if status != _UNUSABLE:
                print(
                    f"megatron-det {self.name}: a launch failed before its first step, with status {status}",
                    file=sys.stderr,
                )
            raise LaunchFailed(_UNUSABLE)


@dataclasses.dataclass(frozen=True)
class _OfLaunches(Comparison):
    """Launches of one command owe the same steps and metrics. `lacking` names the first that one did not record."""

    lacking: str | None = None

    @property
    def verdict(self) -> str:
        return "incomplete" if self.lacking and super().verdict == "identical" else super().verdict

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "lacking": self.lacking}

    def __str__(self) -> str:
        return "\n".join(filter(None, [super().__str__(), self.lacking]))


def _lacking(a: Run, b: Run) -> str | None:
    for has, other in ((a, b), (b, a)):
        for step, line in has.steps.items():
            absent = [name for name in line.keys() - other.steps.get(step, {}) if not is_measurement(name)]
            if absent or step not in other.steps:
                what = f"{in_order(absent)[0]} at step" if step in other.steps else "step"
                return f"{other.path} lacks {what} {step}. verify needs every step from every launch."
    return None


def compare(first: Path, second: Path) -> Comparison:
    """Two launches' records. The folders that each was given to write in are no difference between them."""
    found = compare_with_traces(load_run(first), load_run(second))
    fields = {field.name: getattr(found, field.name) for field in dataclasses.fields(found)}
    fields["arguments"] = {name: pair for name, pair in found.arguments.items() if name not in outputs.NAMES}
    return _OfLaunches(**fields, lacking=_lacking(found.a, found.b))


def with_origin(comparison: Comparison, rerun: Callable[[str, list[str]], Comparison]) -> Comparison:
    """The comparison, with the diagnosis of traced reruns if it needs one.

    `rerun(suffix, flags)` launches both sides again with those flags, into folders with that suffix. A fault
    that depends on timing may come at another step, so a narrow trace that misses it is followed by a wide one.
    One more pair of launches then looks for the operator inside the origin's module.
    """
    return _with_operator(_with_module(comparison, rerun), rerun)


def _with_operator(comparison: Comparison, rerun: Callable[[str, list[str]], Comparison]) -> Comparison:
    origin: Any = comparison.origin
    if not (comparison.trace and origin and origin.target) or origin.operator:
        return comparison
    print(f"Launching both again, to trace the operators of {origin.module or 'the model'}", file=sys.stderr)
    step = str(origin.step)
    try:
        looked = rerun(
            "-operators", ["--trace-operators", origin.target, "--trace-steps", step, "--exit-interval", step]
        )
    except (LaunchFailed, InputError) as failure:
        comparison.trace.notes.append(
            f"The operator is unknown: a launch that looked for it failed ({failure})."
        )
        return comparison
    where = f"{looked.a.path} and {looked.b.path}"
    if not (looked.trace and getattr(looked.origin, "operator", None)):
        comparison.trace.notes.append(
            f"No operator differed in a rerun, in {where}: the difference is rare, or looking hides it."
        )
        return comparison
    looked.trace.notes.append(f"The traces are from a rerun, in {where}.")
    return dataclasses.replace(comparison, trace=looked.trace)


def _with_module(comparison: Comparison, rerun: Callable[[str, list[str]], Comparison]) -> Comparison:
    if not comparison.first or comparison.first.metric in FINAL_DIGESTS:
        return comparison
    if comparison.origin and comparison.origin.step <= comparison.first.step:
        return comparison
    first, last = comparison.steps_to_trace()
    try:
        traced = rerun("-traced", _tracing(first, last))
        came_earlier = traced.first is not None and traced.first.step < first
        if came_earlier or not (traced.first or traced.origin):
            end = last if came_earlier else comparison.steps[-1]
            traced = rerun("-traced-again", _tracing(comparison.steps[0], end))
    except LaunchFailed as failure:
        print(
            f"A traced launch failed with status {failure.status}, so the origin is unknown.", file=sys.stderr
        )
        return comparison
    if traced.trace:
        traced.trace.notes.append(
            f"The traces are from a rerun, in {traced.a.path} and {traced.b.path}."
            + " The difference did not come again: it is rare, or tracing hides it." * traced.identical
        )
    return dataclasses.replace(comparison, trace=traced.trace)


def _tracing(first: int, last: int) -> list[str]:
    print(f"The runs differ. Launching both again, to trace steps {first} to {last}", file=sys.stderr)
    return ["--trace-steps", f"{first}:{last}", "--exit-interval", str(last)]


@contextlib.contextmanager
def workspace(given: Path | None, parent: Path | None) -> Iterator[tuple[Path, Callable[[], object]]]:
    """The folder for the launches, and a function that saves a temporary one from removal."""
    with contextlib.ExitStack() as exits:
        try:
            folder = given or Path(tempfile.mkdtemp(prefix="megatron-det-", dir=parent))
        except OSError as error:
            raise InputError(f"cannot make a folder for the records: {error}. Give --run-dir DIR.") from None
        if given is None:
            exits.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder, exits.pop_all


def claim(folder: Path, names: Sequence[str]) -> list[Path]:
    """A run folder under `folder` for each name. None may exist yet, nor anything else that a launch writes."""
    for run_dir in (run_dirs := [folder / name for name in names]):
        for path in (str(run_dir), *(outputs.place(run_dir, argument) for argument in outputs.NAMES)):
            if os.path.lexists(path):
                raise InputError(f"{path} holds an earlier run. Give another --run-dir, or remove it.")
    return run_dirs
