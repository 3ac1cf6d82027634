"""Recording a run from any trainer."""

import contextlib
import math
import numbers
import operator
import os
import secrets
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from megatron_det.compat.megatron import step_points
from megatron_det.compat.megatron.parameters import Model
from megatron_det.compat.patches import Patches
from megatron_det.determinism import guarantee_in_force
from megatron_det.errors import InputError
from megatron_det.records import fingerprint
from megatron_det.records.arguments import storable
from megatron_det.records.exchange import Exchange
from megatron_det.records.replicas import ReplicaCheck
from megatron_det.records.run import Line
from megatron_det.records.state import StateDigest
from megatron_det.records.writer import RecordWriter
from megatron_det.trace.format import TraceWriter
from megatron_det.trace.tracer import Tracer, chunks_of


class Recorder:
    """Writes each step's metrics and a digest of the state to `run_dir`. It changes no bit of the run.

    Every rank enters it, after loading any checkpoint, and calls `step` after each optimizer step.

    Args:
        run_dir: None keeps no record, for a run that only checks its replicas.
        model: any module, or a list of pipeline chunks, with its wrappers.
        optimizer: Megatron's or torch's. With it, the digest covers master weights and moments too.
        trace: also keep a digest of every module's tensors, from which `diff` finds a difference's origin.
        trace_steps, trace_ranks: trace only these. Either implies `trace`.
        check_replicas: compare the data-parallel replicas at the multiples of this step number. 0 is never.
            `step` raises `ReplicaDriftError` on every rank if they differ.
        groups: a `ProcessGroupCollection`, or a process group, of the ranks that take part. Default: all.
        arguments: a mapping, Namespace or config to keep in the record. Secrets are left out.
        digest_interval: digest the state at the multiples of this step number. 0 is never.
        resumed_from: the step of the checkpoint that was loaded, or 0 for none. Default: the first call
            of `step` tells.
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None,
        model: Model,
        optimizer: Any = None,
        trace: bool = False,
        *,
        groups: Any = None,
        arguments: Any = None,
        digest_interval: int = 1,
        resumed_from: int | None = None,
        trace_steps: range | None = None,
        trace_ranks: Collection[int] | None = None,
        check_replicas: int = 0,
    ) -> None:
        for flag, interval in (("--digest-interval", digest_interval), ("--check-replicas", check_replicas)):
            if interval < 0:
                raise InputError(f"{flag} is {interval}. Give a number of steps, or 0 for never.")
        if trace_steps is not None and not (
            type(trace_steps) is range and trace_steps and trace_steps.step == 1
        ):
            raise InputError(f"trace_steps is {trace_steps!r}. Give consecutive steps, as in range(10, 13).")
        self._traces = trace or trace_steps is not None or trace_ranks is not None
        if self._traces and run_dir is None:
            raise InputError("A trace is kept in the run's folder. Give a run_dir.")
        self.run_dir = None if run_dir is None else Path(run_dir)
        self._trace_steps = trace_steps or range(-(2**62), 2**62)
        self._trace_ranks = None if trace_ranks is None else sorted(set(trace_ranks))
        self._replica_interval = check_replicas
        self._tracer: Tracer | None = None
        self._replicas: ReplicaCheck | None = None
        self._patches = Patches()
        self._model, self._optimizer, self._groups = model, optimizer, groups
        self._arguments = storable(arguments)
        self._digest_interval = 0 if run_dir is None else digest_interval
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
            if self._replica_interval:
                chunks = chunks_of(self._model)
                self._replicas = ReplicaCheck(chunks, self._state.shards, self._exchange, self._patches)
            trace_id = secrets.token_hex(6) if self._traces else None
            with self._shared_faults():
                if self.run_dir and self._exchange.rank == 0:
                    self._writer = RecordWriter(self.run_dir.absolute(), self._launch(trace_id))
            has_steps = self._writer is not None and self._writer.has_steps
            continues, trace_id = self._share("enter", (has_steps, trace_id))[0]
            state = self._state() if continues else None
            with self._shared_faults():
                self._tracer = self._make_tracer(trace_id)
                self._expect(None if self._resumed_from is None else self._resumed_from + 1)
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
        values, contribution, replicas = {}, None, None
        with self._shared_faults():
            step = operator.index(step)
            if self._last_step is not None and step <= self._last_step:
                raise InputError(f"step {step} follows step {self._last_step}. Number the steps upwards.")
            known = self._tracer.end_step(step, keep=step in self._trace_steps) if self._tracer else None
            if self._replicas and step % self._replica_interval == 0:
                replicas = self._replicas.local()
            if self._digest_interval and step % self._digest_interval == 0:
                contribution = self._state.local(known)
            values = {k: _number(k, value) for k, value in (metrics or {}).items() if value is not None}
        shared = self._share(f"step {step}", (values, contribution, replicas))
        reports = [each[:2] for each in shared]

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
            self._expect(step + (1 if self._last_step is None else step - self._last_step))
        if self._last_step is None or self._exchange.size == 1:
            self._share(f"step {step}")
        self._last_step = step
        if self._replicas and replicas is not None:
            self._replicas.judge(step, [each[2] for each in shared])
        return line

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._is_open = False
        self._release()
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

    def _make_tracer(self, trace_id: str | None) -> Tracer | None:
        rank, ranks = self._exchange.rank, range(self._exchange.size)
        if trace_id is None or self.run_dir is None:
            return None
        traced = ranks if self._trace_ranks is None else self._trace_ranks
        if not traced or any(each not in ranks for each in traced):
            raise InputError(
                f"--trace-ranks is {traced}, and this run has ranks 0 to {ranks[-1]}. Name some of those."
            )
        if rank not in traced:
            return None
        writer = TraceWriter(
            self.run_dir.absolute(), trace_id, rank, step_points.place_of(chunks_of(self._model))
        )
        return Tracer(self._model, self._optimizer, self._state.shards, writer)

    def _expect(self, step: int | None) -> None:
        """Get ready for the step that will probably come next. None: it could be any."""
        if self._tracer and (step is None or step in self._trace_steps):
            self._tracer.arm()
        elif self._tracer:
            self._tracer.disarm()
        if self._replicas:
            self._replicas.is_due = step is None or step % self._replica_interval == 0

    def _release(self) -> None:
        """Take everything of ours off the model and the optimizer."""
        tracer, self._tracer, self._replicas = self._tracer, None, None
        if tracer:
            tracer.disarm()
            tracer.writer.close(discard=self._last_step is None)  # a refused launch leaves nothing
        self._patches.undo()

    def _launch(self, trace_id: str | None) -> dict[str, Any]:
        steps = [
            step if abs(step) < 2**61 else None for step in (self._trace_steps[0], self._trace_steps[-1])
        ]
        return {
            **({"trace": {"id": trace_id, "steps": steps, "ranks": self._trace_ranks}} if trace_id else {}),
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
        self._release()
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
