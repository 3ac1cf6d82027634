"""Weights, gradients and the optimizer's state live on the host, and a module's own come over while it runs."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from megatron_det.compat import stack
from megatron_det.compat.megatron import optimizers
from megatron_det.compat.patches import Patches
from megatron_det.invariance.hooks.threads import Threads
from megatron_det.offloading import unified_memory
from megatron_det.offloading.activations import Activations

TOO_LATE = (
    "--offload-to-host must act before the model is built, which we see only in Megatron-LM's and Megatron-Bridge's "
    "loops. Drop it, or use the trainer's own offloading."
)


class Offloader:
    """A matrix product reads its operands many times. The update and the sums of gradients read each element once, so
    theirs never come to the device."""

    def __init__(self, model: Sequence[Any], optimizer: Any, patches: Patches) -> None:
        self._model, self._optimizer = model, optimizer
        self._activations = Activations()
        self._on_host: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._on_device: dict[int, torch.Tensor] = {}
        self._shard = threading.local()
        for module in dict.fromkeys(module for chunk in model for module in chunk.modules()):
            patches.keep(module.register_forward_pre_hook(self._before, with_kwargs=True))
            patches.keep(module.register_forward_hook(self._after, with_kwargs=True))
        patches.around(Threads, "meet")(self._meet)

    def settle(self, buffers: Iterable[torch.Tensor]) -> None:
        """Before each step, since an optimizer allocates its state late. `buffers` also belong on the host."""
        state = [*buffers]
        for chunk in self._model:
            state += _with_gradients(list(chunk.parameters()))
        for inner in filter(None, map(optimizers.inner_optimizer, optimizers.parts(self._optimizer))):
            state += tree_leaves([[group["params"] for group in inner.param_groups], [*inner.state.values()]])
        for storage in (each.untyped_storage() for each in _data_of(state)):
            if storage not in self._on_host:
                self._on_host.add(storage)
                unified_memory.keep_on_host(unified_memory.as_bytes(storage))

    def _before(self, module: torch.nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
        if weights := _weights(module, kwargs):
            self._need(weights)

    def _after(self, module: torch.nn.Module, _: Any, kwargs: dict[str, Any], result: Any) -> None:
        outputs = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.grad_fn]
        if weights := _weights(module, kwargs):
            for output in outputs:
                output.register_hook(functools.partial(self._before_backward, weights))
        self._activations.take(outputs)
        self._activations.offload()

    def _before_backward(self, weights: list[torch.Tensor], _: Any) -> None:
        self._need(_with_gradients(weights))

    def _meet(self, meet: Callable[..., Any], *args: Any) -> Any:
        """The other shards take their turns during a collective."""
        self._activations.offload()
        answer = meet(*args)
        self._need(getattr(self._shard, "needs", []))
        return answer

    def _need(self, tensors: list[torch.Tensor]) -> None:
        self._shard.needs = tensors
        wanted = {
            each.data_ptr(): each for each in _data_of(tensors) if each.untyped_storage() in self._on_host
        }
        for address in self._on_device.keys() - wanted.keys():
            unified_memory.move(self._on_device[address], to_device=False)
        for address in wanted.keys() - self._on_device.keys():
            unified_memory.move(wanted[address], to_device=True)
        self._on_device = wanted


def _weights(module: torch.nn.Module, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """A tied output layer is given its weight."""
    return [each for each in (*module.parameters(recurse=False), kwargs.get("weight")) if each is not None]


def _with_gradients(weights: list[Any]) -> list[torch.Tensor]:
    return weights + [each.main_grad for each in weights if hasattr(each, "main_grad")]


def _data_of(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors among them that have the device's memory. A quantised one holds several."""
    for each in values:
        if hasattr(each, "get_data_tensors"):
            yield from _data_of(tree_leaves(each.get_data_tensors()))
        elif isinstance(each, torch.Tensor) and each.device.type == stack.device().type and each.numel():
            yield each
