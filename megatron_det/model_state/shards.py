"""The part of each parameter that this rank owns, with the optimizer's state for it.

Neither Megatron nor torch has one interface for this, so each way of sharding is read here.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat.classes import is_a
from megatron_det.compat.megatron.optimizers import _is_quantised, inner_optimizer, local_values, unchained
from megatron_det.model_state.parameters import GlobalParameter, Model, global_modules, global_parameters


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    """Elements `offset` to `offset + numel` of a flattened parameter. It may be empty.

    A rank's own shard is up to date at the end of a step, even while a parameter gather is pending.
    """

    of: GlobalParameter
    offset: int
    numel: int
    weights: Callable[[], torch.Tensor]
    """The model's values for these elements."""
    main: torch.Tensor | None = None
    """What the optimizer updates: the master weights, or else the model's. None if it updates nothing."""
    optimizer: Any = None
    """The torch optimizer that holds `main`."""
    sharding: Hashable = None
    """How the parameter is spread over ranks. None when each holds all of it."""
    coordinate: tuple[int, ...] = ()
    """The place in its mesh of a DTensor's shard that is not one run of elements. `offset` is then 0."""

    def tensors(self) -> dict[str, torch.Tensor]:
        """The current values: "param", "master" if there are master weights, and the optimizer's state."""
        found = {}
        if self.main is not None:
            for key, value in self.optimizer.state.get(self.main, {}).items():
                if isinstance(value, torch.Tensor) and key != "step":
                    found["master" if key == "master_param" else str(key)] = local_values(value)
        # Quantised weights cannot be cut at any element. They follow from the master weights.
        if _is_quantised(self.of.parameter) and self.main is not None and not _is_quantised(self.main):
            return {"master": local_values(self.main), **found}
        weights = self.weights()
        if self.main is not None and self.main.dtype != weights.dtype:
            found["master"] = local_values(self.main)
        return {"param": weights, **found}


@dataclasses.dataclass(frozen=True)
class _Update:
    main: torch.Tensor | None = None
    optimizer: Any = None
    span: tuple[int, int] | None = None
    is_copied_later: bool = False
    """Whether the model gets the main weights only as the next step begins."""


def owned_shards(model: Model, optimizer: Any = None) -> list[Shard]:
    """One shard for each of `global_parameters(model)`. `optimizer` is Megatron's, torch's, or a list."""
    for _, module in global_modules(model):
        if is_a(module, "FSDPModule"):  # a forward pass with no backward leaves the gathered parameters
            module.reshard()  # type: ignore[operator]
    optimizers = list(unchained(optimizer))
    updates = {parameter: update for each in optimizers for parameter, update in _updates(each)}
    assigns_whole_parameters = any(
        is_a(each, "LayerWiseDistributedOptimizer", "ZeroRedundancyOptimizer") for each in optimizers
    )
    made = (found for found in global_parameters(model) if not torch.nn.parameter.is_lazy(found.parameter))
    return [_shard(found, updates, assigns_whole_parameters) for found in made]


def outside_the_model(optimizer: Any, shards: list[Shard]) -> list[tuple[Any, torch.Tensor]]:
    """The parameters that a torch optimizer updates and that no shard has, each with that optimizer."""
    known = {id(each) for shard in shards for each in (shard.main, shard.of.parameter)}
    return [
        (update.optimizer, parameter)
        for each in unchained(optimizer)
        if isinstance(each, torch.optim.Optimizer)
        for parameter, update in _updates(each)
        if id(parameter) not in known
    ]


def updated_parameters(optimizer: Any) -> list[torch.Tensor]:
    """The model's parameters of which `optimizer` updates anything on this rank, or would under ZeRO."""
    found = []
    for each in unchained(optimizer):
        if isinstance(each, torch.optim.Optimizer):
            found += [parameter for group in each.param_groups for parameter in group["params"]]
        found += [parameter for parameter, _ in _updates(each)]
    return found


def replica_scope(shard: Shard) -> Hashable:
    """What ranks must share, besides the name and the elements, for their shards to be replicas.

    None when nothing says that any are: a bare module may be a replica, a stage or a hand-made shard.
    """
    if any(is_a(outer, "MegatronModule", "MegatronFSDP") for outer in (*shard.of.ancestors, shard.of.module)):
        return "megatron"
    parameter: Any = shard.of.parameter
    if is_a(parameter, "DTensor"):
        return tuple(parameter.device_mesh.mesh.flatten().tolist())
    for outer in shard.of.ancestors:
        if isinstance(outer, torch.nn.parallel.DistributedDataParallel):
            return tuple(dist.get_process_group_ranks(outer.process_group))
    return None


