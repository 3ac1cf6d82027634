"""Models of one rank that have the same shard of the dense layers, or of the experts, as an earlier one.

They share its parameters, so DDP, the optimizer and the checkpoints see each once. Each accumulates gradients apart.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_det.errors import DeterminismError

Originals = tuple[int, int]
"""The first of a rank's models that has this one's dense parameters, and the first that has its experts'."""


def original_of(name: str, originals: Originals) -> int:
    return originals[".experts." in f".{name}."]


def share(model: nn.Module, originals: Originals, earlier: Sequence[nn.Module]) -> None:
    """Replace the parameters of a model that has just been built."""
    for name, module in model.named_modules(remove_duplicate=False):
        if (original := original_of(name, originals)) < len(earlier):
            module._parameters.update(earlier[original].get_submodule(name)._parameters)
            vars(module)["is_twin"] = True


def check(models: Sequence[nn.Module], originals: Sequence[Originals]) -> None:
    named = [dict(model.named_parameters()) for model in models]
    for own, its in zip(named, originals, strict=True):
        if name := next((n for n in own if named[original_of(n, its)].get(n) is not own[n]), None):
            raise DeterminismError(
                f"{name} was added or replaced after the model was built, so the ranks that this one stands for "
                "cannot share it. Run at the reference layout's CP, EP and expert TP sizes."
            )


def fill_in(state: dict[str, Any], prefix: str, originals: Sequence[Originals]) -> None:
    """Add the twins' entries to a state dict that has the originals'."""
    for key, value in list(state.items()):
        source, _, name = key.removeprefix(prefix).partition(".")
        for index, its in enumerate(originals):
            if str(original_of(name, its)) == source:
                state.setdefault(f"{prefix}{index}.{name}", value)


def other_gradients(parameter: Any) -> list[Tensor]:
    """The `main_grad` of each model after the first that runs with this parameter."""
    return vars(parameter).get("other_main_grads", [])


def add_gradients(models: Sequence[nn.Module]) -> list[list[tuple[Any, Tensor]]]:
    """Returns the parameters that each of these models shares, with its own `main_grad` for each."""
    others: dict[Any, list[Tensor]] = collections.defaultdict(list)
    found: list[list[tuple[Any, Tensor]]] = []
    parameter: Any
    for model in models:
        found.append([])
        for parameter in (each for each in model.parameters() if each.requires_grad):
            if parameter in others:
                others[parameter].append(torch.zeros_like(parameter.main_grad))
                found[-1].append((parameter, others[parameter][-1]))
            parameter.other_main_grads = others[parameter]
    return found


@contextlib.contextmanager
def accumulating_in(gradients: Sequence[tuple[Any, Tensor]]) -> Iterator[None]:
    before = [parameter.main_grad for parameter, _ in gradients]
    for parameter, gradient in gradients:
        parameter.main_grad = gradient
    try:
        yield
    finally:
        for (parameter, _), gradient in zip(gradients, before, strict=True):
            parameter.main_grad = gradient
