"""Megatron's settings that follow the TP size, in 0.16 to 0.21. Nothing here imports torch."""

import math
from typing import Any

_SIZES = (
    *("tensor_model_parallel_size", "tensor_parallel_num_weight_shards"),
    *("expert_tensor_parallel_size", "expert_tensor_parallel_num_weight_shards"),
)


def sizes_at(settings: object, size: int, sequence_parallel: bool) -> dict[str, Any]:
    """The fields of Megatron's arguments or config that would be others at that TP size."""
    changes = {
        **dict.fromkeys(_SIZES, size),
        "sequence_parallel": sequence_parallel,
        "tensor_parallel_num_sequence_shards": size if sequence_parallel else 1,
    }
    return {name: value for name, value in changes.items() if getattr(settings, name, None) is not None}


def padded(vocab_size: int, multiple: int) -> int:
    return math.ceil(vocab_size / multiple) * multiple
