"""Digests of each operator's inputs and outputs inside one module, for `--trace-operators`."""

import base64
import functools
import json
import os
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from megatron_det.compat.torch import module_calls
from megatron_det.files import write_atomically
from megatron_det.trace import operator_calls, operator_search
from megatron_det.trace.calls import Calls, Site, tensors_in
from megatron_det.trace.log import EventLog
from megatron_det.trace.operator_search import ALLOCATES, COMMUNICATES, RETURNS, RUNS
from megatron_det.trace.targets import Look

SAMPLED = 1024
_MOST_SAMPLES = 20_000

_TORCH, _OURS = os.path.dirname(torch.__file__) + os.sep, str(Path(__file__).parents[1]) + os.sep
_PLUMBING = (_TORCH, f"{_OURS}trace/", f"{_OURS}compat/torch/", f"{_OURS}cpu/devices.py")
# Our own digests, and code that works on buffers while they are in transit.
_UNSEEN = (
    f"{_OURS}trace/log.py",
    f"{_OURS}trace/stored_objects.py",
    f"{_OURS}compat/megatron/random_state.py",
    f"{_OURS}trace/rng_checksums.py",
    f"{_OURS}collectives/",
    f"{_TORCH}distributed/fsdp/",
)
_ALLOCATES = re.compile(r"aten\.((new_)?empty\w*|resize_|resize_as_|set_|lift_fresh)")
_IGNORES_SELF = re.compile(
    r"aten\.(\w+_like|new_\w+|(copy|fill|zero|bernoulli|normal|uniform|random|exponential)_)"
)
# Beside their result, these return seeds and padding that are not always written.
_ATTENTION = re.compile(r"aten\._\w*attention(?!\w*backward)\w*")

Place = tuple[str, str]
"""`file:line`, and the function's full name."""


