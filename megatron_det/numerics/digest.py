"""A 64-bit digest of a tensor's bits, the same on every device. docs/formats.md defines it.

The digest is the sum of each word times an odd key for its position, modulo 2**64. Integer sums have no
order, so the digests of a tensor's pieces add up to the digest of the whole, wherever it is cut.

Words are at most 32 bits wide. A 64-bit word's top bit would add 2**63 whatever its key, and any two sign
flips would cancel. A key is the product of a row key and a column key, which leaves one multiplication for
each word and tables that stay in cache.
"""

import collections
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from megatron_det.numerics import has_triton, host_loops
from megatron_det.numerics.transfers import read_later

MASK = 2**64 - 1
COLUMNS = 4096

_WORD = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int32, 16: torch.int32}
_SCRATCH_ROWS = 1024  # 32 MiB of int64 in the torch kernel
_SLOTS = 1024
_HOST_WORD = {size: np.dtype(f"i{word.itemsize}") for size, word in _WORD.items()}
_view_of_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_READ_ONLY = 0x100  # PyBUF_READ

Kernel = Callable[[torch.Tensor, int, torch.Tensor, torch.Tensor, torch.Tensor, int], None]


def digest(tensor: torch.Tensor, offset: int = 0) -> int:
    """The digest of `tensor`, taken as the elements from `offset` on of a larger flat tensor."""
    batch = Digests()
    batch.add(tensor, offset)
    return batch.collect()[0]


