"""The probe of one rank in a launch of `compare`."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches
from megatron_det.model_state import step_points
from megatron_det.model_state.parameters import Model, chunks_of, global_modules
from megatron_det.rounding import events, routing
from megatron_det.rounding.calls import Calls
from megatron_det.rounding.events import Key, Kind
from megatron_det.rounding.order import Order
from megatron_det.rounding.sketches import Log, Noise, span
from megatron_det.rounding.state import State
from megatron_det.rounding.tables import Tables
from megatron_det.trace.rng_checksums import RngChecksums

_LOSS = "lm loss"


class Probe:
    """It changes the weights and the gradients, so a launch with it is good for nothing else.

    `facts` go into its file. If they say `is_loaded`, the weights come from a checkpoint, and are not handed over.
    """

    def __init__(self, order: Order, model: Model, optimizer: Any, facts: Mapping[str, Any]) -> None:
        self._order, self._model, self._optimizer = order, model, optimizer
        self._rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        axes = step_points.place_of(chunks_of(model)) or {"dp": [self._rank, ranks]}
        sizes = {axis: axes[axis][1] for axis in ("dp", "tp", "pp", "cp", "ep") if axis in axes}
        self.facts = {**facts, "layout": sizes}
        self._log, self._has_updated = Log(), False
        self._updating: Any = None
        self._calls = Calls(model, axes, self._log, Noise(order.noise) if order.noise else None, self._begin)
        shapes = order.facts_of_the_first.get("shapes", {})
        self._state = State(model, optimizer, self._log, self._calls.stages, shapes)

    def attach(self, patches: Patches) -> None:
        order, state = self._order, self._state
        tables = Tables(Path(order.first or order.folder))
        state.sketch_weights()
        if order.first:
            same_rank = events.path_of(order.first, self._rank)
            state.take_over_weights(tables, events.read(same_rank)[0] if same_rank.exists() else {})
        elif not self.facts.get("is_loaded"):
            state.hand_over_weights(tables)
        rates = list(_dropout_rates(self._model))
        self.facts |= {"shapes": state.shapes, "renamed": state.renamed}
        self.facts["dropout"] = {name: vars(owner)[field] for name, owner, field in rates}
        for _, owner, field in () if order.dropout else rates:
            patches.set(owner, field, 0.0)
        self._calls.attach(patches)
        routing.keep(self._calls, tables, patches, is_first=not order.first)
        for each in self._optimizer if isinstance(self._optimizer, list) else [self._optimizer]:
            step_points.around_update(
                each, functools.partial(self._before_update, each), self._after_update, patches
            )

    def _before_update(self, optimizer: Any) -> None:
        self._state.before_update(optimizer, is_perturbed=bool(self._order.noise))
        self._updating = optimizer

    def _after_update(self) -> None:
        if self._updating is not None:
            self._state.after_update(self._updating)
            self._updating, self._has_updated = None, True
            self.facts |= {"random": RngChecksums()() & (2**48 - 1), "epsilon": self._calls.epsilon}
            self.facts["layout"]["micro-batch"] = self._calls.microbatch_size
            self._write()

    def logged(self, metrics: Mapping[str, Any]) -> None:
        """What a trainer reports of the step that has just ended, perhaps from within the optimizer's call."""
        self._after_update()
        if metrics.get(_LOSS) is not None:
            loss, one = torch.as_tensor(metrics[_LOSS]).float().view(1, 1), span(0, 1)
            self._log.add(
                Key(self._log.step, Kind.LOGGED, "", _LOSS), loss, one, one, source="", shape=[], numel=1
            )
            self._write()

    def _begin(self) -> None:
        self._log.step += self._has_updated
        self._has_updated = False

    def _write(self) -> None:
        self._log.flush()
        events.write(events.path_of(self._order.folder, self._rank), self._log.ended, self.facts)


def _dropout_rates(model: Model) -> Iterator[tuple[str, Any, str]]:
    """A name for each, and the object and attribute that hold it. Layers copy them from their config."""
    for name, module in global_modules(model):
        config = vars(module).get("config")
        for prefix, owner in ((name, module), ("config", config)):
            if owner is module or dataclasses.is_dataclass(config):
                for field, value in vars(owner).items():
                    is_a_rate = "dropout" in field or (field == "p" and is_a(owner, "_DropoutNd"))
                    if type(value) is float and (is_a_rate or field == "moe_input_jitter_eps"):
                        yield f"{prefix}.{field}".lstrip("."), owner, field
