"""A GPU's streams and allocator without a GPU, for counting what is launched and for checking its order.

Each stream has a vector clock, which events pass on. Operators run at once, on CPU or meta tensors, but the device
counts as being as late as the waits allow. An access that no wait orders after an earlier, conflicting one is a race.
"""

import collections
import contextlib
import dataclasses
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from megatron_det.compat.patches import Patches

#: For each stream, the number of its latest kernel that is known to be complete.
Clock = collections.Counter["Stream"]


class Event:
    def __init__(self, gpu: "FakeGPU") -> None:
        self._gpu, self.clock = gpu, Clock()
        self.capture: object = None

    def record(self, stream: "Stream | None" = None) -> None:
        stream = stream or self._gpu.current_stream()
        self.clock, self.capture = stream.clock.copy(), stream.capture

    def wait(self, stream: "Stream | None" = None) -> None:
        (stream or self._gpu.current_stream()).wait_event(self)

    def query(self) -> bool:
        self._gpu.outside_a_capture("an event was queried")
        return self.clock <= self._gpu.host

    def synchronize(self) -> None:
        self._gpu.wait_on_the_host(self.clock)


class Stream:
    device = torch.device("cpu")

    def __init__(self, gpu: "FakeGPU") -> None:
        self._gpu, self.clock = gpu, Clock()
        self.capture: object = None
        #: The bytes of its pool that are in use, the most that were, and the last uses of what it got back.
        self.used, self.peak, self.freed = 0, 0, Clock()
        gpu.streams.append(self)

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event(self._gpu)).record(self)
        return event

    def wait_event(self, event: Event) -> None:
        if event.capture is not None and event.capture is self._gpu.capture:
            self.capture = event.capture
        elif event.capture is not self.capture:
            self._gpu.fault("an event was awaited across the edge of a capture")
        self.clock |= event.clock

    def wait_stream(self, other: "Stream") -> None:
        self.wait_event(other.record_event())

    def synchronize(self) -> None:
        self._gpu.wait_on_the_host(self.clock)


@dataclasses.dataclass
class _Block:
    nbytes: int
    #: The stream whose pool it came from, if it was allocated in sight.
    owner: Stream | None
    uses: Clock = dataclasses.field(default_factory=Clock)
    recorded: set[Stream] = dataclasses.field(default_factory=set)
    #: For a stream, and whether it wrote: the number of the latest such kernel at each byte.
    stamps: dict[tuple[Stream, bool], np.ndarray] = dataclasses.field(default_factory=dict)


