"""Noticing that a model or its optimizer is no longer made of the same things."""

import itertools
import operator
from typing import Any

import torch

from megatron_det.compat.megatron.optimizers import inner_optimizer, unchained
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import programs
from megatron_det.model_state.parameters import Model, chunks_of


class Changes:
    """A step compares identities that C code lists, and never walks the modules.

    A torch optimizer that has stopped stepping gives way to the one that now updates its parameters.
    """

    def __init__(self, model: Model, optimizer: Any, patches: Patches) -> None:
        self._model, self._given = model, optimizer
        self._successors: dict[int, Any] = {}
        self._stepped: dict[int, Any] = {}
        if any(map(_is_plain, self._optimizers())):
            programs.after_torch_steps(patches, lambda each: self._stepped.update({id(each): each}))
        self.accept()

    @property
    def optimizer(self) -> Any:
        """The optimizer that was given, or what has taken its place."""
        return self._optimizers() if self._successors else self._given

    def accept(self) -> None:
        """Take the present as what `happened` compares with."""
        modules = [module for chunk in chunks_of(self._model) for module in chunk.modules()]
        self._children = [module._modules for module in modules]
        self._parameters = [module._parameters for module in modules]
        self._objects, self._shapes = self._now()

    def happened(self) -> bool:
        self._find_successors()
        objects, shapes = self._now()
        same = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return not same or shapes != self._shapes

    def _now(self) -> tuple[list[Any], list[torch.Size]]:
        flat, values = itertools.chain.from_iterable, operator.methodcaller("values")
        parameters = [each for each in flat(map(values, self._parameters)) if each is not None]
        optimizers = [inner for each in unchained(self.optimizer) if (inner := inner_optimizer(each))]
        groups = flat(each.param_groups for each in optimizers)
        objects = [*chunks_of(self._model), *flat(map(values, self._children)), *parameters, *optimizers]
        return [*objects, *flat(group["params"] for group in groups)], [each.size() for each in parameters]

    def _optimizers(self) -> list[Any]:
        given = self._given if isinstance(self._given, list | tuple) else [self._given]
        return [self._successors.get(id(each), each) for each in given]

    def _find_successors(self) -> None:
        stepped, self._stepped = self._stepped, {}
        current = self._optimizers()
        idle = [(i, each) for i, each in enumerate(current) if _is_plain(each) and id(each) not in stepped]
        others = [new for new in stepped.values() if all(new is not each for each in current)]
        if not idle or not others:
            return
        in_model = {id(each) for chunk in chunks_of(self._model) for each in chunk.parameters()}
        for index, old in idle:
            wanted = (_updated(old) & in_model) or in_model
            for new in others:
                if new.param_groups is not old.param_groups and wanted & _updated(new):
                    given = self._given[index] if isinstance(self._given, list | tuple) else self._given
                    self._successors[id(given)] = new


def _is_plain(optimizer: Any) -> bool:
    return isinstance(optimizer, torch.optim.Optimizer) and not hasattr(optimizer, "optimizer")


def _updated(optimizer: Any) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
