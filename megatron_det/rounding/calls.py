"""Sketching what each module takes and returns, and the gradients of both."""

import collections
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import module_calls
from megatron_det.model_state import step_points
from megatron_det.model_state.parameters import Model, Place, chunks_of, global_places, is_wrapper
from megatron_det.rounding.activations import Located, Microbatch
from megatron_det.rounding.events import Key, Kind
from megatron_det.rounding.sketches import Log, Noise, epsilon_of
from megatron_det.trace.calls import tensors_in

_FOR_THE_LOSS = ("labels", "loss_mask")
_QUANTISED = {"fp8": 2.0**-3, "fp4": 2.0**-1}
"""One unit in their last place. A shard has its own scale, and so rounds every element anew."""


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    place: Place
    stage: int

    @functools.cached_property
    def name(self) -> str:
        return ".".join(self.place.path)

    @functools.cached_property
    def is_sketched(self) -> bool:
        """An expert's rows follow the routing, and the inside of attention follows its kernel."""
        return not self.place.is_expert and "core_attention" not in self.place.path[:-1]


@dataclasses.dataclass
class _Pass:
    microbatch: Microbatch
    calls: collections.Counter[Any] = dataclasses.field(default_factory=collections.Counter)


@dataclasses.dataclass
class _Thread:
    """Tensor-parallel shards of one rank take turns in the middle of their calls, so each has its own."""

    stack: list[tuple[Site, str]] = dataclasses.field(default_factory=list)
    forward: _Pass | None = None
    backward: _Pass | None = None
    """That of the latest gradient. A recomputation belongs to it."""
    is_muted: bool = False

    @property
    def current(self) -> _Pass | None:
        return self.backward if module_calls.in_backward() else self.forward


