"""What ranks send in a check. While all agree, its size follows neither the model nor the number of ranks."""

import io
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.records.exchange import _device_of


def _device(group: Any = None) -> torch.device:
    return _device_of(group or dist.group.WORLD)


def _packed(value: Any, group: Any = None) -> Tensor:
    torch.save(value, file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8).to(_device(group))


def _unpacked(data: Tensor) -> Any:
    return torch.load(io.BytesIO(data.cpu().numpy().tobytes()), map_location="cpu", weights_only=True)


def _size_of(data: Tensor) -> Tensor:
    return torch.tensor([len(data)], device=data.device)


def from_the_first(value: Any, group: Any) -> Any:
    """What the group's rank 0 passes, with its tensors on the host."""
    data = _packed(value if group.rank() == 0 else None, group)
    dist.broadcast(size := _size_of(data), group=group, group_src=0)
    data = data.new_empty(int(size)) if group.rank() else data
    dist.broadcast(data, group=group, group_src=0)
    return _unpacked(data)


def around(value: Any, ring: list[int], distance: int = 1) -> Any:
    """Send `value` that far along a ring of global ranks, and return what comes from as far back."""
    at = ring.index(dist.get_rank())
    ahead, behind = ring[(at + distance) % len(ring)], ring[(at - distance) % len(ring)]

    def swapped(mine: Tensor, size: int) -> Tensor:
        theirs = mine.new_empty(size)
        for work in dist.batch_isend_irecv(
            [dist.P2POp(dist.isend, mine, ahead), dist.P2POp(dist.irecv, theirs, behind)]
        ):
            work.wait()
        return theirs

    data = _packed(value)
    return _unpacked(swapped(data, int(swapped(_size_of(data), 1))))


def is_true_anywhere(flag: bool) -> bool:
    if not dist.is_initialized():
        return flag
    dist.all_reduce(found := torch.tensor([int(flag)], device=_device()), dist.ReduceOp.MAX)
    return bool(found)
