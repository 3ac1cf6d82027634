"""Megatron's settings that follow the parallel sizes, in 0.16 to 0.21. Nothing here imports torch."""

import math
from collections.abc import Sequence
from typing import Any


def sizes_at(
    settings: object,
    tp: int,
    sequence_parallel: bool,
    *,
    cp: int,
    ep: int,
    expt_tp: int,
    levels: Sequence[int] = (),
) -> dict[str, Any]:
    """The fields of Megatron's arguments or config that would be others at those sizes."""
    changes = {
        **dict.fromkeys(("tensor_model_parallel_size", "tensor_parallel_num_weight_shards"), tp),
        **dict.fromkeys(("expert_tensor_parallel_size", "expert_tensor_parallel_num_weight_shards"), expt_tp),
        "sequence_parallel": sequence_parallel,
        "tensor_parallel_num_sequence_shards": tp if sequence_parallel else 1,
        "context_parallel_size": cp,
        "expert_model_parallel_size": ep,
    }
    found = {name: value for name, value in changes.items() if getattr(settings, name, None) is not None}
    return found | ({"hierarchical_context_parallel_sizes": list(levels)} if levels else {})


def padded(vocab_size: int, multiple: int) -> int:
    return math.ceil(vocab_size / multiple) * multiple
