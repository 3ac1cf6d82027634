"""Reading Megatron's optimizers, whose helpers differ between versions."""

from typing import Any

import torch


def parts(optimizer: Any) -> list[Any]:
    """The optimizers in a chain (dense and expert parameters have one each), or the optimizer itself."""
    chained = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if chained is None else [part for link in chained for part in parts(link)]


def counted_parameters(part: Any) -> list[torch.Tensor]:
    """The main parameters, or shards of them, that this rank adds to a norm over `part`'s statistics group."""

    def counted(parameter: Any) -> bool:
        if getattr(parameter, "shared", False):
            return False
        is_expert = not getattr(parameter, "allreduce", True)
        tp = getattr(part, "expert_tp_group", part.tp_group) if is_expert else part.tp_group
        return getattr(parameter, "tensor_model_parallel", False) or tp.rank() == 0

    return [parameter for parameter in part.get_parameters() if counted(parameter)]
