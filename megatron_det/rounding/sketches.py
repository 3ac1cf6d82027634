"""Sketching a tensor by the global numbers of its rows and columns, so that its shards' sketches add up."""

import math
from typing import Any

import torch
from torch import Tensor

from megatron_det.rounding.events import GROUPS, WIDTH, Event, Key

_ELEMENTS_AT_ONCE = 2**22
_MULTIPLIERS = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)


def _hashed(numbers: Tensor, salt: int) -> Tensor:
    numbers = numbers + (salt << 44)
    for multiplier in _MULTIPLIERS:
        numbers = numbers * multiplier
        numbers ^= numbers >> 29
    return numbers


def _signs(hashes: Tensor) -> Tensor:
    bits = hashes[:, None] >> torch.arange(WIDTH, device=hashes.device) & 1
    return bits.double().mul_(2).sub_(1)


def sketch(matrix: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Sums with a random sign for each row and each column, and then the sum of squares.

    Two sketches are about as far apart as their tensors. Rows fall into groups, so that a few wrong ones stand out.
    """
    device = matrix.device
    sums = torch.zeros(GROUPS * WIDTH + 1, dtype=torch.float64, device=device)
    across, hashes = _signs(_hashed(columns.to(device), 1)), _hashed(rows.to(device), 2)
    at_once = max(1, _ELEMENTS_AT_ONCE // max(len(columns), WIDTH))
    for part, its in zip(matrix.split(at_once), hashes.split(at_once), strict=True):
        values = part.double()
        groups = (its >> WIDTH) % GROUPS == torch.arange(GROUPS, device=device)[:, None]
        sums[:-1] += (groups.double() @ (values @ across * _signs(its))).view(-1)
        sums[-1] += torch.linalg.vector_norm(values).square()
    return sums


def drawn(rows: Tensor, columns: Tensor, seed: int) -> Tensor:
    """A matrix that is the same on any layout. Its elements are about normal, and exact in any 16-bit type."""
    salt = 2 * (seed % 2**17) + 3
    return _signs(_hashed(rows, salt)).float() @ _signs(_hashed(columns, salt + 1)).float().T


def epsilon_of(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0


class Noise:
    """What another correct kernel might have returned: each element moved by up to `size` of itself."""

    def __init__(self, size: float) -> None:
        self._size, self._draws = size, 0

    def __call__(self, tensor: Tensor) -> Tensor:
        """Ranks that hold copies of a tensor draw the same, and the job's own generators stay as they are."""
        self._draws += 1
        generator = torch.Generator(tensor.device).manual_seed(self._draws)
        wide = torch.promote_types(tensor.dtype, torch.float32)
        factors = torch.empty(tensor.shape, dtype=wide, device=tensor.device)
        factors.uniform_(1 - self._size, 1 + self._size, generator=generator)
        return factors.mul_(tensor).to(tensor.dtype)


class Log:
    """This rank's events. Their sums stay on the device until the step ends."""

    def __init__(self) -> None:
        self.step = 1
        self.ended: dict[Key, Event] = {}
        self._open: dict[Key, Event] = {}

    def add(
        self, key: Key, matrix: Tensor, rows: Tensor, columns: Tensor, *, share: float = 1, **fields: Any
    ) -> None:
        """`share` is this rank's among the copies of these elements. `fields` are those of `Event`."""
        sums, count = sketch(matrix, rows, columns) * share, fields.pop("count", matrix.numel()) * share
        if known := self._open.get(key):
            known.sums, known.count = known.sums + sums.to(known.sums.device), known.count + count
        else:
            stage, turn = fields.pop("stage", 0), fields.pop("turn", len(self._open))
            self._open[key] = Event(sums, count, epsilon=epsilon_of(matrix), order=[stage, turn], **fields)

    def flush(self) -> None:
        for key, event in self._open.items():
            event.sums = event.sums.cpu().numpy()
            self.ended[key] = event
        self._open.clear()


def numbers_in(shape: list[int], axes: list[Tensor]) -> Tensor:
    """The flat numbers, in a tensor of `shape`, of the elements that have these indices on its axes."""
    numbers = torch.zeros(1, dtype=torch.int64, device="cpu")
    for axis, indices in enumerate(axes):
        numbers = (numbers[:, None] + indices * math.prod(shape[axis + 1 :])).view(-1)
    return numbers


def span(start: int, size: int) -> Tensor:
    return torch.arange(start, start + size, device="cpu")


def part_of(sections: list[int], rank: int, size: int) -> Tensor:
    """The indices that a tensor-parallel rank holds, if it has these many of each section of an axis."""
    starts = [sum(sections[:index]) * size for index in range(len(sections))]
    return torch.cat([span(start + rank * each, each) for start, each in zip(starts, sections, strict=True)])
