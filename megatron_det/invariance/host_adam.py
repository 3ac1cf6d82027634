"""The offloaded optimizer's update, the same wherever a shard is cut.

torch's fused Adam for the host updates the last few elements of a tensor in a scalar loop, which rounds unlike the
vector loop before it. Here those elements go through the vector loop too, in a padded copy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_det.compat.patches import Patches

_VECTOR = 64  # a multiple of every CPU's width


def install(patches: Patches) -> None:
    patches.around(torch, "_fused_adamw_")(_without_tails)


def _without_tails(update: Callable[..., None], *lists: list[Tensor], **settings: Any) -> None:
    """The lists are parameters, gradients, the moments, AMSGrad's maxima, and step counts."""
    *operands, steps = lists
    if not (steps and operands[0][0].is_cpu):
        return update(*lists, **settings)
    flat = [[tensor.view(-1) for tensor in each] for each in operands]
    bodies = [[tensor[: len(tensor) - len(tensor) % _VECTOR] for tensor in each] for each in flat]
    tails = [[tensor[len(tensor) - len(tensor) % _VECTOR :] for tensor in each] for each in flat]
    padded = [[torch.nn.functional.pad(tail, (0, _VECTOR - len(tail))) for tail in each] for each in tails]
    update(*(body + tail for body, tail in zip(bodies, padded, strict=True)), steps + steps, **settings)
    for targets, sources in zip(tails, padded, strict=True):
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source[: len(target)])