class Calls:
    """`begin` is called before each outermost call that trains. With `noise`, every result is perturbed."""

    def __init__(
        self, model: Model, axes: Mapping[str, Any], log: Log, noise: Noise | None, begin: Callable[[], None]
    ) -> None:
        self._chunks, self._axes, self._log, self._noise, self._begin = (
            chunks_of(model),
            axes,
            log,
            noise,
            begin,
        )
        stage, stages = axes.get("pp", (0, 1))
        self.stages = {m: i * stages + stage for i, chunk in enumerate(self._chunks) for m in chunk.modules()}
        self.sites = [
            Site(place, self.stages[place.module] if "pp" in axes else 0)
            for place in global_places(model)
            if not (is_wrapper(place.module) or is_a(place.module, "Identity", "IdentityOp", "Dropout"))
        ]
        configs = [vars(site.place.module).get("config") for site in self.sites]
        used = (
            size for name, size in _QUANTISED.items() if any(getattr(each, name, None) for each in configs)
        )
        self.epsilon, self.microbatch_size = max(used, default=0.0), 0
        self._threads = collections.defaultdict[int | None, _Thread](_Thread)
        self._perturbed = weakref.WeakValueDictionary[int, Tensor]()
        self._passes: collections.Counter[tuple[int, Site]] = collections.Counter()

    def attach(self, patches: Patches) -> None:
        compiled = {k: v for chunk in self._chunks for k, v in module_calls.compiled_wrappers(chunk).items()}
        for site in self.sites:
            module = compiled.get(site.place.module, site.place.module)
            patches.keep(module_calls.Surrounded(module, functools.partial(self._around, site)))

    def within(self, site: Site, tensor: Tensor, item: str) -> tuple[Key, Located] | None:
        """For a tensor inside the call of `site` that is under way: sketch it, and say which and where it is."""
        thread = self._threads[site.place.shard]
        if not (thread.stack and thread.stack[-1][0] is site and thread.current):
            return None
        key = Key(self._log.step, Kind.OUTPUT, site.name, item + thread.stack[-1][1])
        where = thread.current.microbatch.locate(tensor, site.place, is_input=False)
        if not module_calls.in_backward():
            self._add(key, site, site.name, where, tensor)
        return key, where

    def _around(
        self, site: Site, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        thread, module = self._threads[site.place.shard], site.place.module
        if thread.is_muted or not module_calls.tensors_are_readable():
            return call(*args, **kwargs)
        is_repeated = module_calls.in_backward()
        if not (thread.stack or is_repeated):
            if not module.training and not torch.is_grad_enabled():  # evaluation is no part of the step
                with Patches() as patches:
                    patches.set(thread, "is_muted", True)
                    return call(*args, **kwargs)
            self._begin()
            thread.forward = self._new_pass(site, args, kwargs)
        if (this := thread.current) is None:
            return call(*args, **kwargs)
        this.calls[site, is_repeated] += 1
        again = f", call {count}" if (count := this.calls[site, is_repeated]) > 1 else ""
        caller = thread.stack[-1][0].name if thread.stack else site.name.rpartition(".")[0]

        def see(tensor: Tensor, kind: Kind, number: int) -> None:
            is_input, item = kind == Kind.INPUT, f"{kind.name.lower()} {number}".removesuffix(" 0") + again
            key, locate = Key(self._log.step, kind, site.name, item), this.microbatch.locate
            maker, user = (caller, site.name) if is_input else (site.name, caller)
            if not is_repeated:
                self._add(key, site, maker, locate(tensor, site.place, is_input=is_input), tensor)

            def see_the_gradient(gradient: Tensor | None) -> None:
                thread.backward = this
                if _is_readable(gradient) and module_calls.tensors_are_readable():
                    its = key._replace(kind=Kind.INPUT_GRADIENT if is_input else Kind.OUTPUT_GRADIENT)
                    self._add(its, site, user, locate(gradient, site.place, is_input=is_input), gradient)

            if tensor.requires_grad and torch.is_grad_enabled():
                module_calls.hook_first(tensor, see_the_gradient)  # an outer module's comes before an inner's

        given = tensors_in((args, kwargs))
        if site.is_sketched and vars(module).get("pre_process") is not False and torch.is_grad_enabled():
            # A view gets this module's part of the gradient, without that of the tensor's other users.
            views = {
                id(each): each.view_as(each) for each in (*args, *kwargs.values()) if _has_a_gradient(each)
            }
            args = tuple(views.get(id(each), each) for each in args)
            kwargs = {name: views.get(id(each), each) for name, each in kwargs.items()}
            for number, view in enumerate(views.values()):
                see(view, Kind.INPUT, number)
        thread.stack.append((site, again))
        try:
            result = call(*args, **kwargs)
        finally:
            thread.stack.pop()
        outputs = [each for each in tensors_in(result) if _is_readable(each) and each.is_floating_point()]
        for number, output in enumerate(outputs):
            if self._noise:
                self._perturb(output, module, given)
            if output.requires_grad:
                self.epsilon = max(self.epsilon, epsilon_of(output))
            if site.is_sketched and not step_points.sends_its_output(module):
                see(output, Kind.OUTPUT, number)
            elif output.requires_grad and not thread.stack:
                output.register_hook(lambda _: setattr(thread, "backward", this))
        return result

    def _new_pass(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Pass:
        module, own = site.place.module, vars(site.place.module)
        names = [*inspect.signature(module.forward).parameters, *map(str, range(len(args)))]
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        received = [step_points.received_by(each) for each in module.children()]
        number = self._passes[self._log.step, site]
        self._passes[self._log.step, site] += 1
        axes = step_points.place_of_a_shard(self._axes, site.place.shard)
        microbatch = Microbatch(number, axes, next(iter(tensors_in([received, named])), None), site.place)
        self.microbatch_size = microbatch.size
        for name, value in named.items():
            is_for_here = own.get("post_process" if name in _FOR_THE_LOSS else "pre_process") is not False
            is_data = _is_readable(value) and not value.requires_grad
            if is_for_here and is_data and (value.ndim == 2 or "pp" not in self._axes):
                where = microbatch.locate(value, site.place, is_input=True)
                self._add(Key(self._log.step, Kind.DATA, site.name, name), site, site.name, where, value)
        return _Pass(microbatch)

    def _add(self, key: Key, site: Site, source: str, where: Located, tensor: Tensor) -> None:
        fields = {"source": source, "stage": site.stage, "shape": [where.width], "numel": where.numel}
        self._log.add(key, where.as_matrix(tensor), where.rows, where.columns, share=where.share, **fields)

    def _perturb(self, output: Tensor, module: nn.Module, given: list[Tensor]) -> None:
        """In place, so that the result keeps its type and its graph. Not what the module only passes on, or keeps."""
        assert self._noise
        others = (*given, *module.parameters(recurse=False))
        memory = {
            each.untyped_storage().data_ptr() for each in others if type(each) in (Tensor, nn.Parameter)
        }
        is_kept = not output.requires_grad and (torch.is_grad_enabled() or "Rotary" in type(module).__name__)
        if is_kept or 0 in output.stride() or output.untyped_storage().data_ptr() in memory:
            return
        if self._perturbed.get(id(output)) is output:  # by the module inside that made it
            return
        self._perturbed[id(output)] = output
        output.data.copy_(self._noise(output.data))
        if output.requires_grad:
            noise = self._noise
            output.register_hook(lambda gradient: noise(gradient) if _is_readable(gradient) else None)


def _is_readable(value: Any) -> TypeGuard[Tensor]:
    is_dense = type(value) is Tensor and value.layout == torch.strided and not value.is_complex()
    return is_dense and value.numel() > 0 and module_calls.plain(value) is not None


def _has_a_gradient(value: Any) -> bool:
    """A view would lack the attributes that a library has put on the tensor."""
    return _is_readable(value) and value.requires_grad and not vars(value)
