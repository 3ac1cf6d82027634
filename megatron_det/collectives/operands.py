"""What a sum does to its operands besides adding them."""

from typing import NamedTuple

from torch import Tensor

from megatron_det.numerics import fixed_point
from megatron_det.numerics.ordered_sum import ordered_sum, ordered_sum_around


class Grid(NamedTuple):
    """Multiples of 2**-exponent. Each part of a sum on them leaves its operands' peak in `peaks`."""

    exponent: int
    peaks: list[Tensor]

    def sum(self, rows: Tensor | list[Tensor], out: Tensor) -> None:
        self.peaks.append(fixed_point.sum_rows(rows, out, self.exponent))


class Sum(NamedTuple):
    average: bool = False
    #: PREMUL_SUM's factor. Each rank scales its own operand, in the operand's dtype.
    factor: float | Tensor | None = None
    grid: Grid | None = None

    @property
    def is_plain(self) -> bool:
        return not self.average and self.factor is None and self.grid is None

    def add(
        self, rows: Tensor, out: Tensor, wide: Tensor | int | None, own: tuple[int, Tensor] | None = None
    ) -> None:
        """Sum the ranks' operands, as `ordered_sum` does. `own` is a rank, and its operand if `rows` lacks it."""
        if self.grid is not None and own and not rows.is_cpu:  # The kernel takes a matrix.
            rows[own[0]].copy_(own[1])
            self.grid.sum(rows, out)
        elif self.grid is not None:
            self.grid.sum([*rows[: own[0]], own[1], *rows[own[0] + 1 :]] if own else rows, out)
        elif own:
            ordered_sum_around(rows, *own, out, average=self.average, wide=wide)
        else:
            ordered_sum(rows, out, average=self.average, wide=wide)


def pad(row: Tensor, values: Tensor) -> Tensor:
    row[: len(values)].copy_(values)
    if len(values) < len(row):
        row[len(values) :].zero_()
    return row


def scale(operand: Tensor, how: Sum) -> Tensor:
    if isinstance(how.factor, Tensor):
        return operand.mul_(how.factor.reshape(()).to(operand.device))
    return operand if how.factor is None else operand.mul_(how.factor)