class Operators(Look):
    flag = "--trace-operators"

    def __init__(self, target: str) -> None:
        super().__init__(target)
        self._log = EventLog()
        self._forget()

    def _forget(self) -> None:
        self._events: list[dict[str, Any]] = []
        self._samples = 0
        self._writers = WeakIdKeyDictionary()
        self._made_at: dict[int, Place] = {}

    def around(self, site: Site, calls: Calls, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        whose = {"microbatch": calls.microbatch, "tp_rank": site.tp_rank}
        watch = operator_calls.Watch(functools.partial(self._see, self._log.epoch, whose))
        first = operator_calls.next_node_number()
        with watch.on():
            result = call(*args, **kwargs)
        outputs = tensors_in(result)
        self._returned(self._log.epoch, whose, type(site.module).forward, outputs)
        for node in operator_calls.nodes_since(first, outputs):
            node.metadata[__name__] = self._made_at.get(operator_calls.number_of(node))
            backward = operator_calls.backward_of(node)
            watch.during(node, functools.partial(self._returned, self._log.epoch, whose, backward))
        return result

    def end_step(self, trace_file: Path | None) -> None:
        digests, events = self._log.drain()["digest"].tolist(), self._events
        self._forget()
        if trace_file is None or not events:
            return
        for event in events:
            for operand in (*event["inputs"], *event["outputs"]):
                operand["digest"] = digests[operand["digest"]]
                if "sample" in operand:
                    operand["sample"] = base64.b64encode(operand["sample"].cpu().numpy().tobytes()).decode()
        header = {"format_version": operator_search.FORMAT_VERSION, **self.target._asdict()}
        body = json.dumps(events)
        header["checksum"] = zlib.crc32(body.encode())
        write_atomically(operator_search.file_beside(trace_file), f"{json.dumps(header)}\n{body}\n")

    def _see(self, epoch: int, whose: dict[str, Any], operator: Any, args: Any, kwargs: Any) -> Any:
        is_seen, place = _caller(sys._getframe(1))
        if not (is_seen and epoch == self._log.epoch and module_calls.tensors_are_readable()):
            return operator(*args, **kwargs)
        node = None
        if place is None and (running := operator_calls.running_node()) is not None:
            node = running.name()
            place = running.metadata.get(__name__) or self._made_at.get(operator_calls.number_of(running))
        elif place:
            self._made_at.setdefault(operator_calls.next_node_number() - 1, place)

        name = str(operator.overloadpacket)
        kind = ALLOCATES if _ALLOCATES.fullmatch(name) else COMMUNICATES if "c10d" in name else RUNS
        if kind == RUNS and operator.is_view:
            return operator(*args, **kwargs)
        read, written = operator_calls.operands(operator, args, kwargs)
        read = read[bool(_IGNORES_SELF.fullmatch(name)) :] if kind == RUNS else []
        inputs = self._inputs(read)
        result = operator(*args, **kwargs)
        outputs = tensors_in(result)[: 1 if _ATTENTION.fullmatch(name) else None]
        outputs += [each for each in written if not any(each is other for other in outputs)]
        numbers = repr([each for each in read if isinstance(each, int | float | complex)])
        more = {"node": node, "numbers": zlib.crc32(numbers.encode())}
        self._add(whose | more, kind, name, place, inputs, outputs)
        return result

    def _returned(self, epoch: int, whose: dict[str, Any], function: Any, values: Any) -> None:
        """What a function returns counts as read, since no operator may read it inside the module."""
        code = getattr(function, "__code__", None)
        if code and epoch == self._log.epoch and module_calls.tensors_are_readable():
            place = f"{code.co_filename}:{code.co_firstlineno}", f"{function.__module__}.{code.co_qualname}"
            self._add(
                whose | {"node": None, "numbers": 0}, RETURNS, place[1], place, self._inputs(values), []
            )

    def _inputs(self, values: Any) -> list[dict[str, Any]]:
        return [
            {"digest": self._digest(each), "writer": self._writers.get(each.untyped_storage())}
            for each in _readable(values)
        ]

    def _add(
        self, event: dict[str, Any], kind: str, name: str, place: Place | None, inputs: Any, outputs: Any
    ) -> None:
        location, function = place or (None, None)
        event |= {"kind": kind, "name": name, "location": location, "function": function, "inputs": inputs}
        tensors = _readable(outputs)
        event["outputs"] = [self._output(each) for each in tensors] if kind == RUNS else []
        with self._log.lock:
            for each in tensors:
                self._writers[each.untyped_storage()] = len(self._events)
            self._events.append(event)

    def _digest(self, tensor: Tensor) -> int:
        """The place that the digest will have in the log."""
        with self._log.lock:
            self._log.add(0, 0, self._log.digest(tensor))
            return len(self._log) - 1

    def _output(self, tensor: Tensor) -> dict[str, Any]:
        found = {"digest": self._digest(tensor), "dtype": str(tensor.dtype)[6:], "elements": tensor.numel()}
        can_convert = not tensor.is_complex() and "_x2" not in str(tensor.dtype)
        if can_convert and tensor.numel() and self._samples < _MOST_SAMPLES:
            self._samples += 1
            flat = tensor.detach().reshape(-1)
            # An odd stride visits every column of a matrix whose width is a power of two.
            sample = flat[:: -(-len(flat) // SAMPLED) | 1].double()
            found["sample"] = torch.cat([sample, flat.sum(0, keepdim=True, dtype=torch.float64)])
            found["epsilon"] = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
        return found


def _readable(values: Any) -> list[Tensor]:
    tensors = (module_calls.plain(each) for each in values if isinstance(each, Tensor))
    return [each for each in tensors if each is not None and operator_calls.has_memory(each)]


def _caller(frame: FrameType | None) -> tuple[bool, Place | None]:
    """Whether the operator counts, and the nearest code outside torch. That is None in one of torch's own nodes."""
    while frame and frame.f_code.co_name != "_engine_run_backward":
        code = frame.f_code
        if code.co_filename.startswith(_UNSEEN):
            return False, None
        if not code.co_filename.startswith(_PLUMBING):
            module = frame.f_globals.get("__name__")
            return True, (f"{code.co_filename}:{frame.f_lineno}", f"{module}.{code.co_qualname}")
        frame = frame.f_back
    return True, None
