"""Training data: Megatron's GPT datasets over mock tokens, an indexed dataset or a text file."""

import argparse
import functools
import hashlib
import logging
import os
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_det.checkpoints import data_identity
from megatron_det.errors import InputError
from megatron_det.files import read_text

_BYTES = 256
_MOCK_DOCUMENTS = 1024


class _Text:
    """A text file's bytes, with the part of `IndexedDataset`'s interface that `GPTDataset` uses."""

    _DOCUMENT = 2**24  # lengths are int32

    def __init__(self, path: Path) -> None:
        try:
            data = read_text(path).encode()
        except InputError as error:
            # Bytes are tokens in any 8-bit encoding.
            try:
                data = path.read_bytes().replace(b"\r\n", b"\n")
            except OSError:
                raise error from None
        if b"\0" in data:
            raise InputError(f"{path} is not text. Give a text file, or the prefix of a .bin and .idx pair.")
        self._tokens = np.frombuffer(data, dtype=np.uint8)
        starts = np.arange(0, len(data), self._DOCUMENT)
        self.sequence_lengths = np.minimum(len(data) - starts, self._DOCUMENT).astype(np.int32)

    def digest(self) -> str:
        return hashlib.sha256(self._tokens.data).hexdigest()[:16]

    def get(self, idx: int, offset: int = 0, length: int | None = None) -> np.ndarray:
        start = int(idx) * self._DOCUMENT
        end = self.sequence_lengths[idx] if length is None else offset + length
        return self._tokens[start + offset : start + int(end)]


def _open_indexed(prefix: str, vocab_size: int | None) -> tuple[Any, int]:
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    class Indexed(IndexedDataset):
        def __del__(self) -> None:
            """Megatron's prints a traceback for a dataset that failed to open."""

    try:
        dataset = Indexed(prefix)
        tokens = np.memmap(f"{prefix}.bin", dtype=dataset.index.dtype, mode="r")
        if len(tokens) < dataset.sequence_lengths.sum(dtype=np.int64):
            raise ValueError("the .bin file is shorter than its index says")
    except Exception as error:
        raise InputError(
            f"{prefix}.bin and .idx are not a whole indexed dataset ({error or type(error).__name__}). "
            "Build them again with Megatron-LM's preprocess_data.py."
        ) from None
    return dataset, vocab_size or int(tokens.max()) + 1


def _open(path: str, vocab_size: int | None) -> tuple[Any, int]:
    prefix = path.removesuffix(".bin").removesuffix(".idx")
    if os.path.isfile(f"{prefix}.idx") and (prefix != path or not os.path.isfile(path)):
        return _open_indexed(prefix, vocab_size)
    if not os.path.isfile(path):
        raise InputError(
            f"--data-path {path}: there is no such text file, and no {prefix}.idx. Check the path."
        )
    return _Text(Path(path)), vocab_size or _BYTES


class Samples:
    """An endless sequence of samples that depends on the data, the seed and the sequence length alone.

    Each epoch is a Megatron dataset of its own, so a longer run starts with the samples of a shorter one.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        from megatron.core.datasets import gpt_dataset

        logging.getLogger(gpt_dataset.__name__).setLevel(logging.ERROR)  # it warns that it keeps no cache
        self._args, self._epochs = args, dict[int, Any]()
        self._source: Any = None
        self.vocab_size: int = args.vocab_size or _BYTES
        if not args.mock_data:
            self._source, self.vocab_size = _open(args.data_path, args.vocab_size)
        self._tokenizer = types.SimpleNamespace(vocab_size=self.vocab_size, eod=0, unique_identifiers={})
        if args.mock_data:
            self._source = gpt_dataset.MockGPTLowLevelDataset(self._tokenizer)
        lengths = self._source.sequence_lengths[: _MOCK_DOCUMENTS if args.mock_data else None]
        self._documents = np.arange(len(lengths), dtype=np.int32)
        tokens = int(lengths.sum(dtype=np.int64))
        self._per_epoch = (tokens - 1) // args.seq_length
        if self._per_epoch < 1:
            source = "The mock data" if args.mock_data else f"--data-path {args.data_path}"
            raise InputError(
                f"{source} {f'has only {tokens} tokens' if tokens else 'is empty'}, and one "
                f"sample needs {args.seq_length + 1}. Give more data, or lower --seq-length."
            )

    @functools.cached_property
    def identity(self) -> str:
        """A digest of the data, wherever it lies."""
        if isinstance(self._source, _Text):
            return self._source.digest()
        return data_identity.digest(data_identity.of_paths(getattr(self._source, "path_prefix", None)))

    def _epoch(self, number: int) -> Any:
        from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
        from megatron.core.datasets.utils import Split

        if number not in self._epochs:
            # With no blend in its config, each rank builds the indices in memory and writes no cache.
            config = GPTDatasetConfig(
                random_seed=(self._args.seed + 1_000_003 * number) % 2**32,
                sequence_length=self._args.seq_length,
                tokenizer=self._tokenizer,
                reset_position_ids=False,
                reset_attention_mask=False,
                eod_mask_loss=False,
                create_attention_mask=False,
            )
            self._epochs = {n: dataset for n, dataset in self._epochs.items() if n == number - 1}
            self._epochs[number] = GPTDataset(self._source, None, self._documents, None, Split.train, config)
        return self._epochs[number]

    def microbatches(self, first_sample: int, numbers: Sequence[int]) -> Iterator[dict[str, torch.Tensor]]:
        """The given microbatches of the global batch that starts at `first_sample`, on the host."""
        size = self._args.micro_batch_size
        for number in numbers:
            start = first_sample + number * size
            samples = [
                self._epoch(i // self._per_epoch)[i % self._per_epoch] for i in range(start, start + size)
            ]
            batch = torch.utils.data.default_collate(samples)
            if (top := int(max(batch["tokens"].max(), batch["labels"].max()))) >= self.vocab_size:
                raise InputError(
                    f"The data holds token {top}, and --vocab-size is {self.vocab_size}. Raise it."
                )
            yield batch
