"""Small copies between the host and a device, which the host does not wait for."""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, like: Tensor) -> Tensor:
    """`array` on `like`'s device. A copy from pageable memory may wait for the stream."""
    host = torch.from_numpy(array)
    return (host.pin_memory() if like.is_cuda else host).to(like.device, non_blocking=True)


def read_later(tensors: Sequence[Tensor]) -> Callable[[], list[list[Any]]]:
    """Start one copy from each device, on its current stream. The tensors may be overwritten afterwards.

    The result, which any thread may call, waits for those copies alone, and gives each tensor's elements.
    """
    values: dict[int, list[Any]] = {}
    waiting: dict[torch.device, dict[int, Tensor]] = collections.defaultdict(dict)
    for tensor in tensors:
        if tensor.is_cpu or type(tensor) is not Tensor:
            values[id(tensor)] = tensor.reshape(-1).tolist()
        else:
            waiting[tensor.device][id(tensor)] = tensor
    copies = [_start_copy(device, found) for device, found in waiting.items()]
    order = list(map(id, tensors))

    def finish() -> list[list[Any]]:
        for copy in copies:
            values.update(copy())
        return [values[key] for key in order]

    return finish


def _start_copy(device: torch.device, tensors: dict[int, Tensor]) -> Callable[[], dict[int, list[Any]]]:
    parts = [
        each.detach().contiguous().as_strided((each.numel(),), (1,)).view(torch.uint8)
        for each in tensors.values()
    ]
    host = (torch.cat(parts) if len(parts) > 1 else parts[0]).to("cpu", non_blocking=True)
    event = torch.accelerator.current_stream(device).record_event()
    sizes, types = list(map(len, parts)), {key: each.dtype for key, each in tensors.items()}

    def finish() -> dict[int, list[Any]]:
        event.synchronize()
        pieces = zip(types.items(), host.split(sizes), strict=True)
        return {key: piece.clone().view(dtype).tolist() for (key, dtype), piece in pieces}

    return finish
