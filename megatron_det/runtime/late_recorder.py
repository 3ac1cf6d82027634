"""Recording a trainer's steps on a GPU, which the host should keep busy."""

from collections.abc import Callable, Mapping
from typing import Any

from megatron_det.records.aux_state import AuxDigest
from megatron_det.records.background import Background
from megatron_det.records.exchange import Alone, Lockstep
from megatron_det.records.reported import numbers_later
from megatron_det.records.state import StateDigest
from megatron_det.runtime.recorder import Recorder


class LateRecorder(Recorder):
    """A step only enqueues its digests. `Background` reads them and writes the line, and the next call learns of it."""

    _background: Background | None = None

    def step_later(self, step: int, metrics: Mapping[str, Any]) -> None:
        """`step`, with no wait for the device or for another rank. A fault is raised by the next call.

        The first step can be refused, and a drift must stop the step that has it, so those do wait.
        """
        self._catch_up()
        ranks, size, last = self._ranks, self._exchange.size, self._last_step
        is_checked = self._replica_interval and step % self._replica_interval == 0
        can_meet = size == (self._mailbox.size if self._mailbox else 1)
        if last is None or is_checked or self._has_changed or not (self._is_open and can_meet):
            self.step(step, metrics)
            return
        readings: list[Callable[[], Any]] = []
        changed = False
        with ranks.keeping_faults():
            changed, known = self._end_the_step(step, True)
            if changed:  # the ranks share out the state anew at the next step
                self._state = StateDigest(self._model, self._changes.optimizer, Alone(), self._follow_alone())
            readings += numbers_later(metrics), self._microbatches.take_later()
            if self._digest_interval and step % self._digest_interval == 0:
                readings += self._state.start(None if changed else known), self._aux.start()
            self._note_the_training()
            self._expect(2 * step - last)

        def report() -> Any:
            message = None
            with ranks.keeping_faults():
                message = changed, *(read() for read in readings)
            return ranks.report(f"step {step}", message)

        def conclude(reports: list[Any]) -> Any:
            changes, line = (), {}
            if not Lockstep.objections(reports):
                with ranks.keeping_faults():
                    changes, own, passes, *digests = zip(*(each for _, each, _ in reports), strict=True)
                    line = self._begin_the_line(own, passes)
                    if digests and (state := StateDigest.combine_shares(digests[0])):
                        line |= {"state": state, "aux-state": AuxDigest.combine(digests[1])}
                    self._write(step, line, trained=True)
                reports[0] = ranks.report(f"step {step}")
            return Lockstep.objections(reports), step, line, any(changes)

        self._background = self._background or Background(self._mailbox, self._patches)
        self._background.start(report, conclude)

    def _catch_up(self) -> None:
        """Wait until the last step's line is written."""
        if reply := self._background and self._background.reply():
            objections, step, line, self._has_changed = reply
            if objections:
                self._ranks.judge(objections)
            self._last_step, self._line = step, line

    def _abandon(self, kind: type[BaseException]) -> None:
        if self._background:
            self._background.give_up()
        super()._abandon(kind)
