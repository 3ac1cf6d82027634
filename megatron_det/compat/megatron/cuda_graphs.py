"""What Megatron's CUDA graphs are doing. For 0.16 to 0.21."""

from typing import Any


def are_on(config: Any) -> bool:
    return getattr(config, "cuda_graph_impl", "none") != "none"


def is_capturing() -> bool:
    """Whether it is making a layer's graph, which includes the passes that warm it up."""
    from megatron.core.transformer import cuda_graphs

    return bool(cuda_graphs.is_graph_capturing())
