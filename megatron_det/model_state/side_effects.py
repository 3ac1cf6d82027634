"""Evaluating, logging and saving must leave training where they found it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from megatron_det.compat.megatron import random_state, trackers
from megatron_det.model_state import aux_state


@contextlib.contextmanager
def undone(model: Iterable[Any] = ()) -> Iterator[None]:
    """Afterwards, put back the random streams, and the statistics that a forward pass of `model` adds to."""
    restore_streams = random_state.save()
    modules = [module for chunk in model for module in chunk.modules()]
    tensors = [buffer for module in modules for _, buffer in aux_state.persistent_buffers(module)]
    tensors += [
        tensor for module in modules for tensor in (aux_state.delayed_scaling(vars(module)) or {}).values()
    ]
    values = [tensor.clone() for tensor in tensors]
    logits = {module: module.current_max_attn_logits for module in trackers.largest_logits(model)}
    try:
        yield
    finally:
        restore_streams()
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data.copy_(value)
        for module, largest in logits.items():
            module.current_max_attn_logits = largest
