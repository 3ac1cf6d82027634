"""Recording a run from any trainer."""

import contextlib
import operator
import os
import secrets
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Self

from megatron_det.compat.megatron import step_points
from megatron_det.compat.megatron.parameters import Model, chunks_of
from megatron_det.compat.megatron.shards import Shard, owned_shards
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.integrations import request
from megatron_det.integrations.claim import Claim, check_ranks_claim_the_same
from megatron_det.launch import jitter
from megatron_det.records import fingerprint
from megatron_det.records.arguments import storable
from megatron_det.records.aux_state import AuxDigest
from megatron_det.records.changes import Changes
from megatron_det.records.exchange import Exchange, Lockstep
from megatron_det.records.replicas import ReplicaCheck
from megatron_det.records.reported import as_numbers, merged, unused_name
from megatron_det.records.run import Line
from megatron_det.records.state import Known, StateDigest
from megatron_det.records.writer import RecordWriter
from megatron_det.trace import targets
from megatron_det.trace.capture import Capture
from megatron_det.trace.format import TraceWriter
from megatron_det.trace.operators import Operators
from megatron_det.trace.tracer import Tracer

before_entering: Callable[["Recorder"], None] | None = None
"""How `attach` learns that the program records itself."""


class Recorder:
    """Writes each step's metrics and a digest of the state to `run_dir`. It changes no bit of the run.

    Every rank enters it, after loading any checkpoint, and calls `step` after each optimizer step. Both raise
    `DeterminismError` if the model, its groups or the environment break the guarantee that is in force.

    Args:
        run_dir: None keeps no record, for a run that only checks its replicas. `MEGATRON_DET_RUN_DIR`, or
            the `--run-dir` of `run`, takes its place, as their flags take that of the other arguments.
        model: any module, or a list of pipeline chunks, with its wrappers.
        optimizer: Megatron's or torch's. With it, the digest covers master weights and moments too.
        trace: also keep a digest of every module's tensors, from which `diff` finds a difference's origin.
        trace_steps, trace_ranks: trace only these. Either implies `trace`.
        trace_operators: "STEP:MODULE", to trace that step with each operator inside that module.
        capture: "STEP:MODULE", to trace that step and save that module's calls, for `replay`.
        check_replicas: compare the replicas at the multiples of this step number. 0 is never.
            `step` raises `ReplicaDriftError` on every rank if they differ.
        groups: a `ProcessGroupCollection`, or a process group, of the ranks that take part. Default: all.
        arguments: a mapping, Namespace or config to keep in the record. Secrets are left out.
        digest_interval: digest the state at the multiples of this step number. 0 is never.
        resumed_from: the step of the checkpoint that was loaded, or 0 for none. Default: the first call
            of `step` tells.
        grad_scaler: a `torch.amp.GradScaler`, for `aux-state`. Megatron's optimizers bring their own.
    """

    @request.honoured
    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        model: Model | None = None,
        optimizer: Any = None,
        trace: bool = False,
        *,
        groups: Any = None,
        arguments: Any = None,
        digest_interval: int = 1,
        resumed_from: int | None = None,
        trace_steps: range | None = None,
        trace_ranks: Collection[int] | None = None,
        trace_operators: str | None = None,
        capture: str | None = None,
        check_replicas: int = 0,
        grad_scaler: Any = None,
    ) -> None:
        if model is None:
            raise InputError(
                "Recorder needs a model. Without a folder, write Recorder(model=..., optimizer=...)."
            )
        for flag, interval in (("--digest-interval", digest_interval), ("--check-replicas", check_replicas)):
            if interval < 0:
                raise InputError(f"{flag} is {interval}. Give a number of steps, or 0 for never.")
        if trace_steps is not None and not (
            type(trace_steps) is range and trace_steps and trace_steps.step == 1
        ):
            raise InputError(f"trace_steps is {trace_steps!r}. Give consecutive steps, as in range(10, 13).")
        looks = (Operators, trace_operators), (Capture, capture)
        self._looks = [kind(text) for kind, text in looks if text is not None]
        trace_steps = targets.steps_for(self._looks, trace, trace_steps)
        self._traces = trace or trace_steps is not None or trace_ranks is not None
        if self._traces and run_dir is None:
            raise InputError("A trace is kept in the run's folder. Give a run_dir.")
        self.run_dir = None if run_dir is None else Path(run_dir)
        self._trace_steps = trace_steps or range(-(2**62), 2**62)
        self._trace_ranks = None if trace_ranks is None else sorted(set(trace_ranks))
        self._replica_interval = check_replicas
        self._tracer: Tracer | None = None
        self._early_tracer: Tracer | None = None
        self._replicas: ReplicaCheck | None = None
        self._patches, self._replica_patches = Patches(), Patches()
        self._grad_scaler = grad_scaler
        self._model, self._optimizer, self._groups = model, optimizer, groups
        self._arguments = storable(arguments)
        self._digest_interval = 0 if run_dir is None else digest_interval
        self._resumed_from = resumed_from
        self._writer: RecordWriter | None = None
        self._is_open = False
        self._last_step: int | None = None
        self._line: Line = {}

    def __enter__(self) -> Self:
        if before_entering:
            before_entering(self)
        self._exchange = Exchange(self._groups)
        ranks = self._ranks = Lockstep(self._exchange)
        self._claim, self._last_step = Claim(self._model, self._optimizer), None
        try:
            stalls = contextlib.ExitStack()
            self._patches.on_undo(stalls.close)
            stalls.enter_context(jitter.if_requested())
            with ranks.keeping_faults():
                self._changes = Changes(self._model, self._optimizer, self._patches)
            self._follow("enter")
            trace_id = secrets.token_hex(6) if self._traces else None
            with ranks.keeping_faults():
                if self.run_dir and self._exchange.rank == 0:
                    self._writer = RecordWriter(self.run_dir.absolute(), self._launch(trace_id))
            has_steps = self._writer is not None and self._writer.has_steps
            continues, trace_id = ranks.share("enter", (has_steps, trace_id))[0]
            state = self._state() if continues else None
            with ranks.keeping_faults():
                self._tracer = self._make_tracer(trace_id)
                self._expect(None if self._resumed_from is None else self._resumed_from + 1)
                if self._writer:
                    self._writer.admit(state)
            names = [look.target.module for look in self._looks]
            found = [name for name in names if self._tracer and self._tracer.has(name)]
            targets.check_found(self._looks, ranks.share("enter", found))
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
        return self._new_line(step, metrics, trained=True)

    def evaluation(self, step: int, metrics: Mapping[str, Any], name: str = "validation") -> Line:
        """Record an evaluation of the model as it is after `step`, and return that step's line.

        Every rank calls it, after `step` if that is recorded. "lm loss" is kept as "validation lm loss".
        """
        named = {f"{name} {metric}": value for metric, value in metrics.items()}
        if not self._is_open or step != self._last_step:
            return self._new_line(step, named, trained=False)
        values = {}
        with self._ranks.keeping_faults():
            self._claim.check_settings()
            values = as_numbers(named)
        reports = self._ranks.share(f"an evaluation after step {step}", values)
        results = {unused_name(metric, self._line): value for metric, value in merged(reports).items()}
        self._write(step, results, trained=False)
        self._line = {**self._line, **results}
        return dict(self._line)

    def _new_line(self, step: int, metrics: Mapping[str, Any] | None, *, trained: bool) -> Line:
        if not self._is_open:
            raise RuntimeError("Call Recorder.step inside `with Recorder(...) as recorder:`.")
        ranks, values, digests, changed = self._ranks, {}, None, False
        with ranks.keeping_faults():
            step = operator.index(step)
            if self._last_step is not None and step <= self._last_step:
                raise InputError(f"step {step} follows step {self._last_step}. Number the steps upwards.")
            self._claim.check_settings()
            changed = self._changes.happened()
            if changed and self._tracer:
                optimizer = self._changes.optimizer
                self._tracer.follow(self._model, optimizer, owned_shards(self._model, optimizer))
            keep = trained and step in self._trace_steps
            known = self._tracer.end_step(step, keep=keep) if self._tracer else None
            digests = None if changed else self._digests(step, known, trained)
            values = as_numbers(metrics)
        shared = ranks.share(place := f"step {step}", (values, digests))
        line, reports = merged([each[0] for each in shared]), [each[1] for each in shared]
        if None in reports:
            self._follow(place)
            with ranks.keeping_faults():
                digests = self._digests(step, None, trained)
            reports = ranks.share(place, digests)
        states, others, replicas = zip(*reports, strict=True)
        if None not in states:
            line |= {"state": self._state.combine(states), "aux-state": self._aux.combine(others)}

        with ranks.keeping_faults():
            self._expect(step + (1 if self._last_step is None else step - self._last_step))
        self._write(step, line, trained=trained)
        self._last_step, self._line = step, dict(line)
        if self._replicas and None not in replicas:
            self._replicas.judge(step, replicas)
        return line

    def _digests(self, step: int, known: Known | None, trained: bool) -> tuple[Any, Any, Any]:
        """This rank's contributions to `state`, `aux-state` and the replica check. None for what is not due."""
        is_checked = trained and self._replicas and step % self._replica_interval == 0
        replicas = self._replicas.local() if self._replicas and is_checked else None
        if not (trained and self._digest_interval and step % self._digest_interval == 0):
            return None, None, replicas
        aux = self._aux.start()  # its kernels are done when the state's are, so it adds no wait
        return self._state.local(known), aux(), replicas

    def _write(self, step: int, line: Line, *, trained: bool) -> None:
        # A fault in writing travels with the next step's collective. The first step can be refused, though.
        with self._ranks.keeping_faults():
            if self._writer:
                self._writer.append(step, line, trained=trained)
        if self._last_step is None or self._exchange.size == 1:
            self._ranks.share(f"step {step}")

    def _follow(self, place: str) -> None:
        """Find out what the model and the optimizer are made of, and which rank reads what. All ranks call it."""
        with self._ranks.keeping_faults():
            optimizer = self._changes.optimizer
            shards = owned_shards(self._model, optimizer)
            self._changes.accept()
            self._aux = AuxDigest(self._model, optimizer, shards, self._grad_scaler)
            if self._tracer:
                self._tracer.disarm()
                self._tracer.follow(self._model, optimizer, shards)
            self._claim.check_everything(optimizer)
        check_ranks_claim_the_same(self._ranks.share(place, self._claim.guarantee.label))
        self._state = StateDigest(self._model, optimizer, self._exchange, shards)
        if self._replica_interval:
            self._replica_patches.undo()
            self._replicas = ReplicaCheck(
                chunks_of(self._model), shards, self._exchange, self._replica_patches
            )

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._is_open = False
        self._release()
        if kind is not None and not (isinstance(error, SystemExit) and error.code in (0, None)):
            # The other ranks may be anywhere, so there is no collective to join.
            self._abandon(kind)
            return
        try:
            self._ranks.share("the end")
        except BaseException as fault:
            self._abandon(type(fault))
            raise
        writer, self._writer = self._writer, None
        with self._ranks.keeping_faults():
            if writer:
                writer.close(None)
        self._ranks.share("the end")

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
        tracer, self._early_tracer = self._early_tracer, None
        if tracer is None:
            return self._new_tracer(self._state.shards, writer)
        tracer.writer = writer
        tracer.follow(self._model, self._optimizer, self._state.shards)
        return tracer

    def _new_tracer(self, shards: list[Shard], writer: Any) -> Tracer:
        return Tracer(self._model, self._optimizer, shards, writer, self._looks)

    def _trace_early(self) -> None:
        """Begin to trace step 1, without communicating. The Recorder is entered when that step has ended."""
        ranks = self._trace_ranks
        if 1 in self._trace_steps and (ranks is None or Exchange(self._groups).rank in ranks):
            self._early_tracer = self._new_tracer(owned_shards(self._model, self._optimizer), None)
            self._early_tracer.arm()
            for look in self._looks:
                look.is_due = look.target.step == 1

    def _expect(self, step: int | None) -> None:
        """Get ready for the step that will probably come next. None: it could be any."""
        for look in self._looks:
            look.is_due = step in (None, look.target.step)
        if self._tracer and (step is None or step in self._trace_steps):
            self._tracer.arm()
        elif self._tracer:
            self._tracer.disarm()
        if self._replicas:
            self._replicas.is_due = step is None or step % self._replica_interval == 0

    def _release(self) -> None:
        """Take everything of ours off the model and the optimizer."""
        tracer, self._tracer, self._replicas = self._tracer, None, None
        if self._early_tracer:
            self._early_tracer.disarm()
        if tracer:
            tracer.disarm()
            tracer.writer.close(discard=self._last_step is None)  # a refused launch leaves nothing
        self._replica_patches.undo()
        self._patches.undo()

    def _launch(self, trace_id: str | None) -> dict[str, Any]:
        steps = [
            step if abs(step) < 2**61 else None for step in (self._trace_steps[0], self._trace_steps[-1])
        ]
        return {
            **({"trace": {"id": trace_id, "steps": steps, "ranks": self._trace_ranks}} if trace_id else {}),
            "resumed_from": self._resumed_from,
            "ranks": self._exchange.size,
            "guarantee": self._claim.guarantee.label,
            "arguments": self._arguments,
            "platform": fingerprint.take(),
        }

    def _abandon(self, kind: type[BaseException]) -> None:
        self._release()
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(InputError):  # the error under way says more
                writer.close(kind.__name__)