def digest_stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The digests of tensors of one shape and at most `COLUMNS` words, as int64 on their device. It does not wait."""
    words = as_words(torch.stack(tensors))[0].view(len(tensors), -1)
    row_keys, column_keys = device_keys(COLUMNS, words.device)
    blocks = words.split(_SCRATCH_ROWS)
    return torch.cat([(block * column_keys[: words.shape[1]]).sum(dim=1) for block in blocks]) * row_keys[0]


def digest_all(parts: Sequence[tuple[torch.Tensor, int]]) -> list[int]:
    """The digest of each tensor at its offset, in few kernels: on a GPU, one for each size of word."""
    return digest_later(parts)()


def digest_later(parts: Sequence[tuple[torch.Tensor, int]]) -> Callable[[], list[int]]:
    """Enqueue `digest_all`, so that the tensors may be overwritten. Only the result waits."""
    single, singles = Digests(), []
    alike: dict[tuple[Any, ...], list[int]] = collections.defaultdict(list)
    for index, (tensor, offset) in enumerate(parts):
        is_plain = tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())
        has_an_address = is_plain and type(tensor) is torch.Tensor and tensor.is_contiguous()
        if has_an_address and tensor.is_cuda and has_triton():
            alike[_by_address, tensor.device, _WORD[tensor.element_size()]].append(index)
        elif is_plain and not offset and 0 < tensor.nbytes <= COLUMNS * min(tensor.itemsize, 4):
            alike[_by_stacking, tensor.device, tensor.dtype, tensor.shape].append(index)
        else:
            single.add(tensor, offset)
            singles.append(index)
    alone = single.start()
    together = read_later([way([parts[i] for i in indices]) for (way, *_), indices in alike.items()])

    def finish() -> list[int]:
        values: dict[int, int] = {}
        for indices, digests in zip([singles, *alike.values()], [alone(), *together()], strict=True):
            values.update(zip(indices, digests, strict=True))
        return [values[index] & MASK for index in range(len(values))]

    return finish


def _by_stacking(parts: Sequence[tuple[torch.Tensor, int]]) -> torch.Tensor:
    return digest_stacked([tensor for tensor, _ in parts])


def _by_address(parts: Sequence[tuple[torch.Tensor, int]]) -> torch.Tensor:
    """For contiguous tensors on one device whose words have one size."""
    from megatron_det.numerics.digest_triton import digest_many_with_triton

    like = parts[0][0].new_empty(0, dtype=_WORD[parts[0][0].element_size()])
    table = np.array(
        [
            (each.data_ptr(), offset * each.itemsize // like.itemsize, each.nbytes // like.itemsize)
            for each, offset in parts
        ]
    )
    return digest_many_with_triton(like, table, *device_keys(int(table[:, 1:].sum(1).max()), like.device))


class Digests:
    """The digests of many tensors, with one wait for each device.

    `add` enqueues its work on the current stream, so the tensor may be overwritten or freed afterwards.
    """

    def __init__(self) -> None:
        self._values: list[int] = []
        # Results wait on the device in blocks, with the index in `_values` of each slot in use. Each stream
        # has its own, so that none adds to a block that another is still zeroing.
        self._blocks: dict[Any, list[tuple[torch.Tensor, list[int]]]] = {}

    def add(self, tensor: torch.Tensor, offset: int = 0) -> int:
        """Start on `tensor`, and return the index of its digest in the result of `collect`."""
        index = len(self._values)
        if tensor.is_cpu:
            self._values.append(_on_host(host_words(tensor), offset * max(tensor.itemsize // 4, 1)))
            return index
        self._values.append(0)
        words, first = as_words(tensor, offset)
        device = words.device
        if words.numel():
            blocks = self._blocks.setdefault(torch.accelerator.current_stream(device), [])
            if not blocks or len(blocks[-1][1]) == _SLOTS:
                blocks.append((torch.zeros(_SLOTS, dtype=torch.int64, device=device), []))
            block, indices = blocks[-1]
            keys = device_keys(first + words.numel(), device)
            _kernel_for(words.is_cuda)(words, first, *keys, block, len(indices))
            indices.append(index)
        return index

    def collect(self) -> list[int]:
        """Every digest since the last call, in the order of `add`."""
        return self.start()()

    def start(self) -> Callable[[], list[int]]:
        """Enqueue `collect`. Only the result waits."""
        values, streams = self._values, self._blocks
        self._values, self._blocks = [], {}
        for stream in streams:
            if stream != (current := torch.accelerator.current_stream(stream.device)):
                current.wait_stream(stream)
        blocks = [each for found in streams.values() for each in found]
        read = read_later([block for block, _ in blocks])

        def finish() -> list[int]:
            for (_, indices), digests in zip(blocks, read(), strict=True):
                for index, value in zip(indices, digests, strict=False):
                    values[index] = value & MASK
            return values

        return finish


def host_words(tensor: torch.Tensor) -> np.ndarray:
    """`as_words` of a tensor on the host, which must outlive the result. A trace makes thousands of these calls a step.

    `Tensor.numpy` would stop the storage from being resized for good, and FSDP frees parameters that way.
    """
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if is_plain and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        storage, address, size = tensor.untyped_storage(), tensor.data_ptr(), tensor.nbytes
        if address and address + size <= storage.data_ptr() + storage.nbytes():
            return np.frombuffer(_view_of_memory(address, size, _READ_ONLY), _HOST_WORD[tensor.itemsize])
    return np.from_dlpack(as_words(tensor)[0])


def as_words(tensor: torch.Tensor, offset: int = 0) -> tuple[torch.Tensor, int]:
    """The tensor's elements in row-major order as signed words, and `offset` counted in words."""
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    size = tensor.element_size()
    flat = tensor.contiguous().as_strided((tensor.numel(),), (1,))
    return flat.view(_WORD[size]), offset * max(size // 4, 1)


@functools.cache
def _host_keys(parity: int, count: int) -> np.ndarray:
    """Outputs `parity`, `parity + 2`, ... of SplitMix64 from seed 0, made odd."""
    z = (np.arange(count, dtype=np.uint64) * np.uint64(2) + np.uint64(parity + 1)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((z ^ (z >> np.uint64(31))) | np.uint64(1)).view(np.int64)


@functools.cache
def _column_key_halves() -> np.ndarray:
    """Two rows of int32, such that a key is `low + 2**32 * high`."""
    keys = _host_keys(0, COLUMNS)
    low = keys.astype(np.int32)
    return np.stack([low, ((keys - low) >> 32).astype(np.int32)])


@functools.cache
def _uploaded_keys(parity: int, count: int, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(_host_keys(parity, count)).to(device)


def _table_rows(end: int) -> int:
    """A power of two, so that few tables are ever made."""
    return max(1 << (end // COLUMNS).bit_length(), 4096)


def device_keys(end: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """The row keys for positions below `end`, and the column keys."""
    return _uploaded_keys(1, _table_rows(end), device), _uploaded_keys(0, COLUMNS, device)


def _rectangles(first: int, count: int, max_rows: int) -> Iterator[tuple[slice, slice, slice]]:
    """Cut `count` words at position `first` into rectangles: the words, rows and columns of each."""
    done = 0
    while done < count:
        row, column = divmod(first + done, COLUMNS)
        width = min(COLUMNS - column, count - done)
        height = min((count - done) // COLUMNS, max_rows) if width == COLUMNS else 1
        yield slice(done, done + height * width), slice(row, row + height), slice(column, column + width)
        done += height * width


def _on_host(words: np.ndarray, first: int) -> int:
    row_keys, column_keys = _host_keys(1, _table_rows(first + words.size)), _host_keys(0, COLUMNS)
    if words.itemsize == 4 and (loops := host_loops()):
        return loops.digest(words, first, row_keys, _column_key_halves())
    total = 0
    for span, rows, columns in _rectangles(first, words.size, words.size):
        # einsum widens the words through a small buffer, and never makes an int64 copy of them all.
        sums = np.einsum("ij,j->i", words[span].reshape(rows.stop - rows.start, -1), column_keys[columns])
        total += int(sums.dot(row_keys[rows]))
    return total & MASK


def add_with_torch(
    words: torch.Tensor,
    first: int,
    row_keys: torch.Tensor,
    column_keys: torch.Tensor,
    out: torch.Tensor,
    slot: int,
) -> None:
    """Add the digest of `words` to `out[slot]` with torch's own operators, on any device."""
    for span, rows, columns in _rectangles(first, words.numel(), _SCRATCH_ROWS):
        sums = (words[span].view(rows.stop - rows.start, -1) * column_keys[columns]).sum(dim=1)
        out[slot].add_((sums * row_keys[rows]).sum())


@functools.cache
def _kernel_for(is_cuda: bool) -> Kernel:
    if not (is_cuda and has_triton()):
        return add_with_torch
    from megatron_det.numerics.digest_triton import add_with_triton

    return add_with_triton
