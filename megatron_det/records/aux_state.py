"""The digest of the rest of what decides the next step. docs/formats.md defines it."""

import io
import numbers
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megatron_det.compat.classes import is_a
from megatron_det.compat.megatron.optimizers import local_values
from megatron_det.model_state import aux_state
from megatron_det.model_state.parameters import Model, Place, global_name, global_places
from megatron_det.model_state.shards import Shard, outside_the_model
from megatron_det.numerics.digest import MASK, digest_later
from megatron_det.numerics.transfers import read_later
from megatron_det.records.state import key_of

Family = tuple[Hashable, int]
"""Items that a rank holds all or none of, and which part of them it has: its tensor-parallel rank."""
Contribution = tuple[list[tuple[int, int, int]], list[tuple[float, int]]]
"""Each family's identity, part and sum; and each value of a step counter, with its weight."""

_text_key = key_of.__wrapped__  # for text with a value in it, which would fill the cache


class AuxDigest:
    """Each rank reads all that it holds, which is little, and replicas find each other in `combine`."""

    def __init__(self, model: Model, optimizer: Any, shards: list[Shard], scaler: Any = None) -> None:
        # A twin repeats another module of this rank, for a CP or EP rank that the launch lacks.
        places = [place for place in global_places(model) if "is_twin" not in vars(place.module)]
        parts = {
            kind: max(p.tp_rank for p in places if p.is_expert == kind)
            for kind in {p.is_expert for p in places}
        }
        size = max(place.tp_size for place in places if not place.is_expert)
        # Modules around the layers recur in every pipeline chunk, each time beside other layers.
        is_staged = any(is_a(place.module, "MegatronModule") for place in places)

        def family(place: Place) -> Family:
            recurs = is_staged and "layers" not in place.path[:-1]
            part = parts[place.is_expert] if place.shard is None else place.shard % size
            return place.module if recurs else place.is_expert, part

        self._modules = [(place.module._buffers, place, family(place)) for place in places]
        self._names: dict[tuple[nn.Module, str], str] = {}
        self._extras = [
            (family(place), global_name(place, "_extra_state")[0], reader)
            for place in places
            if (reader := aux_state.extra_state_reader(place.module))
        ]
        self._scalers = [*aux_state.loss_scalers(optimizer), *([] if scaler is None else [scaler])]
        self._outside = outside_the_model(optimizer, shards)
        self._shards = [
            each for each in shards if each.main is not None and each.numel and not each.of.is_copy
        ]
        self._weights = [key_of(f"{each.of.name}/step") * each.numel for each in self._shards]

    @torch.no_grad()
    def start(self) -> Callable[[], Contribution]:
        """Enqueue the work on the device. The result gives this rank's contribution, for `combine`."""
        sums = _Sums()
        for family, name, value in self._items():
            sums.add(family, name, value)
        totals, counters = sums.start(), step_counts(self._shards)

        def finish() -> Contribution:
            weights: dict[float, int] = defaultdict(int)
            for count, weight in zip(counters(), self._weights, strict=True):
                if count is not None:
                    weights[count] += weight
            return totals(), [(count, weight & MASK) for count, weight in weights.items()]

        return finish

    @staticmethod
    def combine(contributions: Sequence[Contribution]) -> str:
        """One holder's values, plus how the others depart from them. So replicas that agree add nothing."""
        total = 0
        firsts: dict[int, int] = {}
        of_part: dict[tuple[int, int], int] = {}
        for rank, (families, _) in enumerate(contributions):
            for identity, part, value in families:
                if identity not in firsts:
                    total += value
                if (identity, part) not in of_part:
                    total += key_of(f"@{part}") * (value - firsts.setdefault(identity, value))
                total += key_of(f"rank {rank}") * (value - of_part.setdefault((identity, part), value))
        counters = [counter for _, counters in contributions for counter in counters]
        highest = max((int(count) for count, _ in counters), default=0)
        total += key_of("step") * highest + sum(weight * (int(n) - highest) for n, weight in counters)
        return f"{total & MASK:016x}"

    def _items(self) -> Iterator[tuple[Family, str, Any]]:
        for buffers, place, family in self._modules:
            for leaf, buffer in aux_state.persistent_buffers(place.module) if buffers else ():
                if (place.module, leaf) not in self._names:
                    self._names[place.module, leaf] = global_name(place, leaf)[0]
                yield family, self._names[place.module, leaf], buffer
        for family, name, read in self._extras:
            if (value := read()) is not None:
                yield family, name, value
        for index, scaler in enumerate(self._scalers):
            yield ("scaler", index), "loss-scaler", aux_state.scaler_state(scaler)
        for index, (optimizer, parameter) in enumerate(self._outside):
            state = optimizer.state.get(parameter, {})
            yield ("outside", 0), f"optimizer.{index}", {"param": parameter, **state}


