"""The bytes that a GPU would hold, counted on a CPU: every live storage, less what has been put on the host.

It watches the operators and the three functions that move memory, and knows nothing of when they should be called.
"""

import contextlib
import dataclasses
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_det.compat.patches import Patches
from megatron_det.invariance.hooks.threads import Threads
from megatron_det.offloading import activations, unified_memory
from megatron_det.trainer.arguments import parse_arguments

PRODUCTS = {getattr(torch.ops.aten, name) for name in ("mm", "addmm", "addmm_", "bmm", "baddbmm")}


@dataclasses.dataclass
class Counts:
    peak: int = 0
    moved: int = 0
    """Over the bus, in either direction."""
    products_on_host: int = 0
    """Operands of matrix products that were not on the device."""


class Device:
    def __init__(self):
        self.counts, self._resident, self._is_copying_out = Counts(), 0, False
        self._sizes, self._freed, self._on_host, self._brought = {}, [], weakref.WeakSet(), {}

    def install(self, patches):
        patches.set(unified_memory, "move", self._move)
        patches.around(unified_memory, "keep_on_host")(self._keep_on_host)
        patches.around(activations, "to_host")(self._to_host)

        @patches.around(Threads, "run")
        def in_each_thread(run, threads, work, *args):
            def watched(index):
                with _Watching(self):
                    return work(index)

            return run(threads, watched, *args)

    def ran(self, operator, operands, results):
        while self._freed:
            self._resident -= self._sizes.pop(self._freed.pop(), 0)
        for tensor in (
            each for each in operands + results if type(each) in (torch.Tensor, torch.nn.Parameter)
        ):
            storage = tensor.untyped_storage()
            if not (storage.resizable() or storage in self._on_host or id(storage) in self._sizes):
                continue  # the memory that CPU ranks share
            if self._is_copying_out and id(storage) not in self._sizes:
                self._on_host.add(storage)
            if storage not in self._on_host:
                if id(storage) not in self._sizes:
                    weakref.finalize(storage, self._freed.append, id(storage))
                self._resident += storage.nbytes() - self._sizes.get(id(storage), 0)
                self._sizes[id(storage)] = storage.nbytes()
            elif not (
                operator.is_view
                or operator.overloadpacket is torch.ops.aten.set_
                or self._was_brought(tensor)
            ):
                self.counts.moved += tensor.nbytes
                self.counts.products_on_host += operator.overloadpacket in PRODUCTS
        self.counts.peak = max(self.counts.peak, self._resident + sum(self._brought.values()))

    def _was_brought(self, tensor):
        return any(
            0 <= tensor.data_ptr() - start <= size - tensor.nbytes for start, size in self._brought.items()
        )

    def _move(self, tensor, *, to_device):
        self.counts.moved += tensor.nbytes
        if to_device:
            self._brought[tensor.data_ptr()] = tensor.nbytes
        else:
            self._brought.pop(tensor.data_ptr(), None)

    def _keep_on_host(self, keep, tensor):
        self._on_host.add(storage := tensor.untyped_storage())
        self._resident -= self._sizes.pop(id(storage), 0)
        keep(tensor)

    def _to_host(self, copy, tensor):
        with Patches() as patches:
            patches.set(self, "_is_copying_out", True)
            return copy(tensor)


class _Watching(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self._device.ran(func, tree_leaves((args, kwargs)), tree_leaves(result))
        return result


def count(flags):
    """In the second step, when the optimizer has its state as it has after a load."""
    from megatron_det.trainer.trainer import Trainer

    device = Device()
    with Patches() as patches:
        device.install(patches)
        with contextlib.closing(Trainer(parse_arguments(flags.split()))) as trainer, _Watching(device):
            trainer.step()
            trainer.run.schedule(print, 1)
            device.counts = Counts()
            trainer.step()
    return device.counts
