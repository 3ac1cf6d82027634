"""Finding a program's model and optimizers among the objects of its process."""

import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from megatron_det.compat import classes
from megatron_det.compat.megatron.optimizers import inner_optimizer, unchained
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import programs
from megatron_det.model_state.shards import updated_parameters


def before_training(
    begin: Callable[[list[nn.Module], list[Any]], None], has_a_trainer: Callable[[], bool], patches: Patches
) -> None:
    """Call `begin` with what `find` gives, before the first forward pass that trains, unless a trainer has the run."""
    made: list[weakref.ref[Any]] = []
    has_begun = False

    def before_a_call(module: nn.Module) -> None:
        nonlocal has_begun
        is_due = made and not (has_begun or has_a_trainer()) and torch.is_grad_enabled()
        if is_due and any(each.requires_grad for each in module.parameters()):
            model, optimizers = find([each for reference in made if (each := reference()) is not None])
            if has_begun := bool(model and optimizers):
                begin(model, optimizers)

    programs.after_construction(patches, torch.optim.Optimizer, lambda new: made.append(weakref.ref(new)))
    programs.before_module_calls(patches, before_a_call)


def find(made: Sequence[Any]) -> tuple[list[nn.Module], list[Any]]:
    """The outermost modules that are trained, and the outermost optimizers.

    `made` are the torch optimizers, oldest first. Both lists follow that order, so they are the same in each run.
    """
    gc.collect()  # so that no run finds a wrapper that another has already freed
    model, optimizers = _look(made)
    if not model and gc.get_freeze_count():  # the program had called gc.freeze before it attached
        gc.unfreeze()
        model, optimizers = _look(made)
        gc.freeze()
    return model, optimizers


def pairs(made: Sequence[Any]) -> list[tuple[list[nn.Module], Any]]:
    """Each outermost optimizer that updates one of Megatron's models, after that model's chunks."""
    model, optimizers = find(made)
    model = [chunk for chunk in model if classes.is_a(chunk, "MegatronModule")]
    found = []
    for optimizer in optimizers:
        # A distributed optimizer may update nothing of a chunk on this rank.
        held = {
            id(chunk) for link in unchained(optimizer) for chunk in getattr(link, "model_chunks", None) or ()
        }
        held |= set(map(id, updated_parameters(optimizer)))
        if chunks := [chunk for chunk in model if held & set(map(id, (chunk, *chunk.parameters())))]:
            found.append((chunks, optimizer))
    return found


def is_part_of(part: Any, optimizer: Any) -> bool:
    return any(part is link or part is inner_optimizer(link) for link in unchained(optimizer))


def _look(made: Sequence[Any]) -> tuple[list[nn.Module], list[Any]]:
    from megatron.core.optimizer.optimizer import MegatronOptimizer

    alive = classes.alive(nn.Module, MegatronOptimizer)
    optimizers = _outermost([each for each in alive if not isinstance(each, nn.Module)], made)
    turns = {id(each): turn for turn, each in enumerate(updated_parameters(optimizers))}
    return _roots([each for each in alive if isinstance(each, nn.Module)], turns), optimizers


def _outermost(megatrons: Sequence[Any], made: Sequence[Any]) -> list[Any]:
    def parts(optimizer: Any) -> set[int]:
        links = list(unchained(optimizer))
        return {id(each) for link in links for each in (link, inner_optimizer(link))} - {id(None)}

    ages = {id(each): age for age, each in enumerate(made)}
    everything = [*megatrons, *made]
    inside = {part for each in everything for part in parts(each) - {id(each)}}
    found = [each for each in everything if id(each) not in inside]
    return sorted(found, key=lambda each: min(ages.get(part, len(ages)) for part in parts(each)))


def _roots(modules: Sequence[nn.Module], turns: dict[int, int]) -> list[nn.Module]:
    built = [each for each in modules if "_modules" in vars(each)]
    children = {id(child) for each in built for child in each._modules.values()}
    held = [
        (each, {turns[id(p)] for p in each.parameters() if id(p) in turns})
        for each in built
        if id(each) not in children
    ]
    # A distributed optimizer may leave a rank nothing to update in one of its chunks.
    held = [(each, its) for each, its in held if its or classes.is_a(each, "_BaseDataParallel")]
    held.sort(key=lambda pair: (-len(pair[1]), -len(list(pair[0].modules())), type(pair[0]).__name__))
    chosen, covered = [], set[int]()
    for module, its in held:
        if not its or its - covered:
            stages = (vars(each).get("vp_stage") for each in module.modules())
            chosen.append((next((each for each in stages if each), 0), min(its, default=0), module))
            covered |= its
    return [module for *_, module in sorted(chosen, key=lambda each: each[:2])]
