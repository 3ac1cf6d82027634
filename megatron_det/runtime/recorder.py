"""Recording a run from any trainer."""

import contextlib
import operator
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch.distributed as dist

from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.model_state.parameters import Model, chunks_of
from megatron_det.model_state.shards import Shard, owned_shards
from megatron_det.records import fingerprint
from megatron_det.records.arguments import storable
from megatron_det.records.aux_state import AuxDigest
from megatron_det.records.changes import Changes
from megatron_det.records.exchange import Exchange, Lockstep
from megatron_det.records.final_state import FinalState
from megatron_det.records.mailbox import Mailbox
from megatron_det.records.microbatches import Microbatches
from megatron_det.records.replicas import ReplicaCheck
from megatron_det.records.reported import as_numbers, merged, unused_name
from megatron_det.records.run import Line
from megatron_det.records.state import HeldState, Known, StateDigest
from megatron_det.records.writer import RecordWriter
from megatron_det.rules import features
from megatron_det.runtime import guard, request
from megatron_det.runtime.claim import Claim, check_ranks_claim_the_same
from megatron_det.runtime.tracing import Tracing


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
        self._tracing = Tracing(model, trace, trace_steps, trace_ranks, trace_operators, capture)
        if self._tracing.is_wanted and run_dir is None:
            raise InputError("A trace is kept in the run's folder. Give a run_dir.")
        self.run_dir = None if run_dir is None else Path(run_dir)
        self._replica_interval = check_replicas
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
        self._final: FinalState | None = None
        self._mailbox: Mailbox | None = None
        self._microbatches = Microbatches()
        self._has_changed = False  # at the last step, whose line was written later

    def __enter__(self) -> Self:
        guard.install_if_requested()
        exchange = self._groups if isinstance(self._groups, Exchange) else Exchange(self._groups)
        self._exchange, self._pid, self._has_trained = exchange, os.getpid(), False
        # A script may destroy its process groups before it leaves the block.
        ranks = self._ranks = Lockstep(lambda mine: exchange(mine) if exchange.is_open else [mine])
        self._claim, self._last_step = Claim(self._model, self._optimizer), None
        if self._mailbox is None and self._exchange.size > 1 and self._exchange.size == dist.get_world_size():
            self._mailbox = Mailbox()  # for the end, by which the process groups may be gone
        try:
            self._patches.enter(request.stalls())
            with ranks.keeping_faults():
                self._changes = Changes(self._model, self._optimizer, self._patches)
                self._final = FinalState(self._model, self._patches) if self._digest_interval else None
            self._follow("enter")
            trace = self._tracing.new_entry()
            with ranks.keeping_faults():
                if self.run_dir and self._exchange.rank == 0:
                    self._writer = RecordWriter(self.run_dir.absolute(), {**trace, **self._launch()})
            has_steps = self._writer is not None and self._writer.has_steps
            continues, trace = ranks.share("enter", (has_steps, trace))[0]
            state = self._state() if continues else None
            with ranks.keeping_faults():
                if trace and self.run_dir:
                    folder, trace_id = self.run_dir.absolute(), trace["trace"]["id"]
                    self._tracing.begin(folder, trace_id, self._exchange, self._optimizer, self._state.shards)
                self._expect(None if self._resumed_from is None else self._resumed_from + 1)
                if self._writer:
                    self._writer.admit(state)
            self._tracing.check_found(ranks.share("enter", self._tracing.targets_found()))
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
        self._catch_up()
        named = {f"{name} {metric}": value for metric, value in metrics.items()}
        if not self._is_open or step != self._last_step:
            return self._new_line(step, named, trained=False)
        values = {}
        with self._ranks.keeping_faults():
            self._claim.check_settings()
            values = as_numbers(named)
        reports = self._ranks.share(f"an evaluation after step {step}", values)
        self._add_to_the_line(merged(reports))
        return dict(self._line)

    def _add_to_the_line(self, metrics: Line) -> None:
        if metrics and self._last_step is not None:
            results = {unused_name(metric, self._line): value for metric, value in metrics.items()}
            self._line = {**self._line, **results}
            with self._ranks.keeping_faults():
                if self._writer:
                    self._writer.append(self._last_step, results, trained=False)
            if self._exchange.size == 1:
                self._ranks.share(f"step {self._last_step}")

    def _new_line(self, step: int, metrics: Mapping[str, Any] | None, *, trained: bool) -> Line:
        if not self._is_open:
            raise RuntimeError("Call Recorder.step inside `with Recorder(...) as recorder:`.")
        self._catch_up()
        ranks, values, digests, seen = self._ranks, {}, None, {}
        with ranks.keeping_faults():
            changed, known = self._end_the_step(step := operator.index(step), trained)
            digests = None if changed or self._has_changed else self._digests(step, known, trained)
            values, seen = as_numbers(metrics), self._microbatches.take() if trained else {}
            if trained:
                self._note_the_training()
        shared = ranks.share(place := f"step {step}", (values, digests, seen))
        own, reports, passes = zip(*shared, strict=True)
        line = self._begin_the_line(own, passes)
        if None in reports:
            self._follow(place)
            with ranks.keeping_faults():
                digests = self._digests(step, None, trained)
            reports = tuple(ranks.share(place, digests))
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

    def _catch_up(self) -> None:
        """Wait until the last step's line is written. `step` has done so, and `LateRecorder.step_later` has not."""

    def _end_the_step(self, step: int, trained: bool) -> tuple[bool, Known | None]:
        """Whether the model or the optimizer has changed, and the digests that a trace has taken."""
        if self._last_step is not None and step <= self._last_step:
            raise InputError(f"step {step} follows step {self._last_step}. Number the steps upwards.")
        self._claim.check_settings()
        changed = self._changes.happened()
        return changed, self._tracing.end_step(
            step, self._changes.optimizer, trained=trained, changed=changed
        )

    def _note_the_training(self) -> None:
        if self._final:
            self._final.after_a_step()
            self._has_trained = True

    def _begin_the_line(self, metrics: Sequence[Line], passes: Sequence[Mapping[str, Any]]) -> Line:
        """From each rank's. The evaluations among the `passes` belong to the line before."""
        self._add_to_the_line(Microbatches.of_evaluations(passes))
        return Microbatches.of_the_step(passes) | merged(metrics)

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
        self._has_changed = False
        with self._ranks.keeping_faults():
            shards = self._follow_alone()
        check_ranks_claim_the_same(self._ranks.share(place, self._claim.guarantee.label))
        self._state = StateDigest(self._model, self._changes.optimizer, self._exchange, shards)
        if self._replica_interval:
            self._replica_patches.undo()
            self._replicas = ReplicaCheck(
                chunks_of(self._model), shards, self._exchange, self._replica_patches
            )

    def _follow_alone(self) -> list[Shard]:
        optimizer = self._changes.optimizer
        shards = owned_shards(self._model, optimizer)
        self._changes.accept()
        self._aux = AuxDigest(self._model, optimizer, shards, self._grad_scaler)
        self._tracing.follow(optimizer, shards)
        if self._final:
            self._final.follow(shards, HeldState(shards), self._aux)
        self._claim.check_everything(optimizer)
        return shards

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._is_open = False
        if os.getpid() != self._pid:  # a fork of the program's leaves the record to its parent
            return
        if kind is not None and not (isinstance(error, SystemExit) and error.code in (0, None)):
            # The other ranks may be anywhere, so there is no collective to join.
            self._abandon(kind)
            return
        ending: tuple[Any, Any] = None, {}
        try:
            self._catch_up()
            with self._ranks.keeping_faults():
                final = self._final.local() if self._final and self._has_trained else None
                ending = final, self._microbatches.take()
            self._release()
            endings = self._ranks.share("the end", ending)
            if self._mailbox and not self._exchange.is_open:
                endings = self._mailbox.gather(ending)
            self._mailbox = None
        except BaseException as fault:
            self._abandon(type(fault))
            raise
        is_whole = len(endings) == self._exchange.size and None not in endings
        finals, passes = zip(*endings, strict=True) if is_whole else ((), ())
        self._add_to_the_line(Microbatches.of_evaluations(passes))
        writer, self._writer = self._writer, None
        with self._ranks.keeping_faults():
            if writer:
                writer.close(None, FinalState.combine(finals))
        self._ranks.share("the end")

    def _trace_early(self) -> None:
        self._tracing.begin_early(self._optimizer, Exchange(self._groups).rank)

    def _expect(self, step: int | None) -> None:
        """Get ready for the step that will probably come next. None: it could be any."""
        self._tracing.expect(step)
        if self._replicas:
            self._replicas.is_due = step is None or step % self._replica_interval == 0

    def _release(self) -> None:
        """Take everything of ours off the model and the optimizer."""
        self._replicas = None
        self._tracing.end(discard=self._last_step is None)  # a refused launch leaves nothing
        self._replica_patches.undo()
        self._patches.undo()

    def _launch(self) -> dict[str, Any]:
        return {
            "resumed_from": self._resumed_from,
            "ranks": self._exchange.size,
            "guarantee": self._claim.guarantee.label,
            "arguments": self._arguments,
            "platform": fingerprint.take(),
            "not_verified_on_a_gpu": features.not_verified_on_a_gpu(
                self._arguments or {}, self._claim.guarantee
            ),
        }

    def _abandon(self, kind: type[BaseException]) -> None:
        mailbox, self._mailbox = self._mailbox, None
        if mailbox and mailbox.rank:
            mailbox.post(None, is_last=True)
        self._release()
        writer, self._writer = self._writer, None
        if writer:
            with contextlib.suppress(InputError):  # the error under way says more
                writer.close(kind.__name__)
