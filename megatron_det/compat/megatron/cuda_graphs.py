"""What Megatron's CUDA graphs are doing. For 0.16 to 0.21."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches


def are_on(config: Any) -> bool:
    return getattr(config, "cuda_graph_impl", "none") != "none"


def is_capturing() -> bool:
    """Whether it is making a layer's graph, which includes the passes that warm it up."""
    from megatron.core.transformer import cuda_graphs

    return bool(cuda_graphs.is_graph_capturing())


def bypass(modules: Iterable[nn.Module], patches: Patches) -> None:
    """Run these eagerly. A pipeline's graphs share memory, and must be replayed in the order of their capture."""

    def eagerly(manager: Any, module: nn.Module, args: Any, kwargs: Any, **_: Any) -> Any:
        function = getattr(manager, "func", None)
        return function(*args, **kwargs) if function else nn.Module.__call__(module, *args, **kwargs)

    for module in modules:
        if is_a(module, "CudaGraphManager"):
            patches.set(type(module), "__call__", eagerly)
        elif hasattr(module, "_should_call_te_cudagraph"):
            patches.set(module, "_should_call_te_cudagraph", lambda *_, **__: False)
