"""Names for modules and parameters that do not depend on the parallel layout.

Megatron numbers layers from 0 on each pipeline stage and experts from 0 on each expert-parallel rank, and
each wrapper adds a level. A global name is the name in the unwrapped model on one rank. Classes are
recognised by name, so that a plain PyTorch program never imports Megatron through this module.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from megatron_det.compat.classes import is_a

Model = nn.Module | Sequence[nn.Module]

_WRAPPERS = {"DistributedDataParallel", "DataParallel", "_BaseDataParallel", "Float16Module", "MegatronFSDP"}
SHARDS = "TensorShards"
"""Our wrapper around the models of several tensor-parallel ranks."""
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_NUMBERED_BY_EXPERT = re.compile(r"(weight|bias)(\d+)")


@dataclasses.dataclass(frozen=True, eq=False)
class GlobalParameter:
    """A parameter of this rank. `name` and `tp_rank` together identify it in the whole job."""

    name: str
    parameter: nn.Parameter
    module: nn.Module
    tp_rank: int
    """The rank in the tensor-parallel group, or in the experts' own for an expert."""
    tp_size: int
    is_expert: bool
    is_copy: bool
    """A later pipeline stage's copy of an embedding. It has the name of the original."""
    ancestors: tuple[nn.Module, ...]
    """The modules around `module`, wrappers included, from the chunk inwards."""


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a module is in the whole job's model."""

    module: nn.Module
    path: tuple[str, ...] = ()
    ancestors: tuple[nn.Module, ...] = ()
    tp_rank: int = 0
    tp_size: int = 1
    is_expert: bool = False
    unnumbered_experts: Sequence[int] = ()
    """The global numbers of the local experts below, unless `path` already names one."""
    shard: int | None = None
    """The rank that it stands for, if this rank stands for several: by TP, and in lockstep then by CP and DP."""


def global_modules(model: Model) -> list[tuple[str, nn.Module]]:
    """Each module once, without wrappers. Containers such as "decoder" recur in each pipeline chunk."""
    return [
        (".".join(place.path), place.module) for place in global_places(model) if not is_wrapper(place.module)
    ]


def global_parameters(model: Model) -> list[GlobalParameter]:
    """Each parameter once, in the model's order. Under FSDP these are the sharded ones."""
    return _parameters(global_places(model))


def parameters_under(place: Place) -> dict[str, nn.Parameter]:
    """By their global names from there on."""
    return {found.name: found.parameter for found in _parameters(list(_walk(place, set())))}


def chunks_of(model: Model) -> list[nn.Module]:
    return [model] if isinstance(model, nn.Module) else list(model)


def global_places(model: Model) -> list[Place]:
    """Each module once, wrappers included."""
    chunks = chunks_of(model)
    seen: set[nn.Module] = set()
    places = [place for chunk in chunks for place in _walk(Place(chunk), seen)]
    first = next((place.shard for place in places if place.shard is not None), None)
    found = (
        _parameters([each for each in places if each.shard in (None, first) and not each.is_expert])
        if len(chunks) > 1
        else []
    )
    names = [each.name for each in found if not each.is_copy]
    if len(set(names)) == len(names):
        return places
    # These are separate models and not chunks of one: name them as a ModuleList would.
    seen.clear()
    return [place for i, chunk in enumerate(chunks) for place in _walk(Place(chunk, (str(i),)), seen)]


def is_wrapper(module: nn.Module) -> bool:
    return is_a(module, *_WRAPPERS, SHARDS) or not _WRAPPED.isdisjoint(module._modules)


def _walk(place: Place, seen: set[nn.Module]) -> Iterator[Place]:
    module = place.module
    if module in seen:
        return
    seen.add(module)
    own = vars(module)
    group = own.get("tp_group") or getattr(own.get("pg_collection"), "tp", None)
    if isinstance(group, torch.distributed.ProcessGroup):
        place = dataclasses.replace(place, tp_rank=group.rank(), tp_size=group.size())
    yield place

    children = list(module.named_children())
    numbers = _global_numbers(place, [child for _, child in children])
    for index, (name, child) in enumerate(children):
        changes: dict[str, Any] = {"path": (*place.path, str(numbers[index]) if numbers else name)}
        if name in _WRAPPED or (name == "module" and is_wrapper(module)):
            changes["path"] = place.path
        elif is_a(module, SHARDS):
            changes.update(path=place.path, shard=own["reference_ranks"][int(name)])
        elif name == "experts" and "local_expert_indices" in own:
            changes.update(is_expert=True, unnumbered_experts=own["local_expert_indices"])
        elif numbers:
            changes["unnumbered_experts"] = ()
        inner = dataclasses.replace(place, module=child, ancestors=(*place.ancestors, module), **changes)
        yield from _walk(inner, seen)


def _global_numbers(place: Place, children: list[nn.Module]) -> Sequence[int]:
    """The global index of each child, in one of Megatron's lists of layers or experts."""
    if place.path[-1:] == ("local_experts",) and len(children) == len(place.unnumbered_experts):
        return place.unnumbered_experts
    if place.path[-1:] == ("layers",) and any(is_a(outer, "MegatronModule") for outer in place.ancestors):
        numbers = [getattr(child, "layer_number", None) for child in children]
        indices = [number - 1 for number in numbers if isinstance(number, int)]
        if len(set(indices)) == len(children):
            return indices
    return ()


def _parameters(places: list[Place]) -> list[GlobalParameter]:
    found: dict[nn.Parameter, GlobalParameter] = {}
    for place in places:
        for leaf, parameter in place.module.named_parameters(recurse=False):
            if parameter not in found:
                name, is_copy = global_name(place, leaf)
                where = place.module, place.tp_rank, place.tp_size, place.is_expert
                found[parameter] = GlobalParameter(name, parameter, *where, is_copy, place.ancestors)
    return list(found.values())


def global_name(place: Place, leaf: str) -> tuple[str, bool]:
    """The name of the module's parameter or buffer `leaf`, and whether it is a later stage's copy."""
    if experts := place.unnumbered_experts:
        numbered = _NUMBERED_BY_EXPERT.fullmatch(leaf)
        if numbered and not is_a(place.module, "GroupedMLP"):
            leaf = f"{numbered[1]}{experts[int(numbered[2])]}"
        else:  # one tensor holds all of this rank's experts
            leaf = f"{leaf}[{experts[0]}:{experts[-1] + 1}]"
    name = ".".join((*place.path, leaf))

    stage = next((outer for outer in reversed(place.ancestors) if is_a(outer, "LanguageModule")), None)
    if stage is None or getattr(stage, "pre_process", True):
        return name, False
    if place.module is getattr(stage, "output_layer", None) and leaf == "weight":
        if getattr(stage, "share_embeddings_and_output_weights", False):
            return ".".join((*place.path[:-1], "embedding.word_embeddings.weight")), True
        return name, False
    return name, getattr(stage, "embedding", None) in place.ancestors
