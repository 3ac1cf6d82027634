"""Tracing one rank's steps: its modules, gradients, collectives and state."""

import collections
import functools
import zlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from megatron_det.collectives.observers import Observer, Operation, observe
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import module_calls
from megatron_det.errors import InputError
from megatron_det.model_state import aux_state, step_points
from megatron_det.model_state.parameters import (
    GlobalParameter,
    Model,
    chunks_of,
    global_modules,
    global_places,
)
from megatron_det.model_state.shards import Shard
from megatron_det.text import name_ranks
from megatron_det.trace.calls import Calls, Site
from megatron_det.trace.format import Kind, Label, TraceWriter
from megatron_det.trace.log import NO_MICROBATCH, EventLog
from megatron_det.trace.targets import Look


class Tracer:
    """Between `arm` and `disarm` it watches the model. At other times nothing of it is on the model."""

    def __init__(
        self,
        model: Model,
        optimizer: Any,
        shards: list[Shard],
        writer: TraceWriter,
        looks: Sequence[Look] = (),
    ) -> None:
        self.writer, self.looks = writer, looks
        self._log = log = EventLog()
        # Tensor-parallel shards of one rank take turns in the middle of their calls.
        self._calls = collections.defaultdict[int | None, Calls](lambda: Calls(log, self._begin))
        self._collectives = _Collectives(log)
        self._armed = Patches()
        self._begun = False
        self._carried: dict[tuple[Shard, str], int] = {}
        self._label = functools.cache(self._number)
        self.follow(model, optimizer, shards)

    def follow(self, model: Model, optimizer: Any, shards: list[Shard]) -> None:
        """Take the model as it is now. Its new modules are watched from the next `arm` after a `disarm`."""
        self._chunks, self._optimizer = chunks_of(model), optimizer
        self._shards = [shard for shard in shards if shard.numel]
        stage, stages = step_points.place_of(self._chunks).get("pp", (0, 1))
        self._stages = {
            m: i * stages + stage for i, chunk in enumerate(self._chunks) for m in chunk.modules()
        }
        if any(isinstance(module, nn.DataParallel) for module in self._stages):
            raise InputError("nn.DataParallel runs its copies in threads, in no order. Trace it under DDP.")
        self._names = {module: name for name, module in global_modules(model)}
        self._tp_ranks = {place.module: place.shard for place in global_places(model)}
        self._sites = [
            Site(self._log, name, module, self._stages[module], self._tp_ranks[module])
            for module, name in self._names.items()
        ]
        self._parameters = {shard.of.parameter: shard.of for shard in shards}
        self._with_hooks = [
            shard.of
            for shard in shards
            if shard.of.parameter.requires_grad
            and not step_points.is_fully_sharded(shard)
            and not vars(shard.of.parameter).get(
                "other_main_grads"
            )  # a hook cannot tell whose gradient it sees
        ]

    def has(self, module: str) -> bool:
        return module in self._names.values()

    def arm(self) -> None:
        if self._armed:
            return
        patches = self._armed
        patches.enter(observe(self._collectives))
        compiled = {k: v for chunk in self._chunks for k, v in module_calls.compiled_wrappers(chunk).items()}
        for site in self._sites:
            for look in (each for each in self.looks if each.target.module == self._names[site.module]):
                inner = functools.partial(look.if_due, site, self._calls[site.tp_rank])
                patches.keep(module_calls.Surrounded(compiled.get(site.module, site.module), inner))
            around = functools.partial(self._calls[site.tp_rank].around, site)
            patches.keep(module_calls.Surrounded(compiled.get(site.module, site.module), around))
        for found in self._with_hooks:
            see = functools.partial(self._microbatch_gradient, found)
            patches.keep(module_calls.BeforeAccumulation(found.parameter, see))
        for chunk in self._chunks:
            step_points.before_reduction(chunk, self._local_gradient, patches)
        step_points.before_update(self._optimizer, self._reduced_gradients, patches)

    def disarm(self) -> None:
        self._armed.undo()
        self._carried = {}

    def end_step(self, step: int, *, keep: bool) -> dict[tuple[Shard, str], int]:
        """Write the step's events, or forget them. Returns the digests that it took of the state."""
        if not self._armed:
            return {}
        patterns, taken = self._collectives.end_step(), []
        if keep and self._optimizer is None:
            self._reduced_gradients(None)
        for shard in self._shards if keep else ():
            for role, tensor in shard.tensors().items():
                self._add_state(Kind.END, shard, role, tensor)
                taken.append((shard, role))
        events = self._log.drain()
        for calls in self._calls.values():
            calls.end_step()
        self._begun = False
        self._carried = dict(zip(taken, events["digest"][len(events) - len(taken) :].tolist(), strict=True))
        if keep:
            self.writer.append(step, self._log.labels, events, patterns)
        for look in self.looks:
            look.end_step(self.writer.path if keep and step == look.target.step else None)
        return self._carried

    def _begin(self) -> None:
        if self._begun:
            return
        self._begun = self._collectives.is_open = True
        for shard in self._shards:
            for role, tensor in shard.tensors().items():
                # The optimizer's state is not read again: nothing runs on it between steps.
                if role != "param" and (shard, role) in self._carried:
                    label = self._label(Kind.START, shard.of, role, shard)
                    self._log.add(label, NO_MICROBATCH, self._log.known(self._carried[shard, role]))
                else:
                    self._add_state(Kind.START, shard, role, tensor)
        for site in self._sites:
            for name, buffer in aux_state.persistent_buffers(site.module):
                label = self._log.number(Label(Kind.START, self._names[site.module], name, portable=False))
                self._log.add(label, NO_MICROBATCH, self._log.digest(buffer))

    def _add_state(self, kind: Kind, shard: Shard, role: str, tensor: Tensor) -> None:
        label = self._label(kind, shard.of, role, shard)
        self._log.add(label, NO_MICROBATCH, self._log.digest(tensor, shard.offset))

    def _microbatch_gradient(self, found: GlobalParameter, gradient: Tensor | None) -> None:
        if module_calls.tensors_are_readable():
            for role, tensor in step_points.microbatch_gradients(found.parameter, gradient):
                label = self._label(Kind.PARAMETER_GRADIENT, found, role)
                self._log.add(
                    label,
                    self._calls[self._tp_ranks.get(found.module)].backward_microbatch,
                    self._log.digest(tensor),
                )

    def _local_gradient(self, parameter: Any, gradient: Tensor) -> None:
        if parameter in self._parameters and module_calls.tensors_are_readable():
            label = self._label(Kind.LOCAL_GRADIENT, self._parameters[parameter], "grad")
            self._log.add(label, NO_MICROBATCH, self._log.digest(gradient))

    def _reduced_gradients(self, optimizer: Any) -> None:
        for shard in self._shards:
            if optimizer is None or shard.optimizer in (optimizer, getattr(optimizer, "optim", optimizer)):
                gradient = step_points.reduced_gradient(shard)
                if gradient is not None:
                    self._add_state(Kind.REDUCED_GRADIENT, shard, "grad", gradient)

    def _number(self, kind: Kind, found: GlobalParameter, role: str, shard: Shard | None = None) -> int:
        module, leaf = found.module, found.name.rpartition(".")[2]
        label = Label(
            kind,
            self._names.get(module, found.name.rpartition(".")[0]),
            leaf if role in ("param", "grad") else f"{leaf} ({role})",
            f"{type(module).__module__}.{type(module).__name__}",
            self._stages[module],
            portable=kind != Kind.LOCAL_GRADIENT and not found.is_copy,
            tp_rank=self._tp_ranks.get(module),
        )
        if shard:
            part = f"{found.tp_rank}{shard.coordinate or ''}"
            label = label._replace(piece=(part, shard.offset, shard.numel, found.parameter.numel()))
        return self._log.number(label)