class _Sums:
    """Each family's sum of terms. Its tensors are read together, by a few kernels."""

    def __init__(self) -> None:
        self._identities: dict[Family, int] = defaultdict(int)
        self._totals: dict[Family, int] = defaultdict(int)
        self._tensors: list[tuple[Tensor, int]] = []
        self._terms: list[tuple[Family, int]] = []

    def add(self, family: Family, name: str, value: Any) -> None:
        has_content = False
        for label, leaf in _leaves(name, value, ()):
            has_content = True
            if isinstance(leaf, str):
                self._totals[family] += _text_key(f"{label}={leaf}")
            else:
                self._tensors.append((leaf, 0))
                self._terms.append((family, key_of(label)))
        if has_content:
            self._identities[family] += key_of(name)

    def start(self) -> Callable[[], list[tuple[int, int, int]]]:
        digests, self._tensors = digest_later(self._tensors), []

        def finish() -> list[tuple[int, int, int]]:
            for (family, key), value in zip(self._terms, digests(), strict=True):
                self._totals[family] += key * value
            return [
                (name & MASK, each[1], self._totals[each] & MASK) for each, name in self._identities.items()
            ]

        return finish


def step_counts(shards: list[Shard]) -> Callable[[], list[Any]]:
    """Each shard's count of updates, or None. Only the result waits for a device."""
    counters = aux_state.step_counters(shards)
    read = read_later([each for each in counters if isinstance(each, Tensor)])

    def finish() -> list[Any]:
        numbers = iter(read())
        return [next(numbers)[0] if isinstance(each, Tensor) else each for each in counters]

    return finish


def _leaves(label: str, value: Any, outer: tuple[int, ...]) -> Iterator[tuple[str, Tensor | str]]:
    """The tensors inside `value`, and the text of everything else. No address or hash order enters."""
    if isinstance(value, torch.Generator):
        value = value.get_state()
    elif isinstance(value, io.BytesIO):
        value = value.getvalue()
    if isinstance(value, Tensor):
        if not nn.parameter.is_lazy(value) and not value.is_meta and (value := local_values(value)).numel():
            yield label, value
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield label, value.tobytes().hex()
    elif isinstance(value, numbers.Number | str | bytes | bytearray):
        yield label, repr(value)
    elif isinstance(value, set | frozenset):
        yield label, repr(sorted(repr(list(_leaves("", each, outer))) for each in value))
    elif value is not None and id(value) not in outer:
        inside = _children(value)
        if inside is None:
            yield label, type(value).__name__ if " at 0x" in (text := repr(value)) else text
        for key, child in inside or ():
            yield from _leaves(f"{label}/{key}", child, (*outer, id(value)))


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, nn.Module):
        value = value.state_dict()
    if isinstance(value, Mapping):
        return [
            (key if isinstance(key, str | int | tuple) else n, v) for n, (key, v) in enumerate(value.items())
        ]
    if isinstance(value, Sequence | np.ndarray):
        return list(enumerate(value))
    if hasattr(value, "getstate"):  # random.Random
        return [("state", value.getstate())]
    if hasattr(value, "bit_generator") or hasattr(value, "get_state"):  # NumPy's generators
        return [
            ("state", value.bit_generator.state if hasattr(value, "bit_generator") else value.get_state())
        ]
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    fields = {**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name in slots}}
    return None if callable(value) else [each for each in fields.items() if each[0][:2] != "__"] or None
