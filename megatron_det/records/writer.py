"""Writing a run record: the work of one rank."""

import contextlib
import datetime
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_det.errors import DeterminismWarning, InputError
from megatron_det.files import lock, write_atomically
from megatron_det.records.arguments import conflicts
from megatron_det.records.compare import line_differences
from megatron_det.records.run import (
    FAILED,
    FINISHED,
    FORMAT_VERSION,
    HEADER,
    RUNNING,
    STEPS,
    Line,
    Run,
    format_line,
    load_run,
)
from megatron_det.records.steps import describe_steps


class RecordWriter:
    """One launch's hold on a run folder.

    `launch` has the launch's arguments, guarantee, platform and `resumed_from`. Steps that the folder has
    stay as they are until the first `append`, and a launch that is refused changes nothing.
    """

    def __init__(self, folder: Path, launch: dict[str, Any]) -> None:
        self._folder = folder
        self._launch: dict[str, Any] = {**launch, "started": _now(), "first_step": None, "status": RUNNING}
        self._header: dict[str, Any] | None = None
        self._replayed: dict[int, Line] = {}
        self._loaded_state: str | None = None
        self._files = contextlib.ExitStack()
        self._last_step: int | None = None
        self._line_step: int | None = None
        self._line: Line = {}
        self._earlier: Line = {}
        self._line_start, self._written = 0, b""
        self._old = self._existing()
        # Lines that the record had lost stay counted, so that a resume does not hide their loss.
        self._step_count = (self._old.step_count or len(self._old.steps)) if self._old else 0
        with self._writing():
            folder.mkdir(parents=True, exist_ok=True)
            self._lock()

    @property
    def has_steps(self) -> bool:
        """Whether the folder had steps already."""
        return self._old is not None

    def admit(self, state: str | None) -> None:
        """Refuse a folder that holds another run. `state` is the digest before the first step."""
        self._loaded_state = state
        resumed_from = self._launch["resumed_from"]
        if self._old is not None and resumed_from is None:
            # The first step will tell a restart from a resume. Refuse now what can be neither.
            if not any(line.get("state") == state for line in self._old.steps.values()):
                self._refuse_other_arguments(self._old, resuming=True)
            return
        if self._old is not None and resumed_from:
            self._check_resume(self._old, resumed_from)
        elif self._old is not None:
            self._check_restart(self._old)
            if not self._arguments_known(self._old):
                return
        self._record_launch()

    def append(self, step: int, line: Line, *, trained: bool = True) -> None:
        """Write a step's line, or more of the last one. `trained` is false for an evaluation."""
        if self._launch["first_step"] is None:
            self._begin(step, line, trained)
        if is_new := step != self._line_step:
            self._earlier = self._replayed.pop(step, {})
            # A launch that starts by evaluating its checkpoint adds to the line of the step that made it.
            self._line = {} if trained else dict(self._earlier)
            self._line_start += len(self._written)
            self._line_step, self._written = step, b""
        self._line.update(line)
        self._write_line(format_line(step, self._line).encode())
        self._step_count += is_new
        self._last_step = step
        if difference := next(line_differences(step, self._earlier, line), None):
            self._replayed, self._earlier = {}, {}
            _warn(
                f"Step {step} does not repeat its earlier launch, in {difference}. The earlier lines are "
                f"in {self._superseded}. Check that the checkpoint restores the data order and random state."
            )

    def close(self, error: str | None, final: Mapping[str, str] | None = None) -> None:
        """Record how the launch ended. `error` names the exception, if any. `final` has its last digests."""
        with self._files, self._writing():
            if self._header is None:
                return
            if self._launch["first_step"] is not None and not error:
                os.fsync(self._steps.fileno())
            self._launch.update(
                status=FAILED if error else FINISHED, ended=_now(), step_count=self._step_count
            )
            if error:
                self._launch["error"] = error
            elif final:
                self._launch["final"] = {"step": self._last_step, **final}
            self._write_header()

    def _write_line(self, data: bytes) -> None:
        """Put `data` over the file's last line, which it extends. A write that fails leaves that line whole."""
        with self._writing():
            try:
                self._steps.seek(self._line_start)
                rest = data
                while rest:
                    rest = rest[self._steps.write(rest) :]
            except OSError:
                with contextlib.suppress(OSError):
                    self._steps.seek(self._line_start)
                    self._steps.write(self._written)
                    self._steps.truncate()
                raise
            if len(data) < len(self._written):
                self._steps.truncate()
        self._written = data

    def _existing(self) -> Run | None:
        if os.path.exists(self._folder / HEADER):
            try:
                run = load_run(self._folder)
            except InputError as error:
                raise self._refusal(f"its record cannot be continued ({error})") from None
            return run if run.steps else None
        if os.path.exists(self._folder / STEPS):
            raise self._refusal(f"it has {STEPS} and no {HEADER}")
        return None

    def _lock(self) -> None:
        if not lock(self._files.enter_context((self._folder / ".lock").open("ab"))):
            self._files.close()
            raise self._refusal("a job is writing to it now")

    def _arguments_known(self, old: Run) -> bool:
        return old.launches[-1].get("arguments") is not None and self._launch["arguments"] is not None

    def _refuse_other_arguments(self, old: Run, *, resuming: bool) -> None:
        if not self._arguments_known(old):
            return
        if found := conflicts(old.launches[-1]["arguments"], self._launch["arguments"], resuming=resuming):
            more = f"; and {len(found) - 3} more" if len(found) > 3 else ""
            raise self._refusal("; ".join(found[:3]) + more)

    def _check_restart(self, old: Run) -> None:
        """A job that died before its first checkpoint starts again from nothing."""
        self._refuse_other_arguments(old, resuming=False)
        if any(launch.get("status") == FINISHED for launch in old.launches):
            steps = describe_steps(list(old.steps))
            raise self._refusal(f"it has {steps}, and this launch does not resume from a checkpoint")

    def _check_resume(self, old: Run, step: int) -> None:
        recorded = old.steps.get(step, {}).get("state")
        if recorded == self._loaded_state:
            return
        self._refuse_other_arguments(old, resuming=True)
        if recorded is not None:
            problem = f"the state after step {step} is {recorded} there and {self._loaded_state} here"
            if self._launch["resumed_from"] is not None and not self._arguments_known(old):
                raise self._refusal(problem)
            _warn(
                f"This launch continues {self._folder}, but {problem}. Check that the checkpoint is this "
                "run's, and that it is loaded, with the optimizer, before the Recorder is entered."
            )

    def _begin(self, step: int, line: Line, trained: bool) -> None:
        old, before = self._old, step - trained
        if old is not None and self._header is None:
            if step > min(int(trained), min(old.steps)) and self._launch["resumed_from"] != 0:
                self._check_resume(old, before)
                self._launch["resumed_from"] = before
            else:
                self._check_restart(old)
                repeats = step in old.steps and not any(line_differences(step, old.steps[step], line))
                if not repeats and not self._arguments_known(old):
                    raise self._refusal(f"its step {step} is not this launch's")
        self._launch["first_step"] = step
        self._record_launch()

        lines = old.steps if old else {}
        self._replayed = {number: lines[number] for number in lines if number >= step}
        self._step_count -= len(self._replayed)
        if self._replayed:
            write_atomically(self._superseded, _text(self._replayed))
        write_atomically(self._folder / STEPS, _text({n: lines[n] for n in lines if n < step}))
        with self._writing():
            self._steps = self._files.enter_context((self._folder / STEPS).open("r+b", buffering=0))
            self._line_start = self._steps.seek(0, os.SEEK_END)
        self._old = None

    @property
    def _superseded(self) -> Path:
        assert self._header is not None
        return self._folder / f"superseded-{len(self._header['launches'])}.jsonl"

    def _record_launch(self) -> None:
        if self._header is None and self._old is not None:
            self._last_step = max(self._old.steps)
            self._header = {**self._old.header, "launches": [*self._old.launches, self._launch]}
        elif self._header is None:
            first = {name: self._launch[name] for name in ("guarantee", "arguments", "platform")}
            self._header = {"format_version": FORMAT_VERSION, **first, "launches": [self._launch]}
        self._write_header()

    def _write_header(self) -> None:
        assert self._header is not None
        status = self._launch["status"]
        self._header.update(status=status, last_step=None if status == RUNNING else self._last_step)
        write_atomically(self._folder / HEADER, json.dumps(self._header, indent=1) + "\n")

    def _refusal(self, evidence: str) -> InputError:
        return InputError(
            f"{self._folder} holds another run: {evidence}. Nothing was overwritten. "
            "Choose a new --run-dir, or remove that folder."
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"cannot write the run record in {self._folder}: {error.strerror}. "
                "Choose a writable --run-dir with free space."
            ) from None


def launches_in(folder: Path) -> int:
    return len(load_run(folder).launches) if (folder / HEADER).exists() else 0


def end_for_the_ranks(folder: Path, error: str | None) -> None:
    """For the driver of a job whose ranks are killed when it ends. They have written each line at its step."""
    run = load_run(folder)
    if run.header["status"] == RUNNING:
        ending = {"status": FAILED if error else FINISHED}
        run.launches[-1].update(
            ending, ended=_now(), step_count=len(run.steps), **{"error": error} if error else {}
        )
        header = run.header | ending | {"last_step": max(run.steps, default=None)}
        write_atomically(folder / HEADER, json.dumps(header, indent=1) + "\n")


def _text(lines: dict[int, Line]) -> str:
    return "".join(format_line(step, line) for step, line in lines.items())


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def _warn(message: str) -> None:
    warnings.warn(message, DeterminismWarning, stacklevel=2)
