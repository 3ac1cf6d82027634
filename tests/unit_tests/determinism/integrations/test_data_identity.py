import shutil
import types

import numpy as np
import pytest

from megatron_det.checkpoints import data_identity
from megatron_det.cpu import startup


def write_dataset(prefix, first_token=1):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for document in range(20):
        builder.add_document(np.arange(first_token, first_token + 30 + document), [30 + document])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def identity(prefixes, weights=None, samples=10, split="100,0,0", **arguments):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=8,
        blend=(prefixes, weights),
        split=split,
        tokenizer=types.SimpleNamespace(vocab_size=99, eod=0, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    dataset = BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()[0]
    return data_identity.of_dataset(dataset, arguments)


def differing(a, b):
    return [name for name in a if a[name] != b[name]]


def test_a_dataset_is_known_by_its_content_and_its_shuffle_and_not_by_its_path(tmp_path):
    startup.prepare()
    a, moved, other = (
        write_dataset(tmp_path / name, first) for name, first in zip("abc", (1, 1, 2), strict=True)
    )
    alone, blend = identity([a]), identity([a, other], [1.0, 1.0])
    assert identity([moved], samples=20) == alone
    assert differing(identity([other]), alone) == ["data_content"]
    assert differing(identity([a], samples=500), alone) == ["data_order"]
    assert "data_content" in differing(identity([a], split="50,50,0"), alone)

    assert identity([moved, other], [1.0, 1.0], samples=20) == blend
    assert differing(identity([a, other], [1.0, 2.0]), blend) == ["data_content"]
    short, long = (identity([a, other], [1.0, 1.0], n, dataloader_type="cyclic") for n in (10, 20))
    assert differing(short, long) == ["data_order"]


def test_a_dataset_of_another_class_is_known_by_the_arguments(tmp_path):
    def identity(path, steps=4):
        return data_identity.of_dataset([], {"data_path": ["1", str(path)], "train_iters": steps})

    (tmp_path / "a").write_text("one")
    (tmp_path / "b").write_text("two")
    assert identity(shutil.copy(tmp_path / "a", tmp_path / "moved")) == identity(tmp_path / "a")
    assert differing(identity(tmp_path / "b", 5), identity(tmp_path / "a")) == ["data_content", "data_order"]


@pytest.mark.parametrize(("size", "places"), [(2**18, range(0, 2**18, 4099)), (2**22, [0, 2**22 - 1])])
def test_a_small_file_is_read_whole_and_a_large_one_at_both_ends(tmp_path, size, places):
    found = set()
    for place in places:
        (tmp_path / "data").write_bytes(bytes(place) + b"1" + bytes(size - place - 1))
        found.add(data_identity.of_paths(str(tmp_path / "data")))
    (tmp_path / "data").write_bytes(bytes(size))
    assert len(found | {data_identity.of_paths(str(tmp_path / "data"))}) == len(places) + 1
