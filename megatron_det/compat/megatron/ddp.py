"""The hooks into Megatron's DDP and schedules that layout invariance needs. They suit 0.16 to 0.21."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from megatron_det.compat.megatron.parameters import is_a
from megatron_det.compat.patches import Patches


@dataclasses.dataclass(frozen=True)
class Bucket:
    """One of DDP's gradient buckets. `floats` holds the `main_grad`s, and `totals` are views of `integers`."""

    floats: torch.Tensor
    integers: torch.Tensor
    totals: dict[torch.Tensor, torch.Tensor]
    check: Callable[[], None]
    """Megatron's check for NaN and spikes, where it is switched on."""


def reduce_integers(chunk: Any, patches: Patches) -> list[Bucket]:
    """Give each bucket an int64 buffer, which DDP then reduces in its place, overlapped or not, and unscaled."""
    found = []
    for group in chunk.bucket_groups + chunk.expert_parallel_bucket_groups:
        for bucket in group.buckets:
            floats, integers = bucket.grad_data, torch.zeros_like(bucket.grad_data, dtype=torch.int64)
            starts = {p: p.main_grad.storage_offset() - floats.storage_offset() for p in bucket.params_list}
            totals = {p: integers[start : start + p.numel()] for p, start in starts.items()}
            found.append(Bucket(floats, integers, totals, functools.partial(_check, group, floats)))
            patches.set(bucket, "grad_data", integers)
            patches.set(bucket, "gradient_scaling_factor", 1.0)
        patches.set(group, "cached_grad_buffer_shard_list", [None] * len(group.buckets))
        patches.set(group, "check_grads", lambda *args, **kwargs: None)
    return found


def _check(group: Any, floats: torch.Tensor) -> None:
    nan, large = group.ddp_config.check_for_nan_in_grad, group.ddp_config.check_for_large_grads
    if nan or large:
        stand_in = SimpleNamespace(buckets=[SimpleNamespace(grad_data=floats)])
        type(group).check_grads(stand_in, check_for_nan_or_inf=nan, check_for_large=large)


def hook_gradients(chunk: Any, take: Callable[[torch.Tensor, torch.Tensor], None], patches: Patches) -> None:
    """Call `take(parameter, gradient)` with each microbatch's gradient, and keep it out of `main_grad`."""

    @torch.no_grad()
    def hook(parameter: Any, leaf: Any) -> None:
        if leaf.grad_added_to_main_grad:
            # A fused kernel has added to the zeros in `main_grad`, and left a dummy in `grad`.
            take(parameter, parameter.main_grad)
            parameter.main_grad.zero_()
        elif leaf.grad is not None:
            take(parameter, leaf.grad)
        leaf.grad_added_to_main_grad = True  # DDP's hook comes next, and now adds nothing

    def rearm(parameter: Any, *unused: Any) -> None:
        parameter.grad_added_to_main_grad = False

    def split_tied_weight(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """On one stage, autograd would add the output layer's gradient to the embedding's in floating point."""
        weight = kwargs.get("weight")
        if weight is not None and weight in tied and torch.is_grad_enabled():
            leaf = kwargs["weight"] = weight.detach().requires_grad_()
            vars(leaf).update(vars(weight), grad_added_to_main_grad=False)
            leaf.register_post_accumulate_grad_hook(functools.partial(hook, weight))

    tied = set()
    for module in chunk.modules():
        if is_a(module, "LanguageModule") and module.pre_process and module.post_process:
            weight = module.shared_embedding_or_output_weight()
            if module.share_embeddings_and_output_weights and weight.requires_grad:
                tied.add(weight)
                patches.set(weight, "zero_out_wgrad", False)
                patches.keep(
                    module.output_layer.register_forward_pre_hook(split_tied_weight, with_kwargs=True)
                )
    for parameter in chunk.params_with_grad:
        patches.keep(parameter.register_post_accumulate_grad_hook(functools.partial(hook, parameter)))
        accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
        patches.keep(accumulator.register_hook(functools.partial(rearm, parameter)))


def scale_losses_by(microbatches: int, patches: Patches) -> None:
    """Have the schedules divide each loss by the global number of microbatches, and not by this rank's."""
    from megatron.core.pipeline_parallel import schedules

    calculate = schedules.forward_step_calc_loss
    signature = inspect.signature(calculate)

    def with_the_global_count(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.arguments["num_microbatches"] = microbatches
        return calculate(*call.args, **call.kwargs)

    patches.set(schedules, "forward_step_calc_loss", with_the_global_count)


def hook_construction(hook: Callable[[int | str], None], patches: Patches) -> None:
    """Call `hook` just before the embedding, each layer (with its global number) and the head are built.

    Constructors differ between versions and models, but each sets these attributes at those moments.
    """
    from megatron.core.transformer.module import MegatronModule

    set_attribute = MegatronModule.__setattr__

    def watching(module: Any, name: str, value: Any) -> None:
        set_attribute(module, name, value)
        if name == "layer_number" and is_a(module, "TransformerLayer"):
            hook(value)
        elif name in ("config", "decoder") and is_a(module, "LanguageModule"):
            hook("embedding" if name == "config" else "head")

    patches.set(MegatronModule, "__setattr__", watching)
