"""Where a rank's activations lie in those of the whole global batch: by sample, position and feature.

It follows from a tensor's shape and its module's class. A tensor that is misread differs grossly between two
layouts while those after it agree, and the judgement leaves it out.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from megatron_det.compat.classes import is_a
from megatron_det.model_state.parameters import Place
from megatron_det.rounding.pieces import COLUMN_PARALLEL, ROW_PARALLEL, sections_of
from megatron_det.rounding.sketches import part_of, span


@dataclasses.dataclass(frozen=True)
class Located:
    """The global numbers of a tensor's rows and columns, as it lies in memory."""

    rows: Tensor
    columns: Tensor
    width: int
    share: float = 1
    numel: int | None = None
    """Set if it belongs to no sample, as a table of positions does."""

    def as_matrix(self, tensor: Tensor) -> Tensor:
        return tensor.detach().reshape(len(self.rows), len(self.columns))


class Microbatch:
    """`axes` are those of `step_points.place_of`. `first` is the first tensor that an outermost call is given."""

    def __init__(self, number: int, axes: Mapping[str, Any], first: Tensor | None, root: Place) -> None:
        self._is_megatrons = "cp" in axes
        self.size, self._length = len(first) if first is not None and first.ndim else 1, 0
        if self._is_megatrons and first is not None and first.ndim >= 2:
            self.size, self._length = first.shape[:2]
            if first.ndim == 3 and first.is_floating_point():  # from the stage before
                is_split = getattr(vars(root.module).get("config"), "sequence_parallel", False)
                self.size, self._length = first.shape[1], len(first) * (root.tp_size if is_split else 1)
        (rank, ranks), order = axes["dp"], axes.get("microbatches", ())
        number = order[number] if number < len(order) else number * ranks + rank
        self._samples = span(number * self.size, self.size)
        rank, self._cp = axes.get("cp", (0, 1))
        self._positions = span(0, self._length)
        if self._cp > 1 and self._length % 2 == 0:  # a rank has one early and one late chunk
            half = self._length // 2
            self._positions = torch.cat([span(each * half, half) for each in (rank, 2 * self._cp - 1 - rank)])

    def locate(self, tensor: Tensor, place: Place, *, is_input: bool) -> Located:
        shape = list(tensor.shape) or [1]
        if self._length and (found := self._in_megatron(shape, place, is_input)):
            return found
        rows, width = math.prod(shape[:-1]), shape[-1]
        if self._is_megatrons or shape[0] % self.size:
            return Located(span(0, rows), span(0, width), width, numel=rows * width)
        if len(shape) == 1:
            rows, width = width, 1
        return Located(span(int(self._samples[0]) * rows // self.size, rows), span(0, width), width)

    def _in_megatron(self, shape: list[int], place: Place, is_input: bool) -> Located | None:
        module, name = place.module, ".".join(place.path)
        if "Rotary" in type(module).__name__:
            if shape[0] != self._length:
                return None
            width = math.prod(shape[1:])
            return Located(self._positions, span(0, width), width, numel=self._length * self._cp * width)
        is_table = is_a(module, "Embedding", "VocabParallelEmbedding", "LanguageModule")
        is_batch_first = is_table and not getattr(module, "reduce_scatter_embeddings", False)
        if len(shape) == 2 and not is_batch_first:  # tokens, as a router has them
            shape = [shape[0] // self.size, self.size, shape[1]] if shape[0] % self.size == 0 else []
        if len(shape) < 2:
            return None
        length, size = shape[1::-1] if is_batch_first else shape[:2]
        if size != self.size or self._length not in (length, length * place.tp_size):
            return None
        is_whole = length == self._length
        positions = self._positions if is_whole else self._positions[place.tp_rank * length :][:length]
        rows = self._samples[:, None] * (self._length * self._cp) + positions
        rows, width = (rows if is_batch_first else rows.T).reshape(-1), math.prod(shape[2:])
        is_split = len(shape) == 4 or name.endswith("core_attention")  # by heads
        if is_input:
            is_split |= is_a(module, *ROW_PARALLEL)
        else:
            is_split |= is_a(module, *COLUMN_PARALLEL) and not getattr(module, "gather_output", False)
        if is_whole and is_split:
            columns = part_of(sections_of(name, module, width), place.tp_rank, place.tp_size)
            return Located(rows, columns, width * place.tp_size)
        return Located(rows, span(0, width), width, share=1 / place.tp_size if is_whole else 1)
