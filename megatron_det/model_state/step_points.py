"""Where a step keeps its gradients, and the moments at which they can be read. For 0.16 to 0.21.

Megatron has no hooks around its reduction or its optimizer, so those methods are wrapped on the instances.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches
from megatron_det.model_state.parameters import SHARDS
from megatron_det.model_state.shards import Shard, replica_scope


def place_of(chunks: Sequence[nn.Module]) -> dict[str, Any]:
    """This rank's [rank, size] on each parallel axis, and its layers. Empty for a model without Megatron's groups."""
    modules = [module for chunk in chunks for module in chunk.modules()]
    shards = [
        next(each.children()) for each in modules if is_a(each, SHARDS)
    ]  # they have the reference's TP size
    holders = [
        vars(each)["pg_collection"]
        for each in shards + modules
        if vars(each).get("pg_collection") is not None
    ]
    if not holders:
        return {}
    place: dict[str, Any] = {}
    for axis in ("dp", "pp", "tp", "cp", "ep"):
        # A model's collection may lack the data-parallel group, which its DDP wrapper then has.
        found = [getattr(holders[0], axis, None), vars(chunks[0]).get(f"{axis}_group")]
        group = next((each for each in found if isinstance(each, torch.distributed.ProcessGroup)), None)
        place[axis] = [0, 1] if group is None else [group.rank(), group.size()]
    place["layers"] = [
        each.layer_number
        for each in ([inner for shard in shards for inner in shard.modules()] or modules)
        if is_a(each, "TransformerLayer", "MambaLayer")
    ]
    if order := vars(chunks[0]).get("order_of_microbatches"):  # a replay of a reference layout has its own
        place["microbatches"] = order
    if vars(chunks[0]).get("is_in_lockstep"):  # its shards have CP and DP ranks of their own
        place["lockstep"] = True
    return place


def place_of_a_shard(place: Mapping[str, Any], shard: int | None) -> Mapping[str, Any]:
    """From `place_of`, with the CP rank and the microbatches of one of the ranks that this one stands for."""
    if shard is None or not place.get("lockstep"):
        return place
    later, cp_rank = divmod(shard // place["tp"][1], place["cp"][1])
    return {
        **place,
        "cp": [cp_rank, place["cp"][1]],
        "microbatches": [n + later for n in place["microbatches"]],
    }


def received_by(module: nn.Module) -> Any:
    """What the schedule gave this block from the stage before. It is not among the call's arguments."""
    own = vars(module)
    return own.get("input_tensor") if own.get("pre_process") is False else None


def sends_its_output(module: nn.Module) -> bool:
    return vars(module).get("post_process") is False


def microbatch_gradients(parameter: Any, gradient: Tensor | None) -> Iterator[tuple[str, Tensor]]:
    """What a backward pass has just made for `parameter`. A fused kernel leaves a dummy for autograd."""
    fused = getattr(parameter, "grad_added_to_main_grad", False) and hasattr(parameter, "main_grad")
    if fused:
        yield "main_grad", parameter.main_grad
    if gradient is not None and (not fused or getattr(parameter, "zero_out_wgrad", False)):
        yield "grad", gradient