class _Collectives(Observer):
    """Operations on fixed-order groups, from a step's first forward pass to its end."""

    def __init__(self, log: EventLog) -> None:
        self.is_open = False
        self._log = log
        self._pending: dict[Operation, str] = {}
        self._titles: dict[str, str] = {}
        self._patterns: dict[str, int] = {}

    def end_step(self) -> dict[str, int]:
        """Returns a checksum of each group's calls. What is still under way is left out of the trace."""
        with self._log.lock:
            patterns, self.is_open = self._patterns, False
            self._patterns, self._pending, self._titles = {}, {}, {}
        return patterns

    def issued(self, operation: Operation) -> None:
        if not self.is_open or len(operation.ranks) == 1 or not module_calls.tensors_are_readable():
            return
        call = operation.name, [(each.dtype, each.numel()) for each in operation.inputs + operation.outputs]
        with self._log.lock:
            if operation.group not in self._titles:
                # Its name depends on how many groups the process has made. Its turn in the step does not.
                self._titles[operation.group] = f"{name_ranks(operation.ranks)} #{len(self._titles)}"
            title = self._pending[operation] = self._titles[operation.group]
            self._patterns[title] = zlib.crc32(repr(call).encode(), self._patterns.get(title, 0))

    def started(self, operation: Operation) -> None:
        self._add(Kind.COLLECTIVE_INPUT, operation, operation.inputs)

    def finished(self, operation: Operation) -> None:
        self._add(Kind.COLLECTIVE_OUTPUT, operation, operation.outputs)
        self._pending.pop(operation, None)

    def _add(self, kind: Kind, operation: Operation, tensors: list[Tensor]) -> None:
        log = self._log
        with log.lock:
            if operation in self._pending:
                label = log.number(Label(kind, self._pending[operation], operation.name, portable=False))
                for tensor in tensors:
                    log.add(label, NO_MICROBATCH, log.digest(tensor))