def _updates(optimizer: Any) -> Iterator[tuple[torch.Tensor, _Update]]:
    """The model's parameters that `optimizer` updates on this rank."""
    if (inner := inner_optimizer(optimizer)) is None:
        return

    def paired(*attributes: str) -> Iterator[tuple[Any, ...]]:
        for groups in zip(*(getattr(optimizer, name, ()) for name in attributes), strict=True):
            yield from zip(*groups, strict=True)

    if hasattr(optimizer, "model_param_gbuf_map"):
        later = optimizer.config.reuse_grad_buf_for_mxfp8_param_ag and optimizer.config.overlap_param_gather
        for parameter, *candidates in (
            *paired("model_fp32_groups", "shard_fp32_groups"),
            *paired("model_float16_groups", "shard_fp32_from_float16_groups", "shard_float16_groups"),
        ):
            # A precision-aware optimizer takes the model's shard, and keeps the master weights as state.
            main = next(candidate for candidate in candidates if candidate is not None)
            span = optimizer._get_model_param_range_map(parameter)["param"]
            yield parameter, _Update(main, inner, (span.start, span.end), later)
        return
    originals = {main: parameter for parameter, main in paired("float16_groups", "fp32_from_float16_groups")}
    for group in inner.param_groups:
        for main in group["params"]:
            yield originals.get(main, main), _Update(main, inner)


def _shard(
    found: GlobalParameter, updates: dict[torch.Tensor, _Update], assigns_whole_parameters: bool
) -> Shard:
    parameter = found.parameter
    for outer in found.ancestors:
        if is_a(outer, "MegatronFSDP"):
            return _megatron_fsdp_shard(found, outer.param_and_grad_buffer, updates)
    update = updates.get(parameter, _Update())
    if is_a(parameter, "DTensor"):
        return _dtensor_shard(found, update)

    span = update.span
    if span is None and assigns_whole_parameters and parameter.requires_grad:
        span = (0, 0 if update.main is None else parameter.numel())
    elif span is None and update.main is None:
        span = _span_in_ddp_buffer(found)
    start, stop = span or (0, parameter.numel())

    def weights() -> torch.Tensor:
        if update.is_copied_later:
            return local_values(update.main).to(parameter.dtype)
        return local_values(parameter).reshape(-1)[start:stop] if span else local_values(parameter).flatten()

    return Shard(
        found, start, stop - start, weights, update.main, update.optimizer, sharding=span and "optimizer"
    )


def _span_in_ddp_buffer(found: GlobalParameter) -> tuple[int, int] | None:
    """The elements that a distributed optimizer would give this rank: an equal part of each bucket."""
    for outer in found.ancestors:
        ddp = vars(outer)
        if "expert_parallel_buffers" not in ddp or not ddp["ddp_config"].use_distributed_optimizer:
            continue
        for buffer in (*ddp["buffers"], *ddp["expert_parallel_buffers"]):
            if found.parameter in buffer.param_index_map:
                begin, _, index = buffer.param_index_map[found.parameter]
                bucket, group = buffer.buckets[index], buffer.data_parallel_group
                size = bucket.grad_data.numel() // group.size()
                start = bucket.offset + size * group.rank() - begin
                numel = found.parameter.numel()
                return min(max(start, 0), numel), min(max(start + size, 0), numel)
    return None


def _dtensor_shard(found: GlobalParameter, update: _Update) -> Shard:
    parameter: Any = found.parameter
    mesh, local = parameter.device_mesh, parameter._local_tensor
    cuts = [
        (placement, mesh.size(axis), place)
        for axis, (placement, place) in enumerate(
            zip(parameter.placements, mesh.get_coordinate() or (), strict=False)
        )
        if not placement.is_replicate() and mesh.size(axis) > 1
    ]
    start, rows = 0, parameter.shape[0] if parameter.ndim else 1
    for _, size, place in cuts:
        most = -(-rows // size)
        start, rows = start + min(most * place, rows), min(most, max(rows - most * place, 0))
    width = math.prod(parameter.shape[1:])
    is_one_run = local.numel() == rows * width and all(
        type(placement).__name__ == "Shard" and placement.dim == 0 for placement, _, _ in cuts
    )
    return Shard(
        found,
        start * width if is_one_run else 0,
        local.numel(),
        lambda: local_values(parameter),
        update.main,
        update.optimizer,
        sharding=tuple(placement.is_replicate() for placement in parameter.placements),
        coordinate=() if is_one_run else tuple(place for _, _, place in cuts),
    )


def _megatron_fsdp_shard(found: GlobalParameter, buffers: Any, updates: dict[torch.Tensor, _Update]) -> Shard:
    """Megatron-FSDP frees the module's own storage. The values live in flat buffers, cut unevenly."""
    original = getattr(found.parameter, "orig_param", found.parameter)
    group = buffers.parameter_groups[buffers.param_to_param_group[original]]
    sharded = next(each for _, each in buffers.optimizer_named_parameters if each.orig_param is original)
    update = updates.get(sharded, _Update())
    numel = sharded._local_tensor.numel()
    model_buffer = group.model_weight_buffer
    main_buffer = group.main_weight_buffer or model_buffer
    is_whole = main_buffer is None or buffers.bucketing_policy.data_parallel_sharding_strategy == "no_shard"

    def start_in(buffer: Any) -> int:
        return 0 if is_whole else buffer._get_item_slice_in_shard(buffer.param_idx[original])[0]

    def weights() -> torch.Tensor:
        if sharded.dtype == original.dtype:
            return local_values(sharded)
        if model_buffer is None:
            return local_values(original)
        item = model_buffer.get_item(model_buffer.param_idx[original], only_shard=not is_whole)
        skip = start_in(main_buffer) - start_in(model_buffer)
        return item.reshape(-1)[skip : skip + numel]

    sharding = None if is_whole else "optimizer"
    return Shard(found, start_in(main_buffer), numel, weights, update.main, update.optimizer, sharding)
