"""The digests that a record ends with: of the state after the last step, and of the modules outside the model."""

import dataclasses
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from megatron_det.compat.classes import alive
from megatron_det.compat.megatron.optimizers import local_values
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import programs
from megatron_det.model_state.parameters import Model, chunks_of
from megatron_det.model_state.shards import Shard
from megatron_det.model_state.step_points import is_fully_sharded
from megatron_det.numerics.digest import MASK, digest_all
from megatron_det.records.aux_state import AuxDigest
from megatron_det.records.metrics import FINAL_STATE, OTHER_MODULES
from megatron_det.records.state import HeldState, key_of


class FinalState:
    """It reads nothing at a step unless a module was made or freed, and never communicates.

    A tensor outside the model counts if it has changed since the first step that saw it, as an average of the
    weights does, or if it is newer than the last step. So it does not matter when Python frees a module.
    """

    def __init__(self, model: Model, patches: Patches) -> None:
        self._model = model
        self._watched: dict[int, _Watched] = {}
        self._new: list[_Watched] = []
        self._freed: list[_Watched] = []
        self._terms: set[int] = set()
        self._newer_terms: set[int] = set()
        self._in_the_model: set[int] = set()
        self._shards: list[Shard] = []
        self._digests: tuple[HeldState, AuxDigest] | None = None
        for module in alive(nn.Module):
            self._watch(module)
        programs.when_modules_get_tensors(patches, self._on_a_module)
        patches.on_undo(self._watched.clear)

    def follow(self, shards: list[Shard], state: HeldState, aux: AuxDigest) -> None:
        """What the model is made of: at the start, and when that changes."""
        self._shards, self._digests = shards, (state, aux)
        self.after_a_step()

    def after_a_step(self) -> None:
        if self._new:
            modules = [module for chunk in chunks_of(self._model) for module in chunk.modules()]
            self._in_the_model = {id(each) for module in modules for each in module._parameters.values()}
            for module in modules:
                if watched := self._watched.get(id(module)):
                    watched.is_dropped = True
            for watched in self._freed:
                watched.is_dropped |= watched.first is None
            new, self._new = [each for each in self._new if not each.is_dropped], []
            for watched, terms in zip(new, self._read(new), strict=True):
                watched.first = terms
        self._settle_the_freed()
        self._newer_terms.clear()

    def local(self) -> Any:
        """This rank's contribution, for `combine`. None if the program has freed the model's storage."""
        if self._digests is None:
            return []
        if not all(_has_storage(each) for shard in self._shards for each in _roots(shard)):
            return None
        replaced = [
            _Watched.of(shard.of.module)
            for shard in self._shards
            if not is_fully_sharded(shard)
            and all(each is not shard.of.parameter for each in shard.of.module._parameters.values())
        ]
        self._freed += [*self._watched.values(), *replaced]
        self._in_the_model = {id(shard.of.parameter) for shard in self._shards}
        self._settle_the_freed()
        state, aux = self._digests
        return [state.local(), aux.start()(), sorted(self._terms | self._newer_terms)]

    @staticmethod
    def combine(contributions: Sequence[Any]) -> dict[str, str]:
        """Empty, unless every rank could contribute. A tensor that several ranks hold counts once."""
        if None in contributions or not any(contributions):
            return {}
        states, auxiliaries, terms = zip(*filter(None, contributions), strict=True)
        state = int(HeldState.combine(states), 16) + key_of("aux") * int(AuxDigest.combine(auxiliaries), 16)
        others = sum({term for each in terms for term in each})
        return {FINAL_STATE: f"{state & MASK:016x}", OTHER_MODULES: f"{others & MASK:016x}"}

    def _on_a_module(self, module: nn.Module) -> None:
        self._settle_the_freed()  # before the new one takes memory too
        self._watch(module)

    def _watch(self, module: nn.Module) -> None:
        if "_non_persistent_buffers_set" in vars(module) and id(module) not in self._watched:
            watched = self._watched[id(module)] = _Watched.of(module)
            watched.reference = weakref.ref(module, functools.partial(self._on_freeing, id(module)))
            self._new.append(watched)

    def _on_freeing(self, key: int, _: object) -> None:
        """It may come inside any call, so the tensors are read later."""
        if watched := self._watched.pop(key, None):
            self._freed.append(watched)

    def _settle_the_freed(self) -> None:
        if not self._freed:
            return
        freed, self._freed = [each for each in self._freed if not each.is_dropped], []
        for watched, terms in zip(freed, self._read(freed), strict=True):
            if watched.first is None:
                self._newer_terms |= terms
            else:
                self._terms |= terms - watched.first
            watched.is_dropped, watched.parameters, watched.buffers = True, {}, {}

    @torch.no_grad()
    def _read(self, modules: Sequence["_Watched"]) -> list[set[int]]:
        found = [
            (index, label, tensor)
            for index, watched in enumerate(modules)
            for label, tensor in watched.tensors()
            if id(tensor) not in self._in_the_model and _is_plain(tensor) and _has_storage(tensor)
        ]
        terms: list[set[int]] = [set() for _ in modules]
        digests = digest_all([(local_values(tensor), 0) for _, _, tensor in found])
        for (index, label, _), digest in zip(found, digests, strict=True):
            terms[index].add(key_of(label) * (digest + 1) & MASK)
        return terms


@dataclasses.dataclass(eq=False)
class _Watched:
    """A module's own tensors, without a reference to the module."""

    kind: str
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    not_persistent: set[str]
    reference: Any = None
    first: set[int] | None = None
    is_dropped: bool = False

    @classmethod
    def of(cls, module: nn.Module) -> "_Watched":
        return cls(
            type(module).__name__, module._parameters, module._buffers, module._non_persistent_buffers_set
        )

    def tensors(self) -> Iterable[tuple[str, torch.Tensor]]:
        for name, tensor in (*self.parameters.items(), *self.buffers.items()):
            if tensor is not None and name not in self.not_persistent:
                yield f"{self.kind}.{name}", tensor


def _roots(shard: Shard) -> list[torch.Tensor]:
    own = [] if is_fully_sharded(shard) else [shard.of.parameter]
    return [*own, *([] if shard.main is None else [shard.main])]


def _is_plain(tensor: Any) -> bool:
    values = None if nn.parameter.is_lazy(tensor) else local_values(tensor)
    return type(values) is torch.Tensor and not (values.is_quantized or values.is_nested)


def _has_storage(tensor: Any) -> bool:
    """FSDP and offloading free a tensor's storage and keep its shape."""
    values = local_values(tensor)
    is_dense = values.layout == torch.strided and values.numel()
    return not values.is_meta and (not is_dense or values.untyped_storage().nbytes() > 0)
