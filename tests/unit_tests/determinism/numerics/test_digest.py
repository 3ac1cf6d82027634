import itertools
import os
import subprocess
import sys
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.numerics.digest import (
    COLUMNS,
    MASK,
    Digests,
    add_with_torch,
    as_words,
    device_keys,
    digest,
    digest_all,
)
from tests.unit_tests.determinism.records.reference import splitmix, tensor_digest

DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.int64,
    torch.uint8,
    torch.float8_e4m3fn,
    torch.complex64,
]
SPANS = [(0, 0), (1, 0), (1, 1), (COLUMNS, 0), (5, COLUMNS - 2), (17 * COLUMNS + 3, 7), (9000, 2**32 + 5)]


def random_bits(count, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    data = torch.randint(256, ((count + 1) * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return data.view(dtype)[1:]


def through(kernel, tensor, offset):
    words, first = as_words(tensor, offset)
    out = torch.zeros(3, dtype=torch.int64, device=tensor.device)
    kernel(words, first, *device_keys(first + words.numel(), tensor.device), out, 1)
    assert out[0] == out[2] == 0
    return out[1].item() & MASK


def check_kernel(kernel, device="cpu"):
    for dtype, (count, offset) in itertools.product([torch.float32, torch.bfloat16, torch.uint8], SPANS[1:]):
        tensor = random_bits(count + 1, dtype)
        assert through(kernel, tensor.to(device)[1:], offset) == digest(tensor[1:], offset), (dtype, count)


def test_the_stored_format_is_pinned():
    assert splitmix(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output from seed 0
    assert f"{digest(torch.tensor([1.0, -2.0, 3.0])):016x}" == "40f6c64bd8400000"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("count", "offset"), [(0, 0), (1, 3), (2 * COLUMNS + 9, COLUMNS - 4), (7, 2**32 - 3)]
)
def test_the_digest_follows_its_definition(dtype, count, offset):
    tensor = random_bits(count, dtype)
    assert digest(tensor, offset) == tensor_digest(tensor, offset)


@given(st.sampled_from(DTYPES), st.lists(st.integers(0, 3 * COLUMNS), max_size=4))
def test_the_digests_of_pieces_add_up_to_the_whole(dtype, cuts):
    tensor = random_bits(3 * COLUMNS, dtype)
    edges = itertools.pairwise([0, *sorted(cuts), len(tensor)])
    assert sum(digest(tensor[start:stop], start) for start, stop in edges) & MASK == digest(tensor)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_bit_gives_its_own_digest(dtype):
    data = random_bits(3, dtype).clone().view(torch.uint8)
    seen = {digest(data.view(dtype))}
    for byte, bit in itertools.product(range(len(data)), range(8)):
        flipped = data.clone()
        flipped[byte] ^= 1 << bit
        seen.add(digest(flipped.view(dtype)))
    assert len(seen) == 8 * len(data) + 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_sign_flips_never_cancel(dtype):
    places = [0, 1, 2, COLUMNS, COLUMNS + 1, COLUMNS + 2, 2 * COLUMNS, 2 * COLUMNS + 1]
    seen = set()
    for signs in itertools.product([1.0, -1.0], repeat=len(places)):
        tensor = torch.ones(3 * COLUMNS, dtype=dtype)
        tensor[places] = torch.tensor(signs, dtype=dtype)
        seen.add(digest(tensor))
    assert len(seen) == 2 ** len(places)


def test_order_matters():
    rows = random_bits(4 * COLUMNS).view(4, -1)
    orders = [list(order) for order in itertools.permutations(range(4))]
    assert len({digest(rows[order]) for order in orders}) == len(orders)
    assert len({digest(rows[0, order]) for order in orders}) == len(orders)


def test_strides_and_flags_do_not_matter():
    matrix = torch.arange(12.0, dtype=torch.float64).view(3, 4).requires_grad_()
    views = [matrix.T, matrix[:, 1], matrix[1:2, 1], matrix[2, 2], matrix[0].expand(2, 4), matrix > 3]
    for view in [*views, (matrix * 1j).conj()]:
        assert digest(view) == digest(torch.tensor(view.tolist(), dtype=view.dtype))
    assert digest(matrix.T) != digest(matrix)


def test_scratch_is_bounded():
    tensor = torch.ones(2**22)
    digest(tensor)
    tracemalloc.start()
    digest(tensor)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tensor.nbytes / 32


def test_the_torch_kernel_agrees():
    check_kernel(add_with_torch)


@pytest.mark.needs("triton")
def test_the_triton_kernel_agrees_in_the_interpreter():
    code = (
        f"from {__name__} import check_kernel\n"
        "from megatron_det.numerics.digest_triton import add_with_triton\n"
        f"from {__name__} import check_many_at_once\n"
        "check_kernel(add_with_triton), check_many_at_once('cpu')"
    )
    env = {**os.environ, "TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_reads_each_tensor_when_it_is_added(device):
    tensor, batch = torch.zeros(5, device=device), Digests()
    assert [batch.add(tensor.add_(1)) for _ in range(1500)] == list(range(1500))
    assert batch.collect() == [digest(torch.full((5,), float(n))) for n in range(1, 1501)]
    assert batch.collect() == []


@pytest.mark.gpu
def test_a_gpu_gives_the_digests_of_a_cpu():
    check_kernel(add_with_torch, "cuda")
    for dtype, (count, offset) in itertools.product(DTYPES, [*SPANS, (2**24 + 1, 11)]):
        tensor = random_bits(count, dtype)
        assert digest(tensor.cuda(), offset) == digest(tensor, offset), (dtype, count, offset)


@pytest.mark.gpu
def test_adding_does_not_wait_for_the_gpu():
    tensor, batch = torch.randn(10**6, device="cuda"), Digests()
    expected = digest(tensor)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batch.add(tensor)
        with torch.cuda.stream(torch.cuda.Stream()):
            batch.add(tensor)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert batch.collect() == [expected] * 2


def _assorted():
    values = torch.randn(80_000, generator=torch.Generator().manual_seed(0))
    tensors = [
        values,
        values[3:50],
        values[7:54],
        values[:0],
        values[:12].view(3, 4).t(),
        values[:4096].double(),
    ]
    return [
        (each.to(kind), at) for each in tensors for kind in (each.dtype, torch.bfloat16) for at in (0, 4090)
    ]


def check_many_at_once(device):
    from megatron_det.numerics.digest import _by_address

    for size in (2, 4):
        parts = [
            (t.to(device), at) for t, at in _assorted() if t.is_contiguous() and min(t.itemsize, 4) == size
        ]
        assert [value & MASK for value in _by_address(parts).tolist()] == [
            digest(t.cpu(), at) for t, at in parts
        ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_many_tensors_at_once_get_the_digests_that_each_has_alone(device):
    alone = [digest(*part) for part in _assorted()]
    assert (
        digest_all([(tensor.to(device), at) for tensor, at in _assorted()]) == alone and len(set(alone)) == 21
    )


def test_freed_storage_is_never_read_and_a_digest_leaves_storage_free_to_go():
    tensor = torch.ones(COLUMNS * 2)
    part = tensor[5:]
    assert digest(part) == digest(torch.ones(COLUMNS * 2 - 5))
    for size in (64, 0):
        tensor.untyped_storage().resize_(size)
        with pytest.raises(RuntimeError):
            digest(part)
