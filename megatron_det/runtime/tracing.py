"""A recorder's trace: which steps and ranks it covers, and this rank's tracer."""

import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError
from megatron_det.model_state import step_points
from megatron_det.model_state.parameters import Model, chunks_of
from megatron_det.model_state.shards import Shard, owned_shards
from megatron_det.records.exchange import Exchange
from megatron_det.records.mailbox import Mailbox
from megatron_det.records.state import Known
from megatron_det.trace import targets
from megatron_det.trace.capture import Capture
from megatron_det.trace.format import TraceWriter
from megatron_det.trace.operators import Operators
from megatron_det.trace.tracer import Tracer


class Tracing:
    """The arguments are `Recorder`'s. On a rank that is not traced, the methods do nothing."""

    def __init__(
        self,
        model: Model,
        trace: bool,
        steps: range | None,
        ranks: Collection[int] | None,
        operators: str | None,
        capture: str | None,
    ) -> None:
        if steps is not None and not (type(steps) is range and steps and steps.step == 1):
            raise InputError(f"trace_steps is {steps!r}. Give consecutive steps, as in range(10, 13).")
        looks = (Operators, operators), (Capture, capture)
        self._looks = [kind(text) for kind, text in looks if text is not None]
        steps = targets.steps_for(self._looks, trace, steps)
        self.is_wanted = trace or steps is not None or ranks is not None
        self._model, self._steps = model, steps or range(-(2**62), 2**62)
        self._ranks = None if ranks is None else sorted(set(ranks))
        self._tracer: Tracer | None = None
        self._early: Tracer | None = None

    def new_entry(self) -> dict[str, Any]:
        """What the record says of this launch's trace."""
        if not self.is_wanted:
            return {}
        steps = [step if abs(step) < 2**61 else None for step in (self._steps[0], self._steps[-1])]
        return {"trace": {"id": secrets.token_hex(6), "steps": steps, "ranks": self._ranks}}

    def begin_early(self, optimizer: Any, rank: int) -> None:
        """Begin to trace step 1, without communicating. `begin` follows when that step has ended."""
        if 1 in self._steps and (self._ranks is None or rank in self._ranks):
            no_writer: Any = None
            shards = owned_shards(self._model, optimizer)
            self._early = Tracer(self._model, optimizer, shards, no_writer, self._looks)
            self._early.arm()
            for look in self._looks:
                look.is_due = look.target.step == 1

    def begin(
        self, run_dir: Path, trace_id: str, exchange: Exchange | Mailbox, optimizer: Any, shards: list[Shard]
    ) -> None:
        everyone = range(exchange.size)
        traced = everyone if self._ranks is None else self._ranks
        if not traced or any(each not in everyone for each in traced):
            raise InputError(
                f"--trace-ranks is {traced}, and this run has ranks 0 to {everyone[-1]}. Name some of those."
            )
        if exchange.rank not in traced:
            return
        writer = TraceWriter(run_dir, trace_id, exchange.rank, step_points.place_of(chunks_of(self._model)))
        self._tracer, self._early = self._early, None
        if self._tracer:
            self._tracer.writer = writer
            self._tracer.follow(self._model, optimizer, shards)
        else:
            self._tracer = Tracer(self._model, optimizer, shards, writer, self._looks)

    def targets_found(self) -> list[str]:
        names = [look.target.module for look in self._looks]
        return [name for name in names if self._tracer and self._tracer.has(name)]

    def check_found(self, of_each_rank: list[list[str]]) -> None:
        targets.check_found(self._looks, of_each_rank)

    def follow(self, optimizer: Any, shards: list[Shard]) -> None:
        """The model or the optimizer has changed, between two steps."""
        if self._tracer:
            self._tracer.disarm()
            self._tracer.follow(self._model, optimizer, shards)

    def expect(self, step: int | None) -> None:
        """Get ready for the step that will probably come next. None: it could be any."""
        for look in self._looks:
            look.is_due = step in (None, look.target.step)
        if self._tracer and (step is None or step in self._steps):
            self._tracer.arm()
        elif self._tracer:
            self._tracer.disarm()

    def end_step(self, step: int, optimizer: Any, *, trained: bool, changed: bool) -> Known | None:
        """`changed` says that the model or the optimizer has, within this step."""
        if not self._tracer:
            return None
        if changed:
            self._tracer.follow(self._model, optimizer, owned_shards(self._model, optimizer))
        return self._tracer.end_step(step, keep=trained and step in self._steps)

    def end(self, *, discard: bool) -> None:
        tracer, self._tracer = self._tracer, None
        if self._early:
            self._early.disarm()
        if tracer:
            tracer.disarm()
            tracer.writer.close(discard=discard)
