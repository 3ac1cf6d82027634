import math
import os
import subprocess
import sys
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.invariance.norms import count_zeros, exact_norm
from megatron_det.numerics import fixed_point

floats = st.floats(-1000, 1000, width=32)


def _sum(terms, exponent=48):
    total, peak = torch.zeros(len(terms[0]), dtype=torch.int64), torch.zeros((), dtype=torch.int32)
    for term in terms:
        fixed_point.accumulate(total, term, exponent, peak)
    return total, peak.view(torch.float32).item()


@given(st.lists(floats, min_size=1, max_size=8), st.integers(0, 48))
def test_the_sum_is_that_of_each_term_rounded_to_the_grid(terms, exponent):
    total, peak = _sum([torch.tensor([term]) for term in terms], exponent)
    assert total.item() == sum(round(Fraction(term) * 2**exponent) for term in terms)
    assert peak == max(map(abs, terms))


@given(st.integers(0, 99), st.integers(1, 5), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_a_receiver_gets_what_the_senders_integers_would_give(seed, count, dtype):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randn(count, 300, generator=generator) * 2.0 ** torch.randint(
        -24, 8, (300,), generator=generator
    )
    rows, (out, expected) = rows.to(dtype), torch.empty(2, 300, dtype=dtype)
    total, peak = _sum(rows, 20)
    fixed_point.to_float(expected, total, 20)
    assert fixed_point.sum_rows(rows, out, 20).view(torch.float32) == peak
    assert torch.equal(out.view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(out, (total.double() / 2**20).float().to(dtype))


@given(st.integers(0, 99), st.integers(1, 9), st.integers(-60, 120), st.integers(0, 58))
def test_the_hosts_sum_in_floats_has_the_integers_bits_at_any_size(seed, count, exponent, bits):
    """From half a grid step, with its ties and negative zeros, to past what float64 adds exactly."""
    generator = torch.Generator().manual_seed(seed)
    steps = torch.randint(-(2**24), 2**24, (count, 200), generator=generator).double()
    steps *= 2.0 ** (torch.randint(-2, bits + 1, steps.shape, generator=generator) - 24).double()
    steps[:, 0], steps[:, 1], steps[:, 2] = -0.25, 0.5, 1.5
    # One more than a tie of float32, which a sum that is rounded twice loses.
    steps[:, 3] = torch.tensor([2.0**bits, 2.0 ** (bits - 24), 1, *[0] * 6])[:count]
    rows, expected = (steps * 2.0**-exponent).float(), torch.empty(200)
    total, peak = _sum(rows, exponent)
    fixed_point.to_float(expected, total, exponent)
    assert fixed_point.sum_rows(list(rows), rows[-1], exponent).view(torch.float32) == peak
    assert torch.equal(rows[-1].view(torch.int32), expected.view(torch.int32))


@pytest.mark.parametrize("exponent", [-100, -41, -33, -32, 0, 30, 62, 63, 70, 127])
def test_the_hosts_squares_are_those_of_torch_at_any_scale(exponent):
    generator = torch.Generator().manual_seed(0)
    values = torch.rand(70_000, generator=generator) * 2.0 ** torch.randint(
        -30, 24, (70_000,), generator=generator
    )
    values = (values.double() * 2.0**-exponent).float()
    plain = torch.zeros(2, dtype=torch.int64)
    fixed_point.add_squares_with_torch(plain, values, torch.tensor(2.0**exponent))
    ours = fixed_point.sum_squares(values.split(50_000), exponent, values.device)
    totals = [(high << fixed_point.LIMB_BITS) + low for high, low in (plain.tolist(), ours.tolist())]
    assert totals[0] == totals[1] > 2**46


def test_order_changes_a_float_sum_and_not_ours():
    terms = list(torch.randn(5, 100_000, generator=torch.Generator().manual_seed(0)))
    assert not torch.equal(sum(terms), sum(reversed(terms)))
    assert torch.equal(_sum(terms)[0], _sum(terms[::-1])[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_peak_keeps_nan_above_infinity_above_every_number(dtype):
    number, infinity, nan = (
        torch.tensor([0.0, value], dtype=dtype) for value in (3e38, -math.inf, -math.nan)
    )
    assert _sum([infinity, number])[1] == math.inf
    assert math.isnan(_sum([nan, infinity, number])[1])


@given(
    st.integers(0, 99),
    st.lists(st.integers(0, 70_000), max_size=4),
    st.sampled_from([1e-30, 1e-6, 1, 1e6, 1e30]),
)
def test_a_norm_does_not_depend_on_the_cuts(seed, cuts, scale):
    values = torch.randn(70_000, generator=torch.Generator().manual_seed(seed)) * scale
    norm = exact_norm([values], ())
    assert exact_norm(values.tensor_split(sorted(cuts))[::-1], ()) == norm
    assert norm == pytest.approx(values.double().norm().item(), rel=2**-23, abs=0)


def test_zeros_are_counted_exactly_beyond_float32s_integers():
    tensors = [torch.zeros(1).expand(2**24), torch.tensor([0.0, -0.0, 1e-30]), torch.zeros(1)]
    assert count_zeros(tensors, ()) == 2**24 + 3 != torch.tensor(2.0**24 + 3).item()


def check_triton_against_torch(device):
    from megatron_det.numerics import fixed_point_triton as fused

    generator = torch.Generator().manual_seed(0)
    values = torch.randn(9001, generator=generator) * 2.0 ** torch.randint(
        -60, 4, (9001,), generator=generator
    )
    values[:6] = torch.tensor([0.5, 1.5, -2.5, -0.0, 2**23 - 0.5, 2**23 + 1]) * 2.0**-48
    for dtype in (torch.float32, torch.bfloat16):
        results = []
        for on, accumulate, add_squares in [
            ("cpu", fixed_point.accumulate_with_torch, fixed_point.add_squares_with_torch),
            (device, fixed_point.accumulate_with_torch, fixed_point.add_squares_with_torch),
            (device, fused.accumulate_with_triton, fused.add_squares_with_triton),
        ]:
            terms = values.to(dtype).to(on)[1:]
            total, limbs = (
                torch.ones(9000, dtype=torch.int64, device=on),
                torch.zeros(2, dtype=torch.int64, device=on),
            )
            peak = torch.zeros((), dtype=torch.int32, device=on)
            accumulate(total, terms, 48, peak)
            add_squares(limbs, terms, torch.tensor(2.0**17, device=on))
            high, low = limbs.tolist()
            results.append((total.tolist(), peak.item(), (high << 31) + low))
        assert results[0] == results[1] == results[2]

        rows, (plain, out) = values.to(dtype)[1:].view(3, -1), torch.empty(2, 3000, dtype=dtype)
        out, peak = out.to(device), torch.zeros((), dtype=torch.int32, device=device)
        fused.sum_rows_with_triton(rows.to(device), out, 48, peak)
        assert fixed_point.sum_rows(rows, plain, 48).item() == peak.item()
        assert torch.equal(out.cpu().view(torch.uint8), plain.view(torch.uint8))
        plain, out = torch.ones(3000, dtype=torch.int64), torch.ones(3000, dtype=torch.int64, device=device)
        fused.sum_rows_with_triton(rows.to(device), out, 48, peak)
        fixed_point.rows_to_grid(rows, plain, 48, peak.cpu())
        assert torch.equal(out.cpu(), plain)


@pytest.mark.needs("triton")
def test_the_triton_kernels_match_torch_in_the_interpreter():
    code = f"from {__name__} import check_triton_against_torch as check; check('cpu')"
    done = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_the_triton_kernels_match_torch_on_a_gpu():
    check_triton_against_torch("cuda")
