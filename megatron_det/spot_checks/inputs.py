"""Keeping a call that training made of a model chunk, and making it again on every replica."""

import copy
import dataclasses
import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import module_calls
from megatron_det.errors import InputError
from megatron_det.model_state import step_points
from megatron_det.spot_checks import messages

_SETTINGS = (type(None), enum.Enum, nn.Parameter, torch.dtype, torch.device, torch.distributed.ProcessGroup)


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy in which `change` has replaced each tensor, number and string."""
    if isinstance(value, _SETTINGS) or callable(value):
        return value
    if isinstance(value, Tensor) or type(value) in (bool, int, float, str):
        return change(value)
    if type(value) in (tuple, list, torch.Size):
        return type(value)(mapped(each, change) for each in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(each, change) for each in value)
    if isinstance(value, Mapping):
        made: Any = copy.copy(value)
        made.update({key: mapped(each, change) for key, each in value.items()})
        return made
    if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not isinstance(value, type):
        vars(made := copy.copy(value)).update(mapped(vars(value), change))
        return made
    raise InputError(
        f"--spot-check must give each replica the same arguments, and cannot copy the model's {type(value).__name__}. "
        "Pass tensors, numbers and strings, in lists, dicts or dataclasses."
    )


def _copied(leaf: Any) -> Any:
    return leaf.detach().clone().requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else leaf


class KeptCall:
    """With what the stage before had sent, so that each pipeline stage is checked by itself, with no bubble."""

    def __init__(self, chunk: Any, patches: Patches) -> None:
        self.is_due = True
        self._call: Any = None
        self._module: Any = chunk.module if is_a(chunk, "DistributedDataParallel") else chunk
        self._receivers = [each for each in self._module.modules() if "input_tensor" in vars(each)]
        patches.keep(module_calls.Surrounded(self._module, self._keep))
        for each in self._module.modules():
            if is_a(each, "LanguageModule") and hasattr(each, "build_schedule_plan"):
                # A schedule that overlaps the experts' communication calls this, with the forward pass's arguments.
                patches.set(
                    each, "build_schedule_plan", functools.partial(self._plan, each.build_schedule_plan)
                )

    @property
    def has_one(self) -> bool:
        return self._call is not None

    def _plan(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._keep(call, args, kwargs)

    def _keep(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_due and torch.is_grad_enabled() and module_calls.tensors_are_readable():
            device = "cuda" if torch.cuda.is_initialized() else "cpu"
            self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
            self._call = mapped((args, kwargs, list(map(step_points.received_by, self._receivers))), _copied)
            self.is_due = False
        return call(*args, **kwargs)

    def take_the_firsts(self, group: Any) -> None:
        """Replace the call's values with those of the group's rank 0."""
        own: list[Any] = []
        mapped(self._call, own.append)
        theirs = messages.from_the_first(
            [each.detach() if isinstance(each, Tensor) else each for each in own], group
        )
        if [isinstance(each, Tensor) for each in own] != [isinstance(each, Tensor) for each in theirs]:
            raise InputError(
                "--spot-check: the replicas call the model with other kinds of arguments. Drop the flag."
            )
        waiting = iter(theirs)

        def taken(leaf: Any) -> Any:
            new = next(waiting)
            return new.to(leaf.device).requires_grad_(leaf.requires_grad) if isinstance(leaf, Tensor) else new

        self._call = mapped(self._call, taken)

    def make(self) -> Any:
        args, kwargs, received = mapped(self._call, _copied)
        with Patches() as patches, torch.enable_grad(), torch.autocast(*self._autocast):
            patches.set(self, "is_due", False)
            for module, tensor in zip(self._receivers, received, strict=True):
                patches.set(module, "input_tensor", tensor)
            return self._module(*args, **kwargs)
