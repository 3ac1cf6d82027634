"""Recording a run from any trainer."""

import contextlib
import math
import numbers
import operator
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from megatron_det.compat.parameters import Model
from megatron_det.determinism import guarantee_in_force
from megatron_det.errors import InputError
from megatron_det.records import fingerprint
from megatron_det.records.arguments import storable
from megatron_det.records.exchange import Exchange
from megatron_det.records.run import Line
from megatron_det.records.state import StateDigest
from megatron_det.records.writer import RecordWriter


class Recorder:
    """Writes each step's metrics and a digest of the state to `run_dir`. It changes no bit of the run.

    Every rank enters it, after loading any checkpoint, and calls `step` after each optimizer step.

    Args:
        model: any module, or a list of pipeline chunks, with its wrappers.
        optimizer: Megatron's or torch's. With it, the digest covers master weights and moments too.
        groups: a `ProcessGroupCollection`, or a process group, of the ranks that take part. Default: all.
        arguments: a mapping, Namespace or config to keep in the record. Secrets are left out.
        digest_interval: digest the state at the multiples of this step number. 0 is never.
        resumed_from: the step of the checkpoint that was loaded, or 0 for none. Default: the first call
            of `step` tells.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        model: Model,
        optimizer: Any = None,
        trace: bool = False,
        *,
        groups: Any = None,
        arguments: Any = None,
        digest_interval: int = 1,
        resumed_from: int | None = None,
    ) -> None:
        if trace:
            raise InputError("this version cannot trace. Leave out trace=True.")
        if digest_interval < 0:
            raise InputError(
                f"--digest-interval is {digest_interval}. Give a number of steps, or 0 for never."
            )
        self.run_dir = Path(run_dir)
        self._model, self._optimizer, self._groups = model, optimizer, groups
        self._arguments = storable(arguments)
        self._digest_interval = digest_interval
        self._resumed_from = resumed_from
        self._writer: RecordWriter | None = None
        self._is_open = False
        self._last_step: int | None = None
        self._fault: Exception | None = None

    def __enter__(self) -> Self:
        self._exchange = Exchange(self._groups)
        self._last_step = self._fault = None
        try:
            self._state = StateDigest(self._model, self._optimizer, self._exchange)
            with self._shared_faults():
                if self._exchange.rank == 0:
                    self._writer = RecordWriter(self.run_dir.absolute(), self._launch())
            continues = self._share("enter", self._writer is not None and self._writer.has_steps)[0]
            state = self._state() if continues else None
            with self._shared_faults():
                if self._writer:
                    self._writer.admit(state)
            self._share("enter")
        except BaseException as error:
            self._abandon(type(error))
            raise
        self._is_open = True
        return self

    def step(self, step: int, metrics: Mapping[str, Any] | None = None) -> Line:
        """Record the step that just ended, and return its line, which is the same on every rank.

        A metric is a number or a one-element tensor. A rank that does not know one leaves it out or passes
        None. Of several values, the lowest rank's is kept: nothing is averaged.
        """
        if not self._is_open:
            raise RuntimeError("Call Recorder.step inside `with Recorder(...) as recorder:`.")
        values, contribution = {}, None
        with self._shared_faults():
            step = operator.index(step)
            if self._last_step is not None and step <= self._last_step:
                raise InputError(f"step {step} follows step {self._last_step}. Number the steps upwards.")
            if self._digest_interval and step % self._digest_interval == 0:
                contribution = self._state.local()
            values = {k: _number(k, value) for k, value in (metrics or {}).items() if value is not None}
        reports = self._share(f"step {step}", (values, contribution))

        # The fullest report orders the names, so that a line does not depend on which stage has the loss.
        line: Line = dict(max((known for known, _ in reports), key=len))
        for known, _ in reversed(reports):
            line.update(known)
        if all(each is not None for _, each in reports):
            line["state"] = self._state.combine([each for _, each in reports])

        # A fault in writing travels with the next step's collective. The first step can be refused, though.
        with self._shared_faults():
            if self._writer:
                self._writer.append(step, line)
        if self._last_step is None or self._exchange.size == 1:
            self._share(f"step {step}")
        self._last_step = step
        return line

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._is_open = False
        if kind is not None and not (isinstance(error, SystemExit) and error.code in (0, None)):
            # The other ranks may be anywhere, so there is no collective to join.
            self._abandon(kind)
            return
        try:
            self._share("the end")
        except BaseException as fault:
            self._abandon(type(fault))
            raise
        writer, self._writer = self._writer, None
        with self._shared_faults():
            if writer:
                writer.close(None)
        self._share("the end")

    def _launch(self) -> dict[str, Any]:
        return {
            "resumed_from": self._resumed_from,
            "ranks": self._exchange.size,
            "guarantee": guarantee_in_force().label,
            "arguments": self._arguments,
            "platform": fingerprint.take(),
        }

    @contextlib.contextmanager
    def _shared_faults(self) -> Iterator[None]:
        """Keep an error for the next `_share`, which raises it on every rank."""
        try:
            yield
        except Exception as error:
            self._fault = self._fault or error

    def _share(self, place: str, message: Any = None) -> list[Any]:
        """Every rank's message. Raises on every rank if one has a fault or is somewhere else."""
        fault = self._fault
        mine: list[Any] = [place, message, fault and [isinstance(fault, InputError), str(fault)]]
        # A script may destroy its process groups before it leaves the `with` block.
        reports = self._exchange(mine) if self._exchange.is_open else [mine]
        if fault:
            raise fault
        for rank, (_, _, theirs) in enumerate(reports):
            if theirs:
                is_mistake, text = theirs
                raise InputError(text) if is_mistake else RuntimeError(f"rank {rank} cannot record: {text}")
        for rank, (their_place, _, _) in enumerate(reports):
            if their_place != reports[0][0]:
                raise InputError(
                    f"the Recorder is at {reports[0][0]} on its rank 0 and at {their_place} on its rank "
                    f"{rank}. Call Recorder.step on every rank, with the same number."
                )
        return [each for _, each, _ in reports]

    def _abandon(self, kind: type[BaseException]) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(InputError):  # the error under way says more
                writer.close(kind.__name__)


def _number(name: str, value: Any) -> int | float:
    if not isinstance(name, str) or name in ("step", "state"):
        raise InputError(f'a metric is named {name!r}. Use a string other than "step" and "state".')
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    found = f"has shape {tuple(value.shape)}" if hasattr(value, "shape") else f"is a {type(value).__name__}"
    raise InputError(f"the metric {name!r} {found}. Pass a number or a tensor of one element.")
