"""CUDA graphs and streams without a GPU. A capture records calls and changes nothing, and a replay repeats them.

As on a GPU, a replay runs none of the Python between the calls, and uses the memory that the capture did.

- A wait for the device inside a capture fails, and so does a query from any thread, or an event from outside it.
- A value that the host read during the capture must be the same at each replay.
- A replay puts off a side stream's work for as long as the events allow.
"""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_det.compat.patches import Patches

_capture = None
replays = []


class CaptureError(RuntimeError):
    pass


def _outside_a_capture(what):
    if _capture is not None:
        _capture.errors.append(what)
        raise CaptureError(f"{what} during a capture")


class Event:
    def __init__(self, *args, **kwargs):
        self.after, self.capture = [], None

    def record(self, stream=None):
        self.after, self.capture = list((stream or _streams[-1]).after), _capture

    def wait(self, stream=None):
        (stream or _streams[-1]).wait_event(self)

    def query(self):
        _outside_a_capture("an event was queried")
        return True

    def synchronize(self):
        _outside_a_capture("the host waited")

    def elapsed_time(self, end):
        return 1.0


class Stream:
    cuda_stream, device = 0, torch.device("cpu")

    def __init__(self, *args, **kwargs):
        self.after = []  # the captured calls that its next one must follow

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        if event.capture is not _capture and (event.after or (event.capture is None and _capture.is_strict)):
            raise CaptureError("an event was awaited across the edge of a capture")
        self.after = [*self.after, *event.after]

    def wait_stream(self, other):
        self.after = [*self.after, *other.after]

    def synchronize(self):
        _outside_a_capture("the host waited")

    def __enter__(self):
        _streams.append(self)

    def __exit__(self, *error):
        _streams.pop()


_streams = [Stream()]


class _Call:
    def __init__(self, run, *more):
        self.run, self.after = run, [*_streams[-1].after, *more]
        self.stream = _streams[-1]
        self.stream.after = [self]
        _capture.calls.append(self)


def _aliases(tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.data, tree)


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(each.name) for each in op._schema.arguments if each.is_write]
        _capture.keep(written)
        result = op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default:
            _Call(functools.partial(result.data.copy_, result.clone()))
        elif not op.is_view and "empty" not in op.name() and torch.Tag.inplace_view not in op.tags:
            _record(op, args, kwargs, result, draws=torch.Tag.nondeterministic_seeded in op.tags)
        return result


def _record(op, args, kwargs, result, *, draws):
    generator = torch.cuda.default_generators[0].graphsafe_get_state() if draws else None
    _Call(functools.partial(_again, op, *_aliases((args, kwargs, result)), generator))


def as_one_kernel(function, *args, **kwargs):
    """For a stand-in that only returns its results, and reads values on the host that its kernel would not."""
    with _disable_current_modes():
        result = function(*args, **kwargs)
        if _capture is not None:
            _record(function, args, kwargs, result, draws=True)
    return result


def _again(op, args, kwargs, result, generator):
    if generator is not None:
        default = torch.cuda.default_generators[0]
        before = default.graphsafe_get_state()
        default.graphsafe_set_state(generator)
    for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
        if torch.is_tensor(old) and old.shape == new.shape:
            old.data_ptr() == new.data_ptr() or old.copy_(new)
        elif torch.is_tensor(old) or old != new:
            raise CaptureError(f"the host read the result of {op} during the capture")
    if generator is not None:
        default.graphsafe_set_state(before)


def launch(run, written, *after):
    """One kernel, whatever `run` does inside. Returns what a later kernel's `after` may name."""
    if _capture is None or not torch._C._len_torch_dispatch_stack():
        run()
        return None
    with _disable_current_modes():
        _capture.keep(written)
        run()
    return _Call(run, *(call for call in after if call in _capture.calls))


class CUDAGraph:
    #: Whether an event that was recorded before the capture may not be awaited in it.
    is_strict = False

    def __init__(self, *args, **kwargs):
        self.calls, self.errors, self._kept, self._generators = [], [], {}, {}

    def keep(self, tensors):
        for tensor in filter(torch.is_tensor, tree_leaves(tensors)):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._kept:
                self._kept[storage.data_ptr()] = storage, storage.clone()

    def register_generator_state(self, generator):
        self._generators[generator] = generator.get_state()

    def capture_begin(self, *args, **kwargs):
        global _capture
        _capture, self._default = self, torch.get_rng_state()
        self._recorder = _Recorder().__enter__()

    def capture_end(self):
        global _capture
        self._recorder.__exit__(None, None, None)
        _capture, self._order, seen, waiting = None, [], set(), list(_streams[-1].after)
        while waiting:  # Depth first, and a call's own stream before any that it awaits.
            if unseen := [call for call in waiting[-1].after if call not in seen]:
                waiting.append(unseen[0])
            elif (call := waiting.pop()) not in seen:
                seen.add(call)
                self._order.append(call)
        for call in self.calls:
            call.stream.after = []
        for storage, before in self._kept.values():
            if storage.nbytes():
                storage.copy_(before)
        torch.set_rng_state(self._default)
        for generator, state in self._generators.items():
            generator.set_state(state)
        if self.errors or len(seen) < len(self.calls):
            raise CaptureError(self.errors or "a side stream was not joined")

    def replay(self):
        replays.append(len(self._order))
        with torch.inference_mode():
            for call in self._order:
                call.run()

    def pool(self):
        return 0, 0

    def reset(self):
        self._order = None


@contextlib.contextmanager
def capturing(graph, pool=None, stream=None, **options):
    with stream or Stream():
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


def install():
    """For the rest of this process. Call it before the backends are registered."""
    patches = Patches()
    for name, value in {
        "Event": Event,
        "Stream": Stream,
        "graph": capturing,
        "graph_pool_handle": lambda: (0, 0),
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "device": lambda device: contextlib.nullcontext(),
        "current_stream": lambda device=None: _streams[-1],
        "synchronize": lambda device=None: _outside_a_capture("the host waited"),
        "is_current_stream_capturing": lambda: _capture is not None,
        "CUDAGraph": CUDAGraph,
    }.items():
        patches.set(torch.cuda, name, value)
    for name in ("tolist", "numpy"):

        @patches.around(torch.Tensor, name)
        def guarded(read, tensor, *args, **kwargs):
            if _capture is not None and torch._C._len_torch_dispatch_stack():
                with _disable_current_modes():
                    now, then = tensor.data, tensor.detach().clone()
                _Call(lambda: torch.equal(now, then) or _stale())
            with _disable_current_modes():
                return read(tensor, *args, **kwargs)


def _stale():
    raise CaptureError("the host read a tensor during the capture")
