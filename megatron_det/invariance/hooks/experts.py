"""Megatron's experts, and what its all-to-all dispatcher gives them. For 0.16 to 0.21."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat.classes import is_a
from megatron_det.compat.megatron import random_state
from megatron_det.compat.patches import Patches
from megatron_det.model_state.parameters import Place, global_modules, parameters_under


def layers(model: Sequence[Any]) -> list[Any]:
    return [module for _, module in global_modules(model) if is_a(module, "MoELayer")]


def received(layer: Any) -> torch.Tensor:
    """How many rows the experts are about to get, in their order: by local expert, TP rank and source EP rank."""
    dispatcher = layer.token_dispatcher
    shape = dispatcher.ep_size, dispatcher.tp_size, layer.config.num_moe_experts
    if dispatcher.drop_and_pad:
        counts = torch.full(shape, dispatcher.capacity)
    else:  # The dispatcher keeps these only where a rank has several experts.
        mine = dispatcher.routing_map.sum(dim=0)
        counts = mine.new_empty(shape)
        dist.all_gather(list(counts.flatten(0, 1)), mine, group=dispatcher.tp_ep_group)
    return counts.cpu()[:, :, layer.local_expert_indices].permute(2, 1, 0)


def initialise_as_one_rank(ep_rank: int, patches: Patches) -> None:
    """A rank's experts get the weights that they have at EP=1, where one stream draws all of a layer's in turn."""
    from megatron.core.transformer.moe import experts as module

    def initialise(
        own: Any, original: Callable[..., None], count: int, config: Any, *args: Any, **kwargs: Any
    ) -> None:
        everyone = object.__new__(type(own))
        original(everyone, config.num_moe_experts, config, *args, **kwargs)
        restore = random_state.save()
        original(own, count, config, *args, **kwargs)
        restore()
        weights = parameters_under(Place(everyone, unnumbered_experts=range(config.num_moe_experts)))
        mine = parameters_under(Place(own, unnumbered_experts=range(ep_rank * count, (ep_rank + 1) * count)))
        for name, parameter in mine.items():
            parameter.data.copy_(weights[name])

    for kind in (module.SequentialMLP, module.TEGroupedMLP):
        patches.set(kind, "__init__", functools.partialmethod(initialise, kind.__init__))


def send_tokens_to_their_experts(patches: Patches) -> None:
    """Build the all-to-all dispatcher for the all-gather one. At EP=1 without expert TP they compute the same."""
    from megatron.core.transformer.moe import moe_layer

    patches.set(moe_layer, "MoEAllGatherTokenDispatcher", moe_layer.MoEAlltoAllTokenDispatcher)
