"""The host's faster fixed-point path against the torch one, which a GPU without Triton takes."""

import pytest
import torch

from megatron_det.numerics import fixed_point


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("count", [1, 2**16, 2**17 + 5])
@pytest.mark.filterwarnings("error")
def test_numpy_and_torch_give_the_same_integers(dtype, count):
    generator = torch.Generator().manual_seed(count)
    scales = 2.0 ** torch.randint(-140, 4, (count + 6,), generator=generator)
    values = torch.randn(count + 6, generator=generator) * scales
    values[-6:] = torch.tensor([0.5, 1.5, -2.5, -0.0, 2**23 - 0.5, 2**23 + 1]) * 2.0**-48
    values = values.to(dtype)[-count:].requires_grad_()
    results = []
    for accumulate in (fixed_point.accumulate_with_torch, fixed_point.accumulate_with_numpy):
        total, peak = torch.ones(count, dtype=torch.int64), torch.zeros((), dtype=torch.int32)
        with torch.no_grad():
            accumulate(total, values, 48, peak)
        results.append((total.numpy().tobytes(), peak.item()))
    assert results[0] == results[1]

    limbs = torch.zeros(2, dtype=torch.int64)
    fixed_point.add_squares_with_torch(limbs, values.detach(), torch.tensor(2.0**17))
    high, low = (limbs - fixed_point.sum_squares([values], 17, values.device)).tolist()
    assert (high << fixed_point.LIMB_BITS) + low == 0
    assert fixed_point.count_nonzero(values) == values.count_nonzero()


@pytest.mark.parametrize("exponent", [-60, 0, 48, 120])
@pytest.mark.parametrize("sign", [1, -1])
def test_numpy_and_torch_agree_on_both_sides_of_the_fast_paths_limit(exponent, sign):
    for steps in (0.5, 1.5, 2.5, 2**51 - 2**27, 2**51, 2**51 + 2**28, 2**60):
        values, results = torch.tensor([steps, 0.25]).mul(sign * 2.0**-exponent), []
        for accumulate in (fixed_point.accumulate_with_torch, fixed_point.accumulate_with_numpy):
            total, peak = torch.zeros(2, dtype=torch.int64), torch.zeros((), dtype=torch.int32)
            accumulate(total, values, exponent, peak)
            results.append((total.tolist(), peak.view(torch.float32).item()))
        assert results == [([sign * round(steps), 0], steps * 2.0**-exponent)] * 2
