"""Recording the optimizer steps of ranks that need not step together."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from megatron_det.compat.patches import Patches
from megatron_det.determinism import guarantee_in_force
from megatron_det.model_state.shards import Shard, owned_shards
from megatron_det.records import fingerprint
from megatron_det.records.aux_state import AuxDigest
from megatron_det.records.changes import Changes
from megatron_det.records.final_state import FinalState
from megatron_det.records.mailbox import Mailbox
from megatron_det.records.reported import as_numbers, merged
from megatron_det.records.state import HeldState
from megatron_det.records.writer import RecordWriter
from megatron_det.runtime.claim import Claim, check_ranks_claim_the_same
from megatron_det.runtime.settings import RunSettings
from megatron_det.runtime.tracing import Tracing


class ProgramRecorder:
    """Each rank digests all that it holds, and posts that. No step waits for another rank.

    Line N has the N-th step of each rank that makes so many. Rank 0 writes it once it knows of them all.
    """

    def __init__(self, settings: RunSettings, model: list[nn.Module], optimizers: list[Any]) -> None:
        assert settings.run_dir
        options = settings.recorder_options
        names = "trace", "trace_steps", "trace_ranks", "trace_operators", "capture"
        self._tracing = Tracing(model, *(options[name] for name in names))
        self._folder, self._interval = Path(settings.run_dir).absolute(), settings.digest_interval
        self._model, self._optimizers, self._patches = model, optimizers, Patches()
        self._writer: RecordWriter | None = None
        self._final: FinalState | None = None
        self._lines, self._is_whole = 0, True
        self.has_a_value = False
        """On rank 0: whether a line has anything to compare."""

    def trace_early(self, rank: int) -> None:
        self._tracing.begin_early(self._optimizers, rank)

    def step(self, mailbox: Mailbox, step: int, metrics: Mapping[str, Any]) -> None:
        if self._final is None:
            self._begin(mailbox)
        assert self._final
        self._claim.check_settings()
        changed = self._changes.happened()
        known = self._tracing.end_step(step, self._changes.optimizer, trained=True, changed=changed)
        if changed:
            self._follow()
        self._final.after_a_step()
        digests = None
        if self._interval and step % self._interval == 0:
            aux = self._aux.start()
            digests = self._state.local(None if changed else known), aux()
        checks = (self._claim.guarantee.label, self._tracing.targets_found()) if step == 1 else None
        self._tracing.expect(step + 1)
        mailbox.post((as_numbers(metrics), digests, checks))
        if mailbox.rank == 0:
            self._open(mailbox)
            for reports in mailbox.rounds():
                self._write(mailbox, reports)

    def close(self, mailbox: Mailbox, error: BaseException | None) -> None:
        """Every rank calls it, also one that has made no step. After an error it waits for nothing."""
        failure, final = type(error).__name__ if error else None, {}
        try:
            ending = self._final.local() if self._final and self._interval and not error else []
            self.release()
            # After an error the store may be gone, and that error says more.
            with contextlib.suppress(*[Exception] * bool(error)):
                mailbox.post((failure, ending), is_last=True)
                if mailbox.rank == 0:
                    for reports in mailbox.rounds() if error else mailbox.remaining_rounds():
                        self._write(mailbox, reports)
            failures, endings = zip(
                *(each for _, each in sorted(mailbox.last.items())), (failure, []), strict=True
            )
            failure = next(
                filter(None, failures), None if len(mailbox.last) == mailbox.size else "TimeoutError"
            )
            final = {} if failure else FinalState.combine(endings)
        except BaseException as fault:
            failure = type(fault).__name__
            raise
        finally:
            if self._writer:
                self._writer.close(failure, final)

    def release(self) -> None:
        """Take everything of ours off the model and the optimizer."""
        self._tracing.end(discard=self._final is None)
        self._patches.undo()

    def _begin(self, mailbox: Mailbox) -> None:
        if mailbox.rank == 0:
            self._open(mailbox)  # a launch that is refused leaves no trace
        self._claim = Claim(self._model, self._optimizers)
        self._changes = Changes(self._model, self._optimizers, self._patches)
        self._final = FinalState(self._model, self._patches)
        shards = self._follow()
        if trace := mailbox.agree("trace", self._tracing.new_entry()):
            self._tracing.begin(self._folder, trace["trace"]["id"], mailbox, self._optimizers, shards)
        self._tracing.expect(1)

    def _follow(self) -> list[Shard]:
        assert self._final
        optimizer = self._changes.optimizer
        shards = owned_shards(self._model, optimizer)
        self._changes.accept()
        self._state, self._aux = HeldState(shards), AuxDigest(self._model, optimizer, shards)
        self._final.follow(shards, self._state, self._aux)
        self._tracing.follow(optimizer, shards)
        self._claim.check_everything(optimizer)
        return shards

    def _open(self, mailbox: Mailbox) -> RecordWriter:
        if self._writer is None:
            launch = {
                **mailbox.agree("trace", self._tracing.new_entry()),
                "resumed_from": 0,
                "ranks": mailbox.size,
                "guarantee": guarantee_in_force().label,
                "arguments": None,
                "platform": fingerprint.take(),
            }
            self._writer = RecordWriter(self._folder, launch)
            self._writer.admit(None)
        return self._writer

    def _write(self, mailbox: Mailbox, reports: Sequence[Any]) -> None:
        """No line follows one that could not be written, or lacks a rank that has failed."""
        if not self._is_whole or any(failure for failure, _ in mailbox.last.values()):
            return
        self._is_whole = False
        values, digests, checks = zip(*reports, strict=True)
        if not self._lines:
            check_ranks_claim_the_same([label for label, _ in checks])
            self._tracing.check_found([found for _, found in checks])
        line = merged(values)
        if None not in digests:
            states, others = zip(*digests, strict=True)
            line |= {"state": HeldState.combine(states), "aux-state": AuxDigest.combine(others)}
        self._open(mailbox).append(self._lines + 1, line)
        self._lines, self._is_whole = self._lines + 1, True
        self.has_a_value |= bool(line)
