"""Where a rank's part of a parameter lies in the whole job's."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from megatron_det.compat.classes import is_a
from megatron_det.model_state import step_points
from megatron_det.model_state.shards import Shard
from megatron_det.rounding.sketches import numbers_in, part_of, span

COLUMN_PARALLEL = (
    *("ColumnParallelLinear", "TEColumnParallelLinear", "TELayerNormColumnParallelLinear"),
    "TEColumnParallelGroupedLinear",
)
ROW_PARALLEL = ("RowParallelLinear", "TERowParallelLinear", "TERowParallelGroupedLinear")


def sections_of(name: str, module: nn.Module, size: int) -> list[int]:
    """A gated layer's rank has its part of the gate, and then its part of the linear half."""
    is_gated = name.endswith("linear_fc1") and getattr(vars(module).get("config"), "gated_linear_unit", False)
    return [size // 2] * 2 if is_gated else [size]


class Piece:
    """The parameter is seen as a matrix, with a row for each index of its first axis.

    With `whole`, the piece is all that the rank holds, and not only what its optimizer updates.
    """

    def __init__(self, shard: Shard, *, whole: bool = False) -> None:
        found = shard.of
        parameter: Any = getattr(found.parameter, "orig_param", found.parameter)
        self.shape = list(parameter.shape) or [1]
        axes = [span(0, size) for size in self.shape]
        if shard.coordinate:
            from torch.distributed.tensor._utils import compute_local_shape_and_global_offset as box_of

            sizes, starts = box_of(parameter.shape, parameter.device_mesh, parameter.placements)
            axes = list(map(span, starts, sizes))
        elif (axis := _split_axis(shard, parameter)) is not None:
            own = sections_of(found.name.rpartition(".")[0], found.module, self.shape[axis])
            axes[axis] = part_of(
                getattr(parameter, "partition_sizes", None) or own, found.tp_rank, found.tp_size
            )
            self.shape[axis] *= found.tp_size
        self.columns = numbers_in(self.shape[1:], axes[1:])
        self.is_whole = whole and not step_points.is_fully_sharded(shard)
        self.numel: int = parameter.numel() if self.is_whole else shard.numel
        offset = 0 if self.is_whole else shard.offset
        width = max(len(self.columns), 1)
        self.rows = axes[0][offset // width : -(-(offset + self.numel) // width)]
        self._skipped = offset % width

    def as_matrix(self, values: Tensor) -> Tensor:
        """With zeros for the rest of its first and last row."""
        rest = len(self.rows) * len(self.columns) - self._skipped - self.numel
        flat = values.reshape(-1)
        flat = nn.functional.pad(flat, (self._skipped, rest)) if self._skipped or rest else flat
        return flat.view(len(self.rows), len(self.columns))

    def out_of(self, matrix: Tensor) -> Tensor:
        return matrix.view(-1)[self._skipped : self._skipped + self.numel]

    def numbers(self) -> Tensor:
        """Each element's, in the flattened parameter."""
        return self.out_of(torch.add(self.columns, self.rows[:, None], alpha=math.prod(self.shape[1:])))


def _split_axis(shard: Shard, parameter: Any) -> int | None:
    """Megatron's marks on the parameter are absent from an expert's, and from one that it did not initialise."""
    module = shard.of.module
    if shard.of.tp_size == 1 or step_points.is_replicated_over_tp(shard):
        return None
    if is_a(module, *ROW_PARALLEL):
        return 1
    if is_a(module, *COLUMN_PARALLEL, "VocabParallelEmbedding"):
        return 0
    return parameter.partition_dim if getattr(parameter, "tensor_model_parallel", False) else None