def before_reduction(chunk: Any, see: Callable[[Tensor, Tensor], None], patches: Patches) -> None:
    """Call `see(parameter, this rank's sum)` just before Megatron's DDP reduces it, on any backend."""

    def start(group: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if group.grad_reduce_handle is None:  # else the sum is under way, and this call does nothing
            vars(group).get("complete_gradients", lambda: None)()  # layout invariance has a term to add
            for bucket in group.buckets:
                for parameter in bucket.params_list:
                    gradient = parameter.main_grad
                    if not bucket.grad_data.is_floating_point():  # layout invariance sums in an int64 buffer
                        first = gradient.storage_offset() - bucket.offset
                        gradient = bucket.grad_data[first : first + parameter.numel()]
                    see(parameter, gradient)
        return original(*args, **kwargs)

    own = vars(chunk)
    for group in (*own.get("bucket_groups", ()), *own.get("expert_parallel_bucket_groups", ())):
        patches.set(group, "start_grad_sync", functools.partial(start, group, group.start_grad_sync))


def before_call(owner: Any, method: str, action: Callable[[], None], patches: Patches) -> None:
    @patches.around(owner, method)
    def preceded(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)


def before_update(optimizer: Any, see: Callable[[Any], None], patches: Patches) -> None:
    """Call `see` as an optimizer's step begins: with torch's optimizer, or with None for Megatron's."""
    for each in optimizer if isinstance(optimizer, list | tuple) else [optimizer]:
        if isinstance(each, torch.optim.Optimizer):
            patches.keep(each.register_step_pre_hook(lambda stepping, *_: see(stepping)))
        elif each is not None:
            before_call(each, "step", functools.partial(see, None), patches)


def around_update(
    optimizer: Any, before: Callable[[], None], after: Callable[[], None], patches: Patches
) -> None:
    """Call them around each step of one optimizer, torch's or Megatron's."""
    if isinstance(optimizer, torch.optim.Optimizer):
        patches.keep(optimizer.register_step_pre_hook(lambda *_: before()))
        patches.keep(optimizer.register_step_post_hook(lambda *_: after()))
        return
    own = vars(optimizer).get("step")

    def step(*args: Any, **kwargs: Any) -> Any:
        before()
        result = (own or functools.partial(type(optimizer).step, optimizer))(
            *args, **kwargs
        )  # patched or not
        after()
        return result

    patches.set(optimizer, "step", step)


def reduced_gradient(shard: Shard) -> Tensor | None:
    """The gradient of the shard's elements. After a reduce-scatter, the rest of `main_grad` is not a sum."""
    parameter = shard.of.parameter
    if is_fully_sharded(shard):
        return (parameter if shard.main is None else shard.main).grad
    whole = getattr(parameter, "main_grad", parameter.grad)
    if whole is None or shard.numel == parameter.numel():
        return whole
    return whole.to_dense().reshape(-1)[shard.offset : shard.offset + shard.numel]


def is_fully_sharded(shard: Shard) -> bool:
    """Whether no rank keeps the whole parameter between its uses."""
    return is_a(shard.of.parameter, "DTensor") or any(
        is_a(each, "MegatronFSDP") for each in shard.of.ancestors
    )


def is_replicated_over_tp(shard: Shard) -> bool:
    """Whether every tensor-parallel rank holds the same values, as of a norm, a router or a row's bias.

    Megatron marks the parameters that it splits, but for an expert's, attention's softmax offsets, and weights
    that it did not initialise. Only a parameter of a module that never splits it counts, so a script's own
    hand-made shards raise no alarm.
    """
    module, leaf = shard.of.module, shard.of.name.rpartition(".")[2]
    original = getattr(shard.of.parameter, "orig_param", shard.of.parameter)
    if replica_scope(shard) != "megatron" or getattr(original, "tensor_model_parallel", False):
        return False
    if is_a(module, "RowParallelLinear", "TERowParallelLinear", "TERowParallelGroupedLinear"):
        return leaf.startswith("bias")
    if is_a(module, "TELinear") and not is_a(module, "TEColumnParallelLinear"):
        return not shard.of.is_expert and getattr(module, "parallel_mode", None) is None
    is_norm = type(module).__name__.endswith("Norm") or leaf.startswith("layer_norm_")
    is_position = shard.of.name.endswith(("position_embeddings.weight", "tokentype_embeddings.weight"))
    return is_norm or is_position or is_a(module, "Router") or leaf == "gate_weight"


def gathers_late(chunk: nn.Module) -> bool:
    """Whether other ranks' shards of the parameters are still one update old when a step ends."""
    return bool(getattr(vars(chunk).get("ddp_config"), "overlap_param_gather", False))
