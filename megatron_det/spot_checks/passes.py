"""The extra forward and backward pass, with a digest of each module's tensors. It leaves no trace in training."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from megatron_det.collectives.observers import Observer, Operation, observe
from megatron_det.compat.classes import is_a
from megatron_det.compat.megatron import cuda_graphs, random_state, trackers
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import module_calls, native_calls
from megatron_det.model_state import side_effects, step_points
from megatron_det.model_state.parameters import global_modules
from megatron_det.model_state.shards import Shard
from megatron_det.spot_checks.inputs import KeptCall
from megatron_det.spot_checks.votes import Event
from megatron_det.trace.calls import Calls, Site, tensors_in
from megatron_det.trace.capture import Capture
from megatron_det.trace.format import Kind, Label
from megatron_det.trace.log import EventLog

_GRADIENT_SCALE = 2.0**-6
_SUMS = ("allreduce", "all_reduce", "reduce_scatter")


class Passes:
    def __init__(
        self, chunks: Sequence[nn.Module], kept: Sequence[KeptCall], shards: Sequence[Shard]
    ) -> None:
        self._chunks, self._kept, self._shards = chunks, kept, shards
        self._log = log = EventLog()
        self._sites = {pair: Site(log, *pair, 0, None) for pair in global_modules(chunks)}

    def run(
        self, streams: dict[str, Any], capture: Capture | None = None, file: Path | None = None
    ) -> list[Event]:
        """`streams` are the generators' states. A `capture` is written beside where the trace `file` would be."""
        with _leaving_no_trace(self._chunks), Patches() as patches:
            cuda_graphs.bypass((each for chunk in self._chunks for each in chunk.modules()), patches)
            self._digest_the_state()
            self._watch(capture, patches)
            random_state.from_data(streams)
            for chunk, kept in zip(self._chunks, self._kept, strict=True):
                outputs = [each for each in tensors_in(kept.make()) if each.requires_grad]
                torch.autograd.backward(outputs, [each.detach() * _GRADIENT_SCALE for each in outputs])
                _drop_deferred_gradients(chunk)
        if capture:
            capture.end_step(file)
        events = self._log.drain()
        labels = (self._log.labels[number] for number in events["label"].tolist())
        return list(_blamed(zip(labels, events["digest"].tolist(), strict=True)))

    def _add(self, kind: Kind, module: str, item: str, tensor: Tensor) -> None:
        self._log.add(self._log.number(Label(kind, module, item)), 0, self._log.digest(tensor))

    def _digest_the_state(self) -> None:
        """Where every replica makes the whole update, this compares their optimizers."""
        for shard in self._shards:
            held = {"param": shard.of.parameter} if shard.sharding else shard.tensors()
            for tensor in held.values():
                phase = "weights" if shard.sharding else "optimizer"
                self._add(Kind.START, shard.of.name.rpartition(".")[0], phase, tensor)

    def _watch(self, capture: Capture | None, patches: Patches) -> None:
        calls = Calls(self._log, lambda: None)
        compiled = {k: v for chunk in self._chunks for k, v in module_calls.compiled_wrappers(chunk).items()}
        for (name, module), site in self._sites.items():
            called = compiled.get(module, module)
            if capture and name == capture.target.module:
                patches.keep(module_calls.Surrounded(called, functools.partial(capture.if_due, site, calls)))
            patches.keep(module_calls.Surrounded(called, functools.partial(calls.around, site)))
        for shard in self._shards:
            if shard.of.parameter.requires_grad:
                see = functools.partial(self._see_a_gradient, shard)
                patches.keep(module_calls.BeforeAccumulation(shard.of.parameter, see))
        patches.enter(observe(terms := _Terms(self)))
        patches.enter(native_calls.intercepted_by(terms.of_a_native_sum))

    def _see_a_gradient(self, shard: Shard, gradient: Tensor | None) -> tuple[None] | None:
        """Only Megatron's DDP gets it. torch's would count the parameter as used in the next step."""
        for role, tensor in step_points.microbatch_gradients(shard.of.parameter, gradient):
            self._add(Kind.PARAMETER_GRADIENT, shard.of.name.rpartition(".")[0], role, tensor)
        return None if hasattr(shard.of.parameter, "main_grad") else (None,)


