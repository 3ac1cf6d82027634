"""Joining many small tensors into few, for arithmetic that does not care where one ends."""

from collections.abc import Iterable

import torch
from torch._utils import _flatten_dense_tensors

# Below this many elements, a call costs more than a copy.
_SMALL = {"cpu": 2**15, "cuda": 2**20}


def joined(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The same elements in few tensors: the large ones as they are, and a copy of the small ones of each dtype."""
    found, small = [], dict[tuple[torch.dtype, torch.device], list[torch.Tensor]]()
    for tensor in tensors:
        device = tensor.device
        if tensor.numel() >= _SMALL[device.type]:
            found.append(tensor)
        else:
            small.setdefault((tensor.dtype, device), []).append(tensor)
    return found + [_flatten_dense_tensors(each) for each in small.values()]
