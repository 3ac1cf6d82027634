"""What this process has already started, and so can no longer configure. Nothing here starts anything."""

import gc
import sys
from typing import Any

from megatron_det.compat.classes import alive


def nccl_communicator_exists() -> bool:
    """torch creates a group's communicator at its first collective, or at once when given `device_id`."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    for group, (backend, _) in torch.distributed.distributed_c10d._world.pg_map.items():
        if "nccl" not in backend:
            continue
        try:
            if group._get_backend(torch.device("cuda"))._is_initialized():
                return True
        except (AttributeError, RuntimeError):  # a wrapper that does not say
            return True
    return False


def blas_may_have_started() -> bool:
    """cuBLAS and rocBLAS start at the first product, which cannot precede the first GPU tensor."""
    torch: Any = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return False
    return any(torch.cuda.max_memory_reserved(index) for index in range(torch.cuda.device_count()))


def engine_attention_is_built() -> bool:
    """Transformer Engine's attention decides whether to be deterministic when it is built."""
    attention = getattr(sys.modules.get("transformer_engine.pytorch"), "DotProductAttention", None)
    return isinstance(attention, type) and bool(alive(attention))


def model_is_built_from(config: object) -> bool:
    """Whether a torch module holds `config`. Megatron's layers choose their kernels when they are built."""
    torch: Any = sys.modules.get("torch")
    return torch is not None and any(
        issubclass(type(holder), torch.nn.Module) or (type(holder) is dict and "_forward_hooks" in holder)
        for holder in gc.get_referrers(config)
    )


def process_groups() -> list[Any]:
    """Every group that this rank belongs to. torch has no public list."""
    from torch.distributed.distributed_c10d import _world

    return list(_world.pg_map)


def rendezvous_store() -> Any:
    """The default group's key-value store. torch has no public way to reach it."""
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()
