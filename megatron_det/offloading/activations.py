"""What autograd has saved waits on the host for the backward pass.

`saved_tensors_hooks` would also take the weights, which come back without the attributes that Megatron and Transformer
Engine keep on them. So the hooks go on single tensors, found in the graph.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from megatron_det.compat import stack
from megatron_det.offloading.unified_memory import as_bytes

_SEEN = "megatron_det.offloading"


class Activations:
    """A whole storage moves, so its tensors keep their strides and alignment, and kernels are chosen as before."""

    def __init__(self) -> None:
        self._on_device: weakref.WeakValueDictionary[int, _Saved] = weakref.WeakValueDictionary()

    def take(self, outputs: Iterable[torch.Tensor]) -> None:
        """Take over what has been saved on the way to `outputs`."""
        nodes: list[Any] = [each.grad_fn for each in outputs]
        while nodes:
            if (node := nodes.pop()) is None or _SEEN in node.metadata:
                continue
            node.metadata[_SEEN] = True
            nodes += [earlier for earlier, _ in node.next_functions]
            for saved in _saved_by(node):
                if saved.unpack_hook is None and _is_plain(saved.data):
                    saved.register_hooks(self._pack, lambda rebuild: rebuild())

    def offload(self) -> None:
        """A storage that anything else refers to stays: it may still change, and a copy would free nothing."""
        for key, saved in list(self._on_device.items()):
            if torch._C._storage_Use_Count(key) == 1:
                del self._on_device[key]
                saved.leave()

    def _pack(self, tensor: torch.Tensor) -> Any:
        storage = tensor.untyped_storage()
        saved = self._on_device.setdefault(storage._cdata, _Saved(storage))
        if stack.gpu_in_use():
            saved.streams.add(torch.cuda.current_stream())
        return functools.partial(
            saved.view, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        )


class _Saved:
    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.streams: set[Any] = set()
        self._storage, self._device, self._is_away = storage, storage.device, False

    def leave(self) -> None:
        for stream in self.streams:
            stream.synchronize()
        self._storage, self._is_away = to_host(as_bytes(self._storage)).untyped_storage(), True

    def view(
        self, dtype: torch.dtype, offset: Any, shape: torch.Size, stride: tuple[int, ...]
    ) -> torch.Tensor:
        if self._is_away:
            self._storage = as_bytes(self._storage).to(self._device, copy=True).untyped_storage()
            self._is_away = False
        tensor = torch.empty(0, dtype=dtype, device=self._device).set_(self._storage, offset, shape, stride)
        if stack.gpu_in_use():  # another node, on another stream, may have brought it back
            tensor.record_stream(torch.cuda.current_stream())
        return tensor


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)


def _is_plain(tensor: Any) -> bool:
    """Whether a new view of its storage is as good. A scalar may be a Python number, which promotes otherwise."""
    return (
        type(tensor) is torch.Tensor
        and not vars(tensor)
        and tensor.device.type == stack.device().type
        and tensor.layout == torch.strided
        and tensor.dim() > 0
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _saved_by(node: Any) -> Iterator[Any]:
    kind: type = type(node)
    for name in _fields(kind):
        found = getattr(node, name)
        yield from found if isinstance(found, tuple) else [found]


@functools.cache
def _fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
