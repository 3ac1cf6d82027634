"""Sketching parameters, their gradients and their updates, and starting every step from the same state."""

import collections
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megatron_det.compat.megatron.optimizers import local_values
from megatron_det.model_state import step_points
from megatron_det.model_state.parameters import Model
from megatron_det.model_state.shards import Shard, owned_shards
from megatron_det.rounding.events import Event, Key, Kind
from megatron_det.rounding.pieces import Piece
from megatron_det.rounding.sketches import Log, Noise, drawn
from megatron_det.rounding.tables import Tables

_GRADIENT_SCALES = (2.0**-16, 2.0**-7)
"""For even and odd steps: one that clipping leaves alone, and one that it does not."""


class State:
    """`first` has the shape of each of the first version's parameters, under whose names the events are kept."""

    def __init__(
        self,
        model: Model,
        optimizer: Any,
        log: Log,
        stages: Mapping[nn.Module, int],
        first: dict[str, list[int]],
    ) -> None:
        self._log, self._stages, self._optimizer = log, stages, optimizer
        self._shards = owned_shards(model, optimizer)
        self._turns = {shard: turn for turn, shard in enumerate(self._shards)}
        self.shapes = {shard.of.name: Piece(shard).shape for shard in self._shards}
        self.renamed = counterparts(self.shapes, first)

    def _name(self, shard: Shard) -> str:
        return self.renamed.get(shard.of.name, shard.of.name)

    def _key(self, kind: Kind, shard: Shard, role: str = "param") -> Key:
        module, _, leaf = self._name(shard).rpartition(".")
        return Key(self._log.step, kind, module, leaf if role == "param" else f"{leaf} ({role})")

    def _add(self, key: Key, shard: Shard, piece: Piece, values: Tensor) -> None:
        if piece.numel:
            stage = self._stages.get(shard.of.module, 0)
            fields: dict[str, Any] = {
                "shape": piece.shape,
                "numel": math.prod(piece.shape),
                "count": piece.numel,
            }
            fields |= {"source": shard.of.name.rpartition(".")[0], "stage": stage, "turn": self._turns[shard]}
            self._log.add(key, piece.as_matrix(values), piece.rows, piece.columns, **fields)

    def _held(self) -> Iterator[tuple[Shard, Piece, Tensor]]:
        for shard in self._shards:
            piece = Piece(shard, whole=True)
            yield shard, piece, local_values(shard.of.parameter) if piece.is_whole else shard.weights()

    def sketch_weights(self) -> None:
        for shard, piece, values in self._held():
            self._add(self._key(Kind.WEIGHTS, shard), shard, piece, values)
        self._log.flush()

    def hand_over_weights(self, tables: Tables) -> None:
        for shard, piece, values in self._held():
            tables.write((self._name(shard), piece.shape), piece.numbers(), values)
            if "param" not in (held := shard.tensors()):  # quantised, from master weights that are more exact
                tables.write(
                    (self._name(shard), piece.shape, "master"), Piece(shard).numbers(), held["master"]
                )

    @torch.no_grad()
    def take_over_weights(self, tables: Tables, same_rank: Mapping[Key, Event]) -> None:
        """What equals that of the first version's `same_rank` stays: it may be a shard that we cannot place."""
        changed = []
        for shard, piece, values in self._held():
            own, theirs = (each.get(self._key(Kind.WEIGHTS, shard)) for each in (self._log.ended, same_rank))
            if own and theirs and np.array_equal(own.sums, theirs.sums):
                continue
            first = tables.read((self._name(shard), piece.shape), piece.numbers(), values)
            if first is not None and not torch.equal(first, values):
                (shard.of.parameter.data if piece.is_whole else values).copy_(first)
                changed.append((shard, piece.is_whole))
        for each in self._optimizer if isinstance(self._optimizer, list) else [self._optimizer]:
            if any(is_whole for _, is_whole in changed) and hasattr(each, "reload_model_params"):
                each.reload_model_params()
        for shard, is_whole in changed:
            if shard.main is not None:
                name, numbers = (self._name(shard), Piece(shard).shape), Piece(shard).numbers()
                master = tables.read((*name, "master"), numbers, main := local_values(shard.main))
                if master is None and not (is_whole and "param" in shard.tensors()):
                    master = tables.read(name, numbers, main)
                main.copy_(main if master is None else master)

    def _updated_by(self, optimizer: Any) -> list[Shard]:
        mine = (optimizer, getattr(optimizer, "optim", optimizer))
        is_megatrons = not isinstance(optimizer, torch.optim.Optimizer)
        shards = (each for each in self._shards if each.numel and each.main is not None)
        return [each for each in shards if is_megatrons or each.optimizer in mine]

    @torch.no_grad()
    def before_update(self, optimizer: Any, *, is_perturbed: bool) -> None:
        """Sketch each gradient, and put a drawn one in its place.

        Every launch's optimizer then gets the same gradients. So its update is compared in its own precision,
        and the next step starts from the same state.
        """
        for shard in self._updated_by(optimizer):
            if (gradient := step_points.reduced_gradient(shard)) is None:
                continue
            piece, gradient, step = Piece(shard), local_values(gradient), self._log.step
            self._add(self._key(Kind.GRADIENT, shard), shard, piece, gradient.to_dense())
            if not gradient.is_sparse:
                rows, columns = piece.rows.to(gradient.device), piece.columns.to(gradient.device)
                values = drawn(rows, columns, zlib.crc32(f"{self._name(shard)} {step}".encode()))
                if is_perturbed and "Muon" in type(shard.optimizer).__name__:  # it orthogonalises in bf16
                    values = Noise(torch.finfo(torch.bfloat16).eps)(values)
                gradient.copy_(piece.out_of(values).view(gradient.shape) * _GRADIENT_SCALES[step % 2])

    def after_update(self, optimizer: Any) -> None:
        for shard in self._updated_by(optimizer):
            piece = Piece(shard)
            for role, values in shard.tensors().items():
                # Other types hold remainders, or values with a scale for each shard.
                is_plain = role == "param" or values.dtype in (torch.bfloat16, torch.float32, torch.float64)
                if is_plain and values.numel() == piece.numel:
                    self._add(self._key(Kind.UPDATE, shard, role), shard, piece, values)


def counterparts(own: dict[str, list[int]], first: dict[str, list[int]]) -> dict[str, str]:
    """For each parameter that a refactor has renamed, the first version's of its shape with the most similar name."""

    def words(name: str) -> collections.Counter[str]:
        return collections.Counter(re.findall(r"fc\d|[a-z]+|\d+", name))

    def likeness(name: str, other: str) -> tuple[int, int]:
        layers = [re.match(r"\D*\d*\.?", each)[0] for each in (name, other)]  # type: ignore[index]
        is_same_layer = layers[0] == layers[1]
        return is_same_layer, (words(name) & words(other)).total()

    free, found = [name for name in first if name not in own], {}
    for name in (name for name in own if name not in first):
        if fitting := [other for other in free if first[other] == own[name]]:
            found[name] = max(fitting, key=lambda other: likeness(name, other))
            free.remove(found[name])
    return found
