"""What a model and its optimizer were really built with: their configs and their process groups."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from megatron_det.compat.classes import is_a
from megatron_det.compat.megatron.optimizers import unchained

# Megatron's gloo groups carry checkpoints, and its pipeline group sends activations. Neither adds anything.
_NO_SUMS = ("pp", "pp_group")
_WRAPPERS = ("_BaseDataParallel", "Float16Module")


def model_configs(modules: Sequence[nn.Module]) -> list[Any]:
    """Each once. Megatron gives some modules a changed copy."""
    held = (vars(module).get("config") for module in modules)
    return list({id(config): config for config in held if is_a(config, "ModelParallelConfig")}.values())


def other_configs(modules: Sequence[nn.Module], optimizer: Any) -> list[Any]:
    held = [vars(module).get("ddp_config") for module in modules]
    held += [vars(each).get("config") for each in unchained(optimizer)]
    return [config for config in held if is_a(config, "DistributedDataParallelConfig", "OptimizerConfig")]


def configs(chunks: Sequence[nn.Module], optimizer: Any) -> list[Any]:
    """The model's own, then those of DDP and of the optimizer."""
    return [*model_configs(list(chunks[0].modules()))[:1], *other_configs(chunks, optimizer)]


def is_in_memory(chunks: Sequence[nn.Module]) -> bool:
    """A trainer that moves a model to the host frees its parameters' storage, and keeps their shapes."""
    plain = (each for chunk in chunks for each in chunk.parameters() if type(each) is nn.Parameter)
    return all(each.untyped_storage().nbytes() or not each.numel() for each in plain)


def without_the_mode(modules: Sequence[nn.Module]) -> nn.Module | None:
    """The outermost of Megatron's modules whose config, or own copy of the flag, has deterministic mode off."""
    for module in modules:
        own = vars(module)
        has_config = is_a(own.get("config"), "ModelParallelConfig") and not is_a(module, *_WRAPPERS)
        if has_config and not own["config"].deterministic_mode:
            return module
        if type(module).__module__.startswith("megatron.") and own.get("deterministic_mode") is False:
            return module
    return None


def summing_groups(modules: Sequence[nn.Module], optimizer: Any) -> Iterator[tuple[str, dist.ProcessGroup]]:
    """The groups of more than one rank that they hold, each with a phrase for where it was found."""
    holders = [(type(each).__name__, vars(each)) for each in (*modules, *unchained(optimizer))]
    seen: set[int] = set()
    for owner, own in holders:
        for place, group in _groups_in(owner, own, seen):
            if group.size() > 1:
                yield place, group


def _groups_in(owner: str, own: Mapping[str, Any], seen: set[int]) -> Iterator[tuple[str, dist.ProcessGroup]]:
    for name, value in own.items():
        if name in _NO_SUMS or "gloo" in name:
            continue
        if isinstance(value, dist.ProcessGroup):
            yield f"{owner}.{name}", value
        elif name in ("pg_collection", "buffers", "expert_parallel_buffers", "token_dispatcher") and value:
            for inner in value if isinstance(value, list) else [value]:
                if id(inner) not in seen and hasattr(inner, "__dict__"):
                    seen.add(id(inner))
                    yield from _groups_in(f"{owner}.{name}", vars(inner), seen)
    for leaf, parameter in own.get("_parameters", {}).items():
        if is_a(parameter, "DTensor") and id(mesh := parameter.device_mesh) not in seen:
            seen.add(id(mesh))
            yield from ((f"The device mesh of {leaf}", group) for group in mesh.get_all_groups())
