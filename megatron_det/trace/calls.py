"""Tracing modules' inputs and outputs, and the gradients that come back through them."""

import collections
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import module_calls
from megatron_det.model_state import step_points
from megatron_det.trace.format import Kind, Label
from megatron_det.trace.log import NO_DIGEST, EventLog
from megatron_det.trace.rng_checksums import RngChecksums

RECEIVED = "input_tensor"
_MAX_DEPTH = 3

Named = list[tuple[str, Tensor]]


class Site:
    """A module of this rank, and the numbers of its labels."""

    def __init__(self, log: EventLog, name: str, module: nn.Module, stage: int, tp_rank: int | None) -> None:
        self.module, self.tp_rank = module, tp_rank
        self.arguments = _argument_names(getattr(type(module), "forward", None))
        # Any other module may write into its input in a way that the version counter misses.
        self.passes_tensors_on = bool(module._modules) or is_a(module, "Identity", "IdentityOp", "Dropout")
        self._log, self._sends = log, step_points.sends_its_output(module)
        self._label = Label(
            Kind.CALL,
            name,
            type=f"{type(module).__module__}.{type(module).__name__}",
            stage=stage,
            tp_rank=tp_rank,
        )
        self.label = functools.cache(self._number)

    def _number(self, kind: Kind, item: str = "", recomputed: bool = False) -> int:
        leaves = kind in (Kind.OUTPUT, Kind.OUTPUT_GRADIENT, Kind.LOSS_GRADIENT)
        crosses = self._sends if leaves else item == RECEIVED
        label = self._label._replace(
            kind=kind, item=item, recomputed=recomputed, crosses=crosses, portable=not crosses
        )
        return self._log.number(label)


class _GradientHook:
    """A tensor's first hook. It digests the gradient once, for each module that took or returned the tensor."""

    def __init__(self, calls: "Calls") -> None:
        self.calls, self.epoch = calls, calls.log.epoch
        self.roles: list[tuple[int, int]] = []
        self.hooks = 1
        """How many of the tensor's hooks are accounted for."""
        self._handle = NO_DIGEST

    def __call__(self, gradient: Tensor | None) -> None:
        if gradient is not None and self._is_live():
            log = self.calls.log
            self._handle = log.digest(gradient)
            for label, microbatch in reversed(self.roles):
                log.add(label, microbatch, self._handle)
                self.calls.backward_microbatch = microbatch

    def after_other_hooks(self, label: int, gradient: Tensor | None) -> None:
        if gradient is not None and self._is_live():
            log = self.calls.log
            before, self._handle = self._handle, log.digest(gradient)
            log.add_if_changed(label, self.calls.backward_microbatch, self._handle, before)

    def _is_live(self) -> bool:
        return self.epoch == self.calls.log.epoch and module_calls.tensors_are_readable()

    __torch_unserializable__ = True  # saving the tensor leaves it out, without a warning


