"""The hooks into Megatron's DDP that layout invariance needs. They suit 0.16 to 0.21."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from megatron_det.compat.patches import Patches, SharedPatches
from megatron_det.errors import DeterminismError

_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class Bucket:
    """One of DDP's gradient buckets. `floats` holds the `main_grad`s, and `totals` are views of `integers`."""

    floats: torch.Tensor
    integers: torch.Tensor | None
    totals: dict[torch.Tensor, torch.Tensor]
    check: Callable[[bool], None]
    """Megatron's checks for spikes and for NaN, where they are switched on. It is told whether all is finite."""


def bucket_groups(chunk: Any) -> list[Any]:
    """DDP reduces the buckets of one of these in one call."""
    return chunk.bucket_groups + chunk.expert_parallel_bucket_groups


def replicas(group: Any, *, sharded: bool) -> Any:
    """The process group whose ranks update the same elements of these buckets, or None if each has its own."""
    if sharded:
        return getattr(group, "inter_distributed_optimizer_instance_group", None)
    return group.data_parallel_group


def reduces_in_two_stages(chunk: Any) -> bool:
    """Within each instance of the distributed optimizer, and then between them."""
    names = "num_distributed_optimizer_instances", "expert_num_distributed_optimizer_instances"
    return any((getattr(chunk.ddp_config, name, None) or 1) > 1 for name in names)


def align_gradients(chunk: Any) -> None:
    """Start each `main_grad` at a multiple of 64 elements, as DDP does for the distributed optimizer.

    cuBLASLt picks a fused layer's kernel by that alignment, which otherwise follows the stage's other parameters.
    """
    for buffer in chunk.buffers + chunk.expert_parallel_buffers:
        if chunk.ddp_config.use_distributed_optimizer or not any(
            parameter.main_grad.storage_offset() % _ALIGNMENT for parameter in buffer.params
        ):
            continue
        sizes = [[p.numel() + -p.numel() % _ALIGNMENT for p in each.params_list] for each in buffer.buckets]
        buffer.grad_data = buffer.grad_data.new_zeros(sum(map(sum, sizes)))
        parts = buffer.grad_data.split(list(map(sum, sizes)))
        for bucket, part, padded in zip(buffer.buckets, parts, sizes, strict=True):
            bucket.grad_data = part
            for parameter, place in zip(bucket.params_list, part.split(padded), strict=True):
                parameter.main_grad = (
                    place[: parameter.numel()].view(parameter.shape).copy_(parameter.main_grad)
                )


def take_buckets(group: Any, patches: Patches, *, as_integers: bool) -> list[Bucket]:
    """Have DDP sum the group's buckets unscaled and unchecked, or in their place int64 buffers of ours."""
    found = []
    for bucket in group.buckets:
        if getattr(bucket, "params_with_extra_main_grads", None):
            raise DeterminismError(
                "Layout invariance reads gradients from DDP's buckets, and some are accumulated outside them. "
                "Accumulate all gradients in fp32, with --accumulate-allreduce-grads-in-fp32."
            )
        floats, integers, totals = bucket.grad_data, None, {}
        if as_integers:
            integers = torch.zeros_like(floats, dtype=torch.int64)
            starts = {p: p.main_grad.storage_offset() - floats.storage_offset() for p in bucket.params_list}
            totals = {p: integers[start : start + p.numel()] for p, start in starts.items()}
            patches.set(bucket, "grad_data", integers)
        found.append(Bucket(floats, integers, totals, functools.partial(_check, group, floats)))
        patches.set(bucket, "gradient_scaling_factor", 1.0)
    patches.set(group.ddp_config, "average_in_collective", False)
    patches.set(group, "cached_grad_buffer_shard_list", [None] * len(group.buckets))
    patches.set(group, "check_grads", lambda *args, **kwargs: None)
    return found


def _check(group: Any, floats: torch.Tensor, finite: bool) -> None:
    nan, large = group.ddp_config.check_for_nan_in_grad and not finite, group.ddp_config.check_for_large_grads
    if nan or large:
        stand_in = SimpleNamespace(buckets=[SimpleNamespace(grad_data=floats)])
        type(group).check_grads(stand_in, check_for_nan_or_inf=nan, check_for_large=large)


def around(owner: Any, method: str, hook: Callable[[Callable[[], Any]], Any], patches: Patches) -> None:
    """Have `hook` stand in for a method of this one object. It gets a function that makes the original call."""
    original = getattr(owner, method)
    patches.set(owner, method, lambda *args, **kwargs: hook(functools.partial(original, *args, **kwargs)))


def writes(chunk: Any) -> list[int]:
    """Numbers that change whenever one of torch's operators writes to a `main_grad` of the chunk."""
    return [buffer.grad_data._version for buffer in chunk.buffers + chunk.expert_parallel_buffers]


def gathers_in_gradients(chunk: Any) -> bool:
    """Whether parameters pass through the gradient buffer during the first forward pass, which then zeroes it."""
    buckets = (bucket for group in bucket_groups(chunk) for bucket in group.buckets)
    return chunk.ddp_config.overlap_param_gather and (
        chunk.ddp_config.reuse_grad_buf_for_mxfp8_param_ag
        or any(getattr(bucket, "layerwise_params_list", None) for bucket in buckets)
    )


def replace_in_finalize(model: Sequence[Any], name: str, hook: Callable[..., None], patches: Patches) -> None:
    """For this model, have `finalize_model_grads` call `hook(original, ...)` in place of its step of that name."""
    patches.enter(_replaceable(name).used_by(hook))
    patches.set(model[0], name, hook)


@functools.cache
def _replaceable(name: str) -> SharedPatches:
    def unless_replaced(original: Any, model: Sequence[Any], *args: Any, **kwargs: Any) -> None:
        replacement = vars(model[0]).get(name)
        (functools.partial(replacement, original) if replacement else original)(model, *args, **kwargs)

    module = importlib.import_module("megatron.core.distributed.finalize_model_grads")
    return SharedPatches(lambda patches: patches.around(module, name)(unless_replaced))
