"""The moments before and after a layer's forward pass, also where Megatron runs none of torch's module hooks.

It runs none when it replays a layer's CUDA graph, or overlaps expert communication. For 0.16 to 0.21.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from megatron_det.compat.classes import is_a
from megatron_det.compat.megatron import cuda_graphs
from megatron_det.compat.patches import Patches
from megatron_det.invariance.hooks.language_models import MTP

Places = Mapping[Any, int | str]


def before(places: Places, config: Any, hook: Callable[[int | str, Any], None], patches: Patches) -> None:
    """`hook` gets the module's place and the module."""

    def first(call: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        if module in places and not cuda_graphs.is_capturing():
            hook(places[module], module)
        return call(module, *args, **kwargs)

    if cuda_graphs.are_on(config):
        for kind in set(map(type, places)):
            patches.around(kind, "__call__")(first)
    else:
        for module in places:
            patches.keep(module.register_forward_pre_hook(lambda module, _: hook(places[module], module)))
    if config.overlap_moe_expert_parallel_comm:
        from megatron.core.models.common.model_chunk_schedule_plan import TransformerLayerSchedulePlan

        @patches.around(TransformerLayerSchedulePlan, "run")
        def planned(run: Callable[..., Any], f_layer: Any, *args: Any, **kwargs: Any) -> Any:
            if f_layer is not None:
                layer = f_layer.layer
                hook(MTP if is_a(layer, "MultiTokenPredictionLayer") else places[layer], layer)
            return run(f_layer, *args, **kwargs)


def after(places: Places, hook: Callable[[int | str, torch.Tensor], None], patches: Patches) -> None:
    """`hook` gets the module's place and the hidden states that it returned."""

    def then(call: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
        output = call(module, *args, **kwargs)
        if module in places and not cuda_graphs.is_capturing():
            hook(places[module], output[0] if isinstance(output, tuple) else output)
        return output

    for kind in set(map(type, places)):
        patches.around(kind, "__call__")(then)
