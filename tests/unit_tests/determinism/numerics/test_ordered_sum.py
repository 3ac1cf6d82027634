"""The order as arithmetic: torch's operations, and the Triton kernel."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.errors import DeterminismWarning
from megatron_det.numerics.ordered_sum import (
    FUSED_DTYPES,
    _checked_kernel,
    ordered_sum,
    ordered_sum_around,
    ordered_sum_with_torch,
    revealing_data,
)

from ..collectives.reference import expected_sum, operands, raw

needs_triton = pytest.mark.needs("triton")


def summed(rows, function=ordered_sum, **options):
    out = rows.new_empty(rows.shape[1])
    function(rows.clone(), out, **options)
    return out


def with_edge_values(count, columns, dtype):
    rows, limits = operands(count, columns, dtype), torch.finfo(dtype)
    rows[:, 0], rows[:, 1], rows[:, 2], rows[0, 3] = -0.0, limits.smallest_normal / 4, limits.max, -torch.inf
    return rows


def test_five_rows_are_added_as_the_specification_writes_it():
    x = operands(5, 500)
    assert raw(summed(x)) == raw(((x[0] + x[1]) + (x[2] + x[3])) + x[4])
    assert raw(summed(x)) != raw(x[0] + x[1] + x[2] + x[3] + x[4])


@given(st.integers(1, 70), st.integers(4, 90), st.sampled_from(FUSED_DTYPES), st.booleans(), st.data())
def test_every_form_of_the_sum_gives_the_reference_bits(count, columns, dtype, average, data):
    rows = with_edge_values(count, columns, dtype)
    expected = raw(expected_sum(rows, average))
    wide = torch.empty(count * data.draw(st.integers(1, columns)))
    assert raw(summed(rows, average=average)) == raw(summed(rows, average=average, wide=wide)) == expected

    index = data.draw(st.integers(0, count - 1))
    own, out, holed = rows[index].clone(), rows.new_empty(columns), rows.clone()
    holed[index] = torch.nan
    ordered_sum_around(holed, index, own, out, average=average)
    assert (raw(out), raw(own)) == (expected, raw(rows[index]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_narrow_floats_round_once(dtype):
    half_ulp = torch.finfo(dtype).eps / 2
    rows = torch.tensor([[1.0], [half_ulp], [half_ulp]]).to(dtype)
    assert summed(rows).item() == 1 + 2 * half_ulp


def test_an_average_is_a_true_division():
    rows = operands(3, 500)
    assert (
        raw(summed(rows, average=True))
        == raw((summed(rows).double() / 3).float())
        != raw(summed(rows) * (1 / 3))
    )


def test_a_nan_stays_a_nan():
    assert summed(torch.tensor([[1.0, torch.inf], [torch.nan, 1.0], [1.0, -torch.inf]])).isnan().all()


@pytest.mark.parametrize("dtype", FUSED_DTYPES[:3])
def test_the_revealing_data_reveals_another_order(dtype):
    rows = revealing_data((3, 1000), dtype, seed=0)
    assert raw(summed(rows)) != raw(summed(rows.flip(0)))


def check_kernel(device, counts, dtypes):
    from megatron_det.numerics.ordered_sum_triton import ordered_sum_with_triton

    for dtype in dtypes:
        for count, average in zip(counts, [False, True] * len(counts), strict=False):
            rows = with_edge_values(count, 1100 if count < 9 else 37, dtype)
            got = summed(rows.to(device), ordered_sum_with_triton, average=average)
            assert raw(got) == raw(expected_sum(rows, average)), (dtype, count, average)
        if dtype.itemsize == 2:  # Between the levels of a sum, it is not rounded.
            wide = torch.empty(rows.shape[1], device=device)
            ordered_sum_with_triton(rows.to(device), wide, average=average)
            assert raw(wide) == raw(expected_sum(rows.float(), average)), dtype
        rows[0, 0] = torch.nan
        assert summed(rows.to(device), ordered_sum_with_triton, average=average)[0].isnan()


def check_peer_kernel(device, counts, dtypes):
    """The rows lie apart and out of order, some before this rank's own, with NaN between them."""
    from megatron_det.numerics.peer_sum_triton import peer_sum_with_triton

    for dtype in dtypes:
        for count, average in zip(counts, [False, True] * len(counts), strict=False):
            rows = with_edge_values(count, 2100 if count < 9 else 150, dtype)
            places = torch.arange(count).flip(0).roll(1)
            memory = torch.full((count, 3072), torch.nan, dtype=dtype, device=device)
            memory[places, : rows.shape[1]] = rows.to(device)
            distances = ((places - places[1]) * memory[0].nbytes // 256).to(device)
            for result in {dtype, torch.promote_types(dtype, torch.float32)}:
                out = torch.zeros(rows.shape[1] + 2, dtype=result, device=device)
                programs = 2 if average else None
                peer_sum_with_triton(
                    memory[places[1]], distances, out[1:-1], average=average, programs=programs
                )
                assert raw(out[1:-1]) == raw(expected_sum(rows.to(result), average)), (dtype, count, average)
                assert not out[[0, -1]].any()
        memory[places[0], 0], out = torch.nan, memory.new_zeros(rows.shape[1])
        peer_sum_with_triton(memory[places[1]], distances, out)
        assert out[0].isnan(), dtype


@needs_triton
def test_the_kernel_gives_the_reference_bits_under_tritons_interpreter():
    program = f"from {__name__} import *\ncheck_kernel('cpu', [1, 3, 2, 5, 8, 7, 33, 100, 512], FUSED_DTYPES)"
    program += "\ncheck_peer_kernel('cpu', [2, 3, 8, 7, 64, 72], FUSED_DTYPES)"
    subprocess.run([sys.executable, "-c", program], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@needs_triton
@pytest.mark.parametrize(
    ("dtype", "count"), [("fp32", 8), ("bf16", 5), ("fp16", 512), ("fp64", 3), ("fp32", 4096)]
)
def test_the_kernel_compiles_for_sm_90_to_exact_instructions(dtype, count, tmp_path, monkeypatch):
    import triton
    from triton.backends.compiler import GPUTarget

    from megatron_det.numerics.ordered_sum_triton import _ordered_sum_kernel, constants

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    fixed = constants(count, average=True)
    signature = {
        "rows": f"*{dtype}",
        "out": f"*{dtype}",
        "columns": "i32",
        **dict.fromkeys(fixed, "constexpr"),
    }
    source = triton.compiler.ASTSource(_ordered_sum_kernel, signature, fixed)
    kernel = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    assert kernel.asm["cubin"]
    assert "div.rn." in kernel.asm["ptx"]
    assert not [word for word in (".ftz", ".approx", "div.full", "atom.") if word in kernel.asm["ptx"]]


@needs_triton
@pytest.mark.parametrize(
    ("kernel", "complaint"),
    [
        (ordered_sum_with_torch, None),
        (lambda rows, out, average: ordered_sum_with_torch(rows.flip(0), out), "disagrees"),
        (lambda rows, out, average: 1 / 0, "does not run"),
    ],
)
def test_a_kernel_is_used_only_if_it_passes_its_own_check(kernel, complaint, monkeypatch):
    def on_a_copy(rows, out, average):
        kernel(rows.clone(), out, average=average)

    monkeypatch.setattr("megatron_det.numerics.ordered_sum_triton.ordered_sum_with_triton", on_a_copy)
    check = _checked_kernel.__wrapped__
    if complaint is None:
        assert check(torch.device("cpu"), torch.bfloat16, torch.bfloat16, 3, False) is on_a_copy
    else:
        with pytest.warns(DeterminismWarning, match=complaint):
            assert check(torch.device("cpu"), torch.bfloat16, torch.bfloat16, 3, False) is None


@pytest.mark.gpu
@needs_triton
def test_the_kernel_gives_the_reference_bits_on_a_gpu():
    check_kernel("cuda", [3, 5, 8, 100, 4096], FUSED_DTYPES)
    check_peer_kernel("cuda", [2, 3, 8, 7, 64, 72], FUSED_DTYPES)
    with warnings.catch_warnings():
        warnings.simplefilter("error", DeterminismWarning)
        assert _checked_kernel(torch.device("cuda", 0), torch.bfloat16, torch.float32, 5, True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", FUSED_DTYPES)
def test_the_fallback_gives_the_reference_bits_on_a_gpu(dtype):
    rows = with_edge_values(7, 5000, dtype)
    assert raw(summed(rows.cuda(), ordered_sum_with_torch, average=True)) == raw(
        expected_sum(rows, average=True)
    )
