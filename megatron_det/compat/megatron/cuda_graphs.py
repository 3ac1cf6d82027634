"""What Megatron's CUDA graphs are doing. For 0.16 to 0.21."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from megatron_det.compat import stack
from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches


def are_on(config: Any) -> bool:
    return getattr(config, "cuda_graph_impl", "none") != "none"


def is_capturing() -> bool:
    """Whether it is making a layer's graph, which includes the passes that warm it up."""
    from megatron.core.transformer import cuda_graphs

    return bool(cuda_graphs.is_graph_capturing())


def make(model: Any, optimizer: Any, config: Any, args: Any) -> bool:
    """After a first step with no pipeline, in which Megatron's own were captured. Returns whether there are graphs."""
    from megatron.core.transformer import cuda_graphs

    if config.cuda_graph_impl != "transformer_engine":
        return bool(cuda_graphs._CudagraphGlobalRecord.cudagraph_created)
    helper = cuda_graphs.TECudaGraphHelper(model, config, args.seq_length, args.micro_batch_size, [optimizer])
    with Patches() as patches:
        count = args.global_batch_size // (args.micro_batch_size * args.data_parallel_size)
        patches.set(cuda_graphs, "get_num_microbatches", lambda: count)
        helper.create_cudagraphs()
    return bool(helper.graphs_created())


def capture_with_the_layers_generator(patches: Patches) -> None:
    """Megatron's own graphs are captured after the schedule, outside the tracker's fork under sequence parallelism.

    Dropout then draws from one generator in a launch's first step, and from another in its graphs: a resume diverges.
    """
    from megatron.core.transformer.cuda_graphs import _CudaGraphRunner

    def default() -> Any:
        return torch.cuda.default_generators[stack.device().index or 0]

    @patches.around(_CudaGraphRunner, "record_graph_capture")
    def record(call: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
        runner.generator_of_the_layer = default().graphsafe_get_state()
        return call(runner, *args, **kwargs)

    @patches.around(_CudaGraphRunner, "create_fwd_graph")
    def capture(call: Callable[..., Any], runner: Any, *args: Any, **kwargs: Any) -> Any:
        before = default().graphsafe_get_state()
        default().graphsafe_set_state(getattr(runner, "generator_of_the_layer", before))
        try:
            return call(runner, *args, **kwargs)
        finally:
            default().graphsafe_set_state(before)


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