class Calls:
    """Give `around` each call of a traced module. `begin` is called before each outermost one."""

    def __init__(self, log: EventLog, begin: Callable[[], None]) -> None:
        self.log, self._begin = log, begin
        self.backward_microbatch = 0
        """That of the latest gradient. Recomputation and parameters' gradients belong to it."""
        self._microbatch = 0
        self._counts: collections.Counter[Site] = collections.Counter()
        self._stack: list[Site] = []
        self._muted = False
        self._checksum_rngs, self._rng_checksums = RngChecksums(), 0
        self._seen: dict[int, tuple[weakref.ref[Tensor], int | None, int]] = {}

    @property
    def microbatch(self) -> int | None:
        """That of the call under way. None if the call is not traced."""
        if not self._stack or not module_calls.tensors_are_readable():
            return None
        return self.backward_microbatch if module_calls.in_backward() else self._microbatch

    def end_step(self) -> None:
        self._counts.clear()
        self._seen.clear()

    def around(
        self, site: Site, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._muted or not module_calls.tensors_are_readable():
            return call(*args, **kwargs)
        recomputed = module_calls.in_backward()
        outermost = not self._stack and not recomputed
        if outermost and not site.module.training and not torch.is_grad_enabled():
            with Patches() as patches:
                patches.set(self, "_muted", True)  # evaluation is no part of the step
                return call(*args, **kwargs)
        if not self._stack:
            self._seen.clear()
        if outermost:
            self._begin()
            self._microbatch = self._counts[site]
            self._counts[site] += 1

        microbatch = self.backward_microbatch if recomputed else self._microbatch
        inputs: Named = []
        _gather(zip(site.arguments, args, strict=False), inputs)
        _gather((*kwargs.items(), (RECEIVED, step_points.received_by(site.module))), inputs)
        taken = self._enter(site, inputs, microbatch, outermost, recomputed)
        self._stack.append(site)
        try:
            result = call(*args, **kwargs)
        finally:
            self._stack.pop()
        outputs: Named = []
        _gather([("output", result)], outputs)
        self._leave(site, outputs, taken, microbatch, outermost, recomputed)
        return result

    def _enter(
        self, site: Site, inputs: Named, microbatch: int, outermost: bool, recomputed: bool
    ) -> dict[_GradientHook, tuple[Tensor, tuple[int, int]]]:
        log, taken = self.log, {}
        handles, random = self._digest_all(inputs, reuse=True)
        kind, caller = Kind.DATA if outermost else Kind.INPUT, self._stack[-1] if self._stack else site
        log.add(site.label(Kind.CALL, "", recomputed), microbatch, NO_DIGEST, random)
        for (item, tensor), handle in zip(inputs, handles, strict=True):
            log.add(site.label(kind, item, recomputed), microbatch, handle, random)
            if tensor.requires_grad and torch.is_grad_enabled():
                # A recomputed region has its own copy of an input, which gets only part of the gradient.
                role = site.label(Kind.INPUT_GRADIENT, item, recomputed), microbatch
                hook = self._hook_on(tensor, caller)
                hook.roles.append(role)
                taken[hook] = tensor, role
        if module_calls.has_pre_hooks(site.module):
            for _, tensor in inputs:
                self._seen.pop(id(tensor), None)
        return taken

    def _leave(
        self,
        site: Site,
        outputs: Named,
        taken: dict[_GradientHook, tuple[Tensor, tuple[int, int]]],
        microbatch: int,
        outermost: bool,
        recomputed: bool,
    ) -> None:
        log = self.log
        reuse = site.passes_tensors_on and not module_calls.has_hooks(site.module)
        handles, random = self._digest_all(outputs, reuse)
        for hook, (tensor, _) in taken.items():
            if _first_hook(tensor) is hook:
                self._hook_on(tensor, site)
        for (item, tensor), handle in zip(outputs, handles, strict=True):
            log.add(site.label(Kind.OUTPUT, item, recomputed), microbatch, handle, random)
            if tensor.requires_grad and torch.is_grad_enabled():
                hook = self._hook_on(tensor, site)
                if hook in taken and not outermost:  # returned as it came: the module has no backward
                    hook.roles.remove(taken.pop(hook)[1])
                else:
                    kind = Kind.LOSS_GRADIENT if outermost else Kind.OUTPUT_GRADIENT
                    hook.roles.append((site.label(kind, item), microbatch))

    def _digest_all(self, tensors: Named, reuse: bool) -> tuple[list[int], int]:
        """Each tensor's handle, and the RNG checksums.

        One module's output is the next one's input, and masks reach every layer: each is read once. Only a
        tensor that is read can be the first to differ, so the generators are looked at only then.
        """
        handles, is_new = [], not self._seen
        for _, tensor in tensors:
            seen, version = self._seen.get(id(tensor)), None if tensor.is_inference() else tensor._version
            if not (reuse and seen and seen[0]() is tensor and version is not None and seen[1] == version):
                seen = self._seen[id(tensor)] = weakref.ref(tensor), version, self.log.digest(tensor)
                is_new = True
            handles.append(seen[2])
        if is_new:
            self._rng_checksums = self._checksum_rngs()
        return handles, self._rng_checksums

    def _hook_on(self, tensor: Tensor, running: Site) -> _GradientHook:
        """Our hook on the tensor. Hooks added since the last call are attributed to `running`."""
        hook = _first_hook(tensor)
        if not isinstance(hook, _GradientHook):
            module_calls.hook_first(tensor, hook := _GradientHook(self))
        elif hook.calls is not self or hook.epoch != self.log.epoch:  # a tensor that outlives its step
            hook.calls, hook.epoch, hook.roles = self, self.log.epoch, []
        if (count := len(module_calls.gradient_hooks(tensor))) > hook.hooks:
            tensor.register_hook(
                functools.partial(hook.after_other_hooks, running.label(Kind.HOOKED_GRADIENT))
            )
            hook.hooks = count + 1
        return hook


def _first_hook(tensor: Tensor) -> Any:
    return next(iter(module_calls.gradient_hooks(tensor).values()), None)


def tensors_in(value: Any) -> list[Tensor]:
    found: Named = []
    _gather([("", value)], found)
    return [tensor for _, tensor in found]


def _gather(values: Iterable[tuple[str, Any]], found: Named, depth: int = 0) -> None:
    """Add the tensors among `values`. Parameters are traced as parameters, wherever they are passed."""
    for name, value in values:
        if isinstance(value, Tensor):
            if not isinstance(value, nn.Parameter):
                found.append((name, value))
        elif value is None or depth == _MAX_DEPTH:
            continue
        elif isinstance(value, tuple | list):
            _gather(((f"{name}[{index}]", item) for index, item in enumerate(value)), found, depth + 1)
        elif isinstance(value, Mapping) or hasattr(type(value), "__dataclass_fields__"):
            if not isinstance(value, Mapping):
                value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
            items = ((f"{name}.{key}", item) for key, item in value.items() if isinstance(key, str | int))
            _gather(items, found, depth + 1)


@functools.cache
def _argument_names(forward: Any) -> tuple[str, ...]:
    """A name for each positional argument that a call may have."""
    try:
        parameters = list(inspect.signature(forward).parameters.values())[1:]
    except (TypeError, ValueError):
        parameters = []
    names = [each.name for each in parameters if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    return (*names, *(f"args[{index}]" for index in range(len(names), 64)))
