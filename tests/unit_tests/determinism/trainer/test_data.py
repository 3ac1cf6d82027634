import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.cpu import startup
from megatron_det.errors import InputError
from megatron_det.trainer.arguments import complete
from megatron_det.trainer.data import Samples

from .runs import arguments

TEXT = "".join(f"Line {i}: naïve café\n" for i in range(40))


def samples(flags=""):
    startup.prepare()
    return Samples(complete(arguments(flags), 1))


def tokens(source, numbers=range(60), first=0):
    return torch.cat([batch["tokens"].cpu() for batch in source.microbatches(first, numbers)])


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "clean.txt"
    path.write_text(TEXT, encoding="utf-8")
    return samples(f"--data-path {path}")


def test_an_epoch_is_the_whole_text_shuffled(text):
    data = TEXT.encode()
    windows = [data[i : i + 16] for i in range(0, len(data) - 16, 16)]
    epoch = [bytes(row.tolist()) for row in tokens(text)[: len(windows)]]
    assert sorted(epoch) == sorted(windows) and epoch != windows


@given(first=st.integers(0, 50), numbers=st.lists(st.integers(0, 9), min_size=1, max_size=4))
def test_a_sample_depends_on_its_position_alone(text, first, numbers):
    everything = tokens(text)
    expected = torch.cat([everything[first + 2 * n : first + 2 * n + 2] for n in numbers])
    assert torch.equal(tokens(text, numbers, first), expected)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\n"), ("utf-8", "\r\n"), ("utf-16", "\r\n")]
)
def test_text_reads_the_same_however_it_was_saved(text, tmp_path, encoding, newline):
    (tmp_path / "saved.txt").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert torch.equal(tokens(samples(f"--data-path {tmp_path}/saved.txt")), tokens(text))


@pytest.fixture
def indexed(tmp_path):
    startup.prepare()
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{tmp_path}/corpus.bin", dtype=np.uint16)
    for start in (300, 400, 500):
        builder.add_document(torch.arange(start, start + 50), [50])
    builder.finalize(f"{tmp_path}/corpus.idx")
    return tmp_path / "corpus"


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx"])
def test_an_indexed_dataset_is_read_in_place(indexed, suffix):
    source = samples(f"--data-path {indexed}{suffix}")
    assert source.vocab_size == 550
    assert tokens(source).min() == 300
    assert sorted(path.name for path in indexed.parent.iterdir()) == ["corpus.bin", "corpus.idx"]


def test_a_token_beyond_the_vocabulary_is_refused(indexed):
    with pytest.raises(InputError, match="--vocab-size is 300"):
        tokens(samples(f"--data-path {indexed} --vocab-size 300"))


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_truncated_indexed_dataset_is_refused(indexed, suffix):
    path = indexed.with_suffix(suffix)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(InputError, match="not a whole indexed dataset"):
        samples(f"--data-path {indexed}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such text file"),
        (b"", "is empty"),
        (b"short", "only 5 tokens"),
        (b"\x89PNG\0\0\xff" * 20, "not text"),
    ],
)
def test_unusable_data_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "data").write_bytes(content)
    with pytest.raises(InputError, match=message):
        samples(f"--data-path {tmp_path}/data")
