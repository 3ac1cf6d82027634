"""Cutting and joining tensors, for arithmetic that does not care where one ends or which comes first."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch._utils import _flatten_dense_tensors

# Below this many elements, a call costs more than a copy.
_SMALL = {"cpu": 2**15, "cuda": 2**20}


def equal_part(sizes: Sequence[int], part: int, parts: int) -> Iterator[tuple[int, int, int]]:
    """One part of tensors of these `sizes` laid end to end: each one's index, and the range of its elements."""
    total = sum(sizes)
    start, stop = total * part // parts, total * (part + 1) // parts
    for index, size in enumerate(sizes):
        if max(start, 0) < min(stop, size):
            yield index, max(start, 0), min(stop, size)
        start, stop = start - size, stop - size


def joined(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The same elements in few tensors. Neighbours in a bucket become one view, and what is still small is copied."""
    found, small = [], dict[tuple[torch.dtype, torch.device], list[torch.Tensor]]()
    for tensor in _with_neighbours(tensors):
        device = tensor.device
        if tensor.numel() >= _SMALL[device.type]:
            found.append(tensor)
        else:
            small.setdefault((tensor.dtype, device), []).append(tensor)
    return found + [_flatten_dense_tensors(each) for each in small.values()]


def _with_neighbours(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    by_storage: dict[object, list[tuple[int, int, torch.Tensor]]] = {}
    for tensor in tensors:
        if type(tensor) is torch.Tensor and tensor.is_contiguous():
            start = int(tensor.storage_offset())
            views = by_storage.setdefault((tensor.untyped_storage(), tensor.dtype), [])
            views.append((start, start + tensor.numel(), tensor))
        else:
            yield tensor
    for views in by_storage.values():
        (start, end, first), *later = sorted(views, key=lambda view: view[:2])
        for begin, stop, _ in later:
            if begin != end:
                yield first.as_strided((end - start,), (1,), start)
                start = begin
            end = stop
        yield first.as_strided((end - start,), (1,), start) if later else first