class FakeGPU:
    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self.host, self.counts = Clock(), collections.Counter[str]()
        #: Races, memory that was reused too early, and what a capture does not allow.
        self.faults: list[str] = []
        self.capture: object = None
        self._default, self._thread = Stream(self), threading.local()
        self._blocks: dict[int, _Block] = {}
        self._pending: list[tuple[_Block, Clock]] = []

    def install(self, patches: Patches) -> None:
        methods = {"capture_begin": lambda graph: self._begin(), "capture_end": lambda graph: self._end()}
        graph = type("CUDAGraph", (), methods)
        for name, value in {
            # Classes, since modules that are imported later name them in annotations.
            "Stream": type("Stream", (), {"__new__": lambda *args, **kwargs: Stream(self)}),
            "Event": type("Event", (), {"__new__": lambda *args, **kwargs: Event(self)}),
            "current_stream": self.current_stream,
            "default_stream": lambda device=None: self._default,
            "stream": self.on,
            "device": lambda device: contextlib.nullcontext(),
            "current_device": lambda: 0,
            "set_device": lambda device: None,
            "synchronize": self.synchronize,
            "is_current_stream_capturing": lambda: self.current_stream().capture is not None,
            "CUDAGraph": graph,
        }.items():
            patches.set(torch.cuda, name, value)
        patches.set(Tensor, "record_stream", lambda tensor, stream: self.record_stream(tensor, stream))

        @patches.around(Tensor, "tolist")
        def tolist(read: Callable[[Tensor], Any], tensor: Tensor) -> Any:
            if _is_watched():
                self.launch(None, [tensor], [])
                self.current_stream().synchronize()
            return read(tensor)

    def current_stream(self, device: object = None) -> Stream:
        return getattr(self._thread, "stream", self._default)

    @contextlib.contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before

    def watching(self) -> contextlib.AbstractContextManager[Any]:
        """Inside, each operator that this thread calls is a kernel on its current stream."""
        return contextlib.nullcontext() if _is_watched() else _Operators(self)

    def launch(
        self,
        kind: str | None,
        reads: Iterable[Tensor],
        writes: Iterable[Tensor],
        run: Callable[[], Any] = int,
    ) -> Any:
        """One kernel, counted as a `kind`, whatever `run` does inside."""
        stream = self.current_stream()
        stream.clock |= self.host
        stream.clock[stream] += 1
        self.counts.update([kind] if kind else [])
        if stream.capture is not self.capture:
            self.fault("a kernel was launched on a stream outside the capture")
        with _disable_current_modes():
            for tensors, is_write in ((reads, False), (writes, True)):
                for tensor in tensors:
                    self._access(tensor, stream, is_write)
            return run()

    def _access(self, tensor: Tensor, stream: Stream, is_write: bool) -> None:
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta or not tensor.numel():
            return
        block, size = self._block_of(tensor), tensor.itemsize

        def bytes_of(stamps: np.ndarray) -> np.ndarray:
            strides = [size * stride * stamps.itemsize for stride in tensor.stride()]
            first = stamps[tensor.storage_offset() * size :]
            return np.lib.stride_tricks.as_strided(first, (*tensor.shape, size), (*strides, stamps.itemsize))

        for (other, wrote), stamps in block.stamps.items():
            if other is not stream and (wrote or is_write) and bytes_of(stamps).max() > stream.clock[other]:
                names = ("read", "write")
                self.fault(f"a {names[is_write]} is not ordered after a {names[wrote]} on another stream")
        if (stream, is_write) not in block.stamps:
            block.stamps[stream, is_write] = np.zeros(block.nbytes, np.int32)
        bytes_of(block.stamps[stream, is_write])[...] = block.uses[stream] = stream.clock[stream]

    def _block_of(self, tensor: Tensor, owner: Stream | None = None) -> _Block:
        storage = tensor.untyped_storage()
        key = storage._cdata if tensor.is_meta else storage.data_ptr()
        if key not in self._blocks:
            self._blocks[key] = _Block(storage.nbytes(), owner)
            weakref.finalize(storage, self._free, key)
            if owner is not None:
                owner.used += storage.nbytes()
                owner.peak = max(owner.peak, owner.used)
        return self._blocks[key]

    def allocated(self, tensor: Tensor) -> None:
        """It may have got any memory that its stream's pool got back."""
        stream = self.current_stream()
        if not stream.freed <= stream.clock | self.host:
            self.fault("memory was reused while another stream may still use it")
        stream.freed.clear()
        self._block_of(tensor, stream)

    def record_stream(self, tensor: Tensor, stream: Stream) -> None:
        if tensor.untyped_storage().resizable():  # The allocator ignores a storage that it did not make.
            self._block_of(tensor).recorded.add(stream)

    def _free(self, key: int) -> None:
        block = self._blocks.pop(key)
        if block.owner is not None:
            block.owner.freed |= Clock({s: tick for s, tick in block.uses.items() if s not in block.recorded})
            self._pending.append((block, Clock({stream: stream.clock[stream] for stream in block.recorded})))
            self._release()

    def _release(self) -> None:
        pending, self._pending = self._pending, []
        for block, until in pending:
            if block.owner is not None and until <= self.host:
                block.owner.used -= block.nbytes
            else:
                self._pending.append((block, until))

    def wait_on_the_host(self, clock: Clock) -> None:
        self.outside_a_capture("the host waited")
        self.counts["host waits"] += 1
        self.host |= clock
        self._release()

    def synchronize(self, device: object = None) -> None:
        self.wait_on_the_host(Clock({stream: stream.clock[stream] for stream in self.streams}))

    def _begin(self) -> None:
        self.capture = self.current_stream().capture = object()

    def _end(self) -> None:
        origin = self.current_stream()
        for stream in self.streams:
            if stream.capture is not None and stream.clock[stream] > origin.clock[stream]:
                self.fault("a stream was not joined when its capture ended")
            stream.capture = None
        self.capture = None

    def outside_a_capture(self, what: str) -> None:
        if self.capture is not None:
            self.fault(f"{what} during a capture")

    def fault(self, what: str) -> None:
        frames = [
            f for f in traceback.extract_stack() if "/torch/" not in f.filename and f.filename != __file__
        ]
        self.faults.append(f"{what}, in {' in '.join(frame.name for frame in frames[:-5:-1])}")


def _is_watched() -> bool:
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return any(isinstance(mode, _Operators) for mode in modes)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if type(leaf) in (Tensor, torch.nn.Parameter)]


class _Operators(TorchDispatchMode):
    def __init__(self, gpu: FakeGPU) -> None:
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, gpu = kwargs or {}, self._gpu
        if any(kind is not Tensor for kind in types):
            return NotImplemented  # A subclass's own operators come back here.
        result = op(*args, **kwargs)
        if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
            return result
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        written = _tensors([given.get(each.name) for each in op._schema.arguments if each.is_write])
        operands = _tensors(given)
        known = {tensor.untyped_storage()._cdata for tensor in operands}
        new = [tensor for tensor in _tensors(result) if tensor.untyped_storage()._cdata not in known]
        for tensor in filter(Tensor.numel, new):
            gpu.allocated(tensor)
        if not _tensors(result) and isinstance(result, int | float):
            gpu.launch(None, operands, [])
            gpu.current_stream().synchronize()
        elif "empty" not in op.name() and any(tensor.numel() for tensor in written + new):
            is_factory = "_like" in op.name() or "::new_" in op.name()
            gpu.launch("kernels", [] if is_factory else operands, written + new)
        return result
