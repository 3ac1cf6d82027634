"""The places in Megatron's language models that layout invariance hooks into. They suit 0.16 to 0.21."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches
from megatron_det.invariance.hooks import ddp
from megatron_det.model_state.parameters import SHARDS, is_wrapper

LAYERS = ("TransformerLayer", "MambaLayer")
MTP = "mtp"
_MTP_BLOCK = "MultiTokenPredictionBlock"


def roots_of(chunk: Any) -> list[Any]:
    """The model inside the chunk's wrappers: one for each tensor-parallel shard that this rank holds."""
    return list(_unwrapped(chunk)._models) if has_shards(chunk) else [_unwrapped(chunk)]


def has_shards(chunk: Any) -> bool:
    return is_a(_unwrapped(chunk), SHARDS)


def _unwrapped(chunk: Any) -> Any:
    while is_wrapper(chunk) and not is_a(chunk, SHARDS):
        chunk = next(chunk.children())
    return chunk


def hook_construction(hook: Callable[[int | str], None], patches: Patches) -> None:
    """Call `hook` just before the embedding, each layer (with its global number), MTP and the head are built.

    Constructors differ between versions and models, but each sets these attributes at those moments.
    """
    from megatron.core.transformer.module import MegatronModule

    inside_mtp = False  # whose layers count from 1 again

    @patches.around(MegatronModule, "__setattr__")
    def watching(set_attribute: Any, module: Any, name: str, value: Any) -> None:
        nonlocal inside_mtp
        set_attribute(module, name, value)
        if name == "layer_number" and is_a(module, *LAYERS) and not inside_mtp:
            hook(value)
        elif name == "config" and is_a(module, _MTP_BLOCK):
            inside_mtp = True
            hook(MTP)
        elif name in ("config", "decoder", "mtp") and is_a(module, "LanguageModule"):
            inside_mtp = False
            hook("embedding" if name == "config" else "head")


def seeded_modules(model: Sequence[Any]) -> Iterator[tuple[int | str, Any]]:
    """The modules at which a pipeline stage can begin, each with its global number or name."""
    for root, has_siblings in ((root, len(roots) > 1) for roots in map(roots_of, model) for root in roots):
        if has_siblings:
            yield "embedding", root
        yield from ((layer.layer_number, layer) for layer in root.decoder.layers)
        if is_a(block := getattr(root, "mtp", None), _MTP_BLOCK):
            yield MTP, block


def tied_weight(root: Any) -> Any:
    """The word embedding's weight in this chunk, if the output layer or MTP uses it too, and it is trained."""
    with_mtp = getattr(root, "mtp_process", False) or (root.pre_process and root.config.mtp_num_layers)
    if with_mtp or (root.share_embeddings_and_output_weights and (root.pre_process or root.post_process)):
        weight = root.shared_embedding_or_output_weight()
        return weight if weight.requires_grad else None
    return None


def keep_every_term(root: Any, weight: Any, patches: Patches) -> None:
    """A fused kernel leaves a dummy gradient. Where MTP's lookup adds a real one to it, it must be zeros."""
    patches.set(weight, "zero_out_wgrad", bool(getattr(root, "mtp_process", False)) and not root.pre_process)


def split_tied_weight(root: Any, weight: torch.Tensor, patches: Patches) -> torch.Tensor:
    """Give the output layer and MTP a `main_grad` of their own, as they have on a later stage. Returns it."""
    later: Any = weight.detach().requires_grad_()
    vars(later).update(vars(weight), main_grad=torch.zeros_like(vars(weight)["main_grad"]))
    later.zero_out_wgrad, later.grad_added_to_main_grad = bool(getattr(root, "mtp_process", False)), False

    @torch.no_grad()
    def accumulate(_: Any) -> None:  # as DDP's hook does
        if later.grad is not None and (not later.grad_added_to_main_grad or later.zero_out_wgrad):
            later.main_grad.add_(later.grad)
        later.grad = None

    def for_the_output_layer(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if kwargs.get("weight") is weight:
            later.data, kwargs["weight"] = weight.data, later

    def for_mtp(forward: Callable[[], Any]) -> Any:
        later.data = weight.data
        with Patches() as inside:
            inside.set_item(root.embedding.word_embeddings._parameters, "weight", later)
            return forward()

    later.register_post_accumulate_grad_hook(accumulate)
    patches.keep(root.output_layer.register_forward_pre_hook(for_the_output_layer, with_kwargs=True))
    if getattr(root, "mtp_process", False):
        ddp.around(root.mtp, "forward", for_mtp, patches)
    return later.main_grad
