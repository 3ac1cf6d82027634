"""Counting a step's kernels and host waits on a CPU, while the record's code takes the path that a GPU takes.

Every tensor counts as the device's, unless it was made with no device or with "cpu", or from such tensors alone.
"""

import contextlib
import ctypes
import dataclasses
import importlib.machinery
import importlib.util
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_det import numerics
from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.cpu.devices import called_from
from megatron_det.numerics import digest

_ASK_FOR_A_GPU = "megatron_det.runtime.run", "megatron_det.trainer.trainer"
_ASK_OF_TENSORS = "megatron_det.records.", "megatron_det.numerics.digest", "megatron_det.numerics.transfers"
_KERNELS = "megatron_det.numerics.digest_triton"
_HOST = torch.device("cpu")  # the `device` of a tensor on the host, which its identity tells from the others
_FACTORIES = {"tensor", "as_tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "randint"}
_DEPENDS_ON_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclasses.dataclass
class Counts:
    kernels: int = 0
    """Operators on the device, apart from views and allocations; copies to and from it; and Triton launches."""
    host_waits: int = 0
    """`item`, `tolist`, `synchronize`, blocking copies, and operators whose result's shape follows the values."""


class CountedDevice(Patches):
    """Inside its `with` block, `counts` has the work of the thread that entered it. It needs the CPU layer."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()
        self.last_copy: Tensor | None = None
        self.is_copying = False
        self._on_the_host: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pinned: weakref.WeakSet[Any] = weakref.WeakSet()

    def __enter__(self) -> Self:
        self._thread, stream = threading.current_thread(), _Stream(self)
        real = stack.gpu_in_use
        self.set(stack, "gpu_in_use", lambda: called_from(_ASK_FOR_A_GPU) or real())
        self.set(Tensor, "is_cuda", property(lambda each: called_from(_ASK_OF_TENSORS) and self.has(each)))
        self.set(
            Tensor, "is_cpu", property(lambda each: not (called_from(_ASK_OF_TENSORS) and self.has(each)))
        )
        self.set(Tensor, "pin_memory", lambda each: self._pin(each))
        self.set(Tensor, "cuda", lambda each, *_, **options: each.to(stack.device(), **options))
        self.set(torch.accelerator, "current_stream", lambda device=None: stream)
        for name in ("from_numpy", "frombuffer"):
            self.around(torch, name)(lambda make, *args, **kwargs: self.to_the_host(make(*args, **kwargs)))
        for owner in (torch.cuda, torch.cuda.Stream, torch.cuda.Event):
            self.set(owner, "synchronize", lambda *_: self.wait())
        self.set(digest, "has_triton", lambda: True)
        self.set(digest, "_kernel_for", digest._kernel_for.__wrapped__)
        self.set_item(sys.modules, _KERNELS, self._module_of_the_kernels())
        self.enter(_Calls(self))
        self.enter(_Operators(self))
        return self

    def count(self, step: Callable[[], object]) -> Counts:
        self.counts = Counts()
        step()
        return dataclasses.replace(self.counts)

    def has(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() not in self._on_the_host

    def to_the_host(self, tensor: Tensor) -> Tensor:
        self._on_the_host.add(tensor.untyped_storage())
        return tensor

    def wait(self) -> None:
        self.counts.host_waits += threading.current_thread() is self._thread

    def moved(self, tensor: Tensor, *, to_the_host: bool, non_blocking: bool) -> Tensor:
        """A copy from pageable memory counts as blocking, since it may be."""
        with self.copying():
            copy = tensor.clone()
        self.counts.kernels += 1
        if not (non_blocking and (to_the_host or tensor.untyped_storage() in self._pinned)):
            self.wait()
        self.last_copy = self.to_the_host(copy) if to_the_host else None
        return copy

    @contextlib.contextmanager
    def copying(self) -> Iterator[None]:
        with Patches() as patches:
            patches.set(self, "is_copying", True)
            yield

    def _module_of_the_kernels(self) -> Any:
        """The real one, with a `_Launch` for each kernel, so that Triton need not be installed."""
        spec: Any = importlib.machinery.PathFinder.find_spec(_KERNELS, numerics.__path__)
        module: Any = importlib.util.module_from_spec(spec)
        triton = mock.MagicMock(cdiv=lambda count, each: -(-count // each))
        with Patches() as patches:
            for name in ("triton", "triton.language"):
                patches.set_item(sys.modules, name, triton)
            spec.loader.exec_module(module)
        module._digest_kernel = _Launch(self, _digest_one)
        module._digest_many_kernel = _Launch(self, _digest_many)
        return module

    def _pin(self, tensor: Tensor) -> Tensor:
        self._pinned.add(tensor.untyped_storage())
        return tensor


def _is_the_host(place: object) -> bool:
    return place is _HOST or (isinstance(place, str) and place == "cpu")


class _Calls(TorchFunctionMode):
    """What torch's dispatcher does not see on a CPU: where a tensor is made, and its moves."""

    def __init__(self, device: CountedDevice) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device, name, options = self._device, getattr(function, "__name__", ""), kwargs or {}
        if name in _FACTORIES and not (args and isinstance(args[0], Tensor)):
            if _is_the_host(options.get("device") or "cpu"):
                with device.copying():
                    return device.to_the_host(function(*args, **options))
            if name.endswith("tensor"):
                device.counts.kernels += 1
                device.wait()
        result = function(*args, **options)
        if name == "__get__" and isinstance(result, torch.device) and not device.has(args[0]):
            return _HOST
        if name in ("tolist", "numpy") and device.has(args[0]):
            device.wait()
        elif name in ("to", "cpu"):
            places = [
                each for each in (*args[1:], options.get("device")) if isinstance(each, str | torch.device)
            ]
            to_the_host = name == "cpu" or any(map(_is_the_host, places))
            if (places or to_the_host) and to_the_host == device.has(args[0]):
                return device.moved(
                    result, to_the_host=to_the_host, non_blocking=options.get("non_blocking", False)
                )
        return result


class _Operators(TorchDispatchMode):
    def __init__(self, device: CountedDevice) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        device, result = self._device, operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        if device.is_copying or operator.is_view or operator.namespace == "profiler":
            return result
        places = [device.has(each) for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if places and not any(places):
            for each in tree_leaves(result):
                if isinstance(each, Tensor):
                    device.to_the_host(each)
        elif "empty" not in name and name != "_unsafe_view":
            device.counts.kernels += 1
            is_blocking_copy = name == "copy_" and not all(places) and not any(args[2:])
            is_by_place = name == "index" and all(i is None or i.dtype != torch.bool for i in args[1])
            if is_blocking_copy or (_DEPENDS_ON_VALUES.intersection(operator.tags) and not is_by_place):
                device.wait()
        return result


class _Stream:
    device = torch.device("cpu")

    def __init__(self, owner: CountedDevice) -> None:
        self._owner = owner

    def record_event(self) -> "Event":
        return Event(self._owner)


class Event:
    """The last copy to the host holds other bytes until this has been waited for."""

    def __init__(self, owner: CountedDevice) -> None:
        assert owner.last_copy is not None
        self._owner, self._copy = owner, owner.last_copy
        self._bytes = _memory(self._copy.data_ptr(), self._copy.nbytes, 1)
        self._arriving = self._bytes.copy()
        self._bytes[:] = ~self._arriving

    def synchronize(self) -> None:
        self._owner.wait()
        self._bytes[:] = self._arriving


class _Launch:
    """In place of a Triton kernel: one launch, whose result the host computes."""

    def __init__(self, device: CountedDevice, compute: Callable[..., None]) -> None:
        self._device, self._compute = device, compute

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        self._device.counts.kernels += 1
        return self._compute


def _digest_one(
    words: Tensor, _: Any, __: Any, out: Tensor, first: int, count: int, slot: int, **___: Any
) -> None:
    _add(out, slot, _memory(words.data_ptr(), count, words.itemsize), first)


def _digest_many(like: Tensor, blocks: Tensor, _: Any, __: Any, out: Tensor, **___: Any) -> None:
    rows = _memory(blocks.data_ptr(), blocks.numel(), 8).reshape(-1, 5).tolist()
    for address, first, count, _, slot in {row[4]: row for row in rows}.values():
        _add(out, slot, _memory(address, count, like.itemsize), first)


def _add(out: Tensor, slot: int, words: np.ndarray, first: int) -> None:
    sums = _memory(out.data_ptr(), out.numel(), 8).view(np.uint64)
    sums[slot] = (int(sums[slot]) + digest._on_host(words, first)) & digest.MASK


def _memory(address: int, count: int, size: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * (count * size)).from_address(address)), f"i{size}")