class _Terms(Observer):
    """What this rank adds to a sum. After the sum, all ranks of a row-parallel layer would look equally wrong."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes

    def issued(self, operation: Operation) -> None:
        self._see(operation.name, operation.inputs)

    def of_a_native_sum(self, name: str, given: dict[str, Any]) -> None:
        self._see(
            name, tensors_in([value for key, value in given.items() if key.startswith(("input", "tensors"))])
        )

    def _see(self, name: str, tensors: list[Tensor]) -> None:
        for tensor in tensors if name.startswith(_SUMS) else ():
            self._passes._add(
                Kind.COLLECTIVE_INPUT, "", "backward" if module_calls.in_backward() else "forward", tensor
            )


def _blamed(events: Iterator[tuple[Label, int]]) -> Iterator[Event]:
    """Each digest, with the module whose code has made the tensor. For an input, that is the caller."""
    calls: list[str] = []
    callers: dict[str, str] = {}
    in_backward = ""
    for label, digest in events:
        kind, module = Kind(label.kind), label.module
        if kind == Kind.CALL:
            while calls and not module.startswith(f"{calls[-1]}." if calls[-1] else ""):
                calls.pop()
            callers[module] = calls[-1] if calls else ""
            calls.append(module)
        elif kind == Kind.START:
            yield Event(module, label.item, digest)
        elif kind == Kind.COLLECTIVE_INPUT:
            yield Event(calls[-1] if calls else in_backward, label.item, digest)
        elif kind in (Kind.DATA, Kind.INPUT):
            yield Event(callers[module], "forward", digest)
        elif kind == Kind.OUTPUT:
            del calls[calls.index(module) if module in calls else len(calls) :]
            yield Event(module, "forward", digest)
        else:
            is_given = kind in (Kind.OUTPUT_GRADIENT, Kind.LOSS_GRADIENT)
            in_backward = (
                module
                if is_given
                else callers.get(module, "")
                if kind == Kind.INPUT_GRADIENT
                else in_backward
            )
            yield Event(callers.get(module, "") if is_given else module, "backward", digest)


@contextlib.contextmanager
def _leaving_no_trace(chunks: Sequence[Any]) -> Iterator[None]:
    """Between two steps, when Megatron's gradient buffers hold nothing that is still needed."""
    megatrons = [chunk for chunk in chunks if hasattr(chunk, "zero_grad_buffer")]
    logs = trackers.in_use() if any(is_a(each, "MegatronModule") for each in chunks) else None
    tensors = [*(buffer for chunk in chunks for buffer in nn.Module.buffers(chunk)), *(logs or {}).values()]
    values = [tensor.detach().clone() for tensor in tensors]
    gradients = {parameter: parameter.grad for chunk in chunks for parameter in chunk.parameters()}
    with side_effects.undone(chunks), contextlib.ExitStack() as exits:
        for parameter in gradients:
            parameter.grad = None
        for chunk in megatrons:
            chunk.zero_grad_buffer()
            exits.enter_context(chunk.no_sync())
        for chunk in chunks:
            if (
                isinstance(chunk, nn.parallel.DistributedDataParallel)
                and chunk.broadcast_buffers
                and chunk.modules_buffers
            ):
                chunk._sync_buffers()
        yield
    for chunk in megatrons:
        chunk.zero_grad_buffer()
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
    if logs is not None:
        trackers.clear()
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data.copy_(value)


def _drop_deferred_gradients(chunk: nn.Module) -> None:
    """Layers queue these for the schedule, which would otherwise add them to the next step's."""
    for module in chunk.modules():
        own = vars(module)
        while (queue := getattr(own.get("wgrad_store"), "context", None)) is not None and not queue.empty():
            queue.get()
        for name in ("embedding_activation_buffer", "grad_output_buffer"):
            (own.get(name) or []).clear()
