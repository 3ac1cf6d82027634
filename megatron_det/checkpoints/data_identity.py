"""Short digests that tell whether a resume reads the same data, in the same order, wherever it now lies."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from megatron_det.compat.classes import is_a

CONTENT, ORDER = "data_content", "data_order"
ARGUMENTS = ("data_path", "train_data_path", "data_args_path", "per_split_data_args_path", "split")
"""Megatron's arguments that say where the training data is."""

_BLOCKS, _BLOCK = 16, 2**14
_ENTRIES = 256


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def of_paths(value: Any) -> Any:
    """`value`, with each file or indexed dataset that it names replaced by a digest of its content."""
    if isinstance(value, list | tuple):
        with ThreadPoolExecutor(16) as threads:  # a blend has thousands, on a network file system
            return list(threads.map(of_paths, value))
    if not isinstance(value, str | os.PathLike):
        return value if isinstance(value, int | float) else None
    value = os.fsdecode(value)
    found = [_of_file(value + suffix) for suffix in ("", ".bin", ".idx") if os.path.isfile(value + suffix)]
    return digest(found) if found else value


def _of_file(path: str) -> str:
    """Its size, and blocks at even distances from its first byte to its last. They cover a small file."""
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            starts = {max(size - _BLOCK, 0) * block // (_BLOCKS - 1) for block in range(_BLOCKS)}
            content = hashlib.sha256(str(size).encode())
            for start in sorted(starts):
                content.update(os.pread(file.fileno(), _BLOCK, start))
            return content.hexdigest()
    except OSError:  # whoever needs the file will say so
        return path


def of_dataset(dataset: Any, arguments: Mapping[str, Any]) -> dict[str, str]:
    """Megatron's GPT datasets and their blends are read. Any other is known by the arguments alone."""
    parts = list(_parts(dataset))
    length = arguments.get("train_samples") or arguments.get("train_iters")
    if not all(is_a(part, "GPTDataset") and hasattr(part, "shuffle_index") for part in parts):
        return {CONTENT: digest(of_paths([arguments.get(name) for name in ARGUMENTS])), ORDER: digest(length)}
    sources = of_paths([getattr(part.dataset, "path_prefix", None) for part in parts])
    weights = [float(weight) for weight in getattr(dataset, "weights", ())]
    content = [sources, weights, [_ends(part.indices) for part in parts]]
    order: list[Any] = [
        part.num_samples  # its indices have not been mapped yet
        if part.shuffle_index is None
        else [_ends(part.shuffle_index), _ends(part.document_index)]
        for part in parts
    ]
    if arguments.get("dataloader_type") == "cyclic":  # it shuffles again, over the whole length
        order.append(len(dataset))
    return {CONTENT: digest(content), ORDER: digest(order)}


def _parts(dataset: Any) -> Iterator[Any]:
    if is_a(dataset, "BlendedDataset"):
        for part in dataset.datasets:
            yield from _parts(part)
    else:
        yield dataset


def _ends(index: Any) -> list[int]:
    """The length, the first entries and the last. Any other shuffle differs in them."""
    return [len(index), *index[:_ENTRIES].tolist(), *index[-_ENTRIES:].tolist()]
