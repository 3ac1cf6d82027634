"""Reading Megatron's optimizers, whose helpers differ between versions."""

from collections.abc import Iterator
from typing import Any

import torch

from megatron_det.compat.classes import is_a


def parts(optimizer: Any) -> list[Any]:
    """The optimizers in a chain (dense and expert parameters have one each), or the optimizer itself."""
    return [each for each in unchained(optimizer) if getattr(each, "chained_optimizers", None) is None]


def counted_parameters(part: Any) -> list[torch.Tensor]:
    """The main parameters, or shards of them, that this rank adds to a norm over `part`'s statistics group."""

    def counted(parameter: Any) -> bool:
        if getattr(parameter, "shared", False):
            return False
        is_expert = not getattr(parameter, "allreduce", True)
        tp = getattr(part, "expert_tp_group", part.tp_group) if is_expert else part.tp_group
        return getattr(parameter, "tensor_model_parallel", False) or tp.rank() == 0

    return [parameter for parameter in part.get_parameters() if counted(parameter)]


def local_values(tensor: Any) -> torch.Tensor:
    if type(tensor) is torch.Tensor and not tensor.requires_grad:
        return tensor
    if is_a(tensor, "DTensor"):
        tensor = tensor._local_tensor
    return (tensor.dequantize() if _is_quantised(tensor) else tensor).detach()


def _is_quantised(tensor: torch.Tensor) -> bool:
    return is_a(tensor, "QuantizedTensor", "Float8Tensor")


def unchained(optimizer: Any) -> Iterator[Any]:
    if isinstance(optimizer, list | tuple):
        for each in optimizer:
            yield from unchained(each)
    elif optimizer is not None:
        yield optimizer
        yield from unchained(getattr(optimizer, "chained_optimizers", None))


def inner_optimizer(optimizer: Any) -> Any:
    """The torch optimizer that holds the state. None for a chain, or for one with nothing to update."""
    if hasattr(optimizer, "chained_optimizers") or getattr(optimizer, "is_stub_optimizer", False):
        return None
    return getattr(optimizer, "optimizer", None) or getattr(optimizer, "optim", optimizer)
