"""An install with the compiled loops and one without them give the same bits."""

import os
import shutil
import sysconfig
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.numerics import digest, fixed_point, host_loops
from megatron_det.numerics.digest import COLUMNS
from tests.unit_tests.determinism.numerics.test_digest import random_bits
from tests.unit_tests.determinism.records.reference import tensor_digest

pytestmark = pytest.mark.skipif(
    not (shutil.which("cc") and os.path.exists(f"{sysconfig.get_path('include')}/Python.h")),
    reason="the loops need a C compiler and Python's headers",
)


def with_and_without(function, *args):
    assert host_loops(), "_host_loops.c was not built. Install the package again with pip install -v -e ."
    with pytest.MonkeyPatch.context() as patch:
        for module in (digest, fixed_point):
            patch.setattr(module, "host_loops", lambda: None)
        without = function(*args)
    return function(*args), without


@given(st.integers(0, 99), st.integers(1, 3 * COLUMNS), st.integers(0, 2 * COLUMNS) | st.just(2**32 - 3))
def test_the_digest_is_the_same(seed, count, offset):
    words = random_bits(count, torch.int32, seed)
    ours, plain = with_and_without(digest.digest, words, offset)
    words[seed % count] ^= -(2**31)
    assert ours == plain != digest.digest(words, offset)


@pytest.mark.parametrize("word", [-(2**31), -1, 2**31 - 1])
def test_the_extreme_words_follow_the_definition(word):
    words = torch.full((COLUMNS + 9,), word, dtype=torch.int32)
    assert with_and_without(digest.digest, words, 5) == (tensor_digest(words, 5),) * 2


@pytest.mark.parametrize(("first", "halves"), [(-1, 2), (COLUMNS - 2, 2), (2**63 - 1, 2), (0, 1)])
def test_keys_that_do_not_cover_the_words_are_refused(first, halves):
    words, row_keys = np.ones(3, np.int32), np.ones(1, np.int64)
    assert host_loops().digest(words, COLUMNS - 3, row_keys, np.ones((2, COLUMNS), np.int32)) == 3 + 3 * 2**32
    with pytest.raises(ValueError, match="do not cover"):
        host_loops().digest(words, first, row_keys, np.ones((halves, COLUMNS), np.int32))


@given(
    st.lists(st.floats(-(2**23) + 1, 2**23 - 1, width=32), min_size=1, max_size=40), st.integers(-100, 100)
)
def test_each_square_is_rounded_to_float32_and_then_to_the_grid(steps, exponent):
    values = torch.tensor(steps) * 2.0**-exponent
    expected = sum(round(Fraction(float(np.float32(step) ** 2))) for step in steps)
    for high, low in with_and_without(fixed_point.sum_squares, [values], exponent, values.device):
        assert (int(high) << fixed_point.LIMB_BITS) + int(low) == expected


def test_the_sum_of_squares_goes_past_64_bits():
    values = torch.full((2**19,), 2.0**23 - 2**11)
    for high, low in with_and_without(fixed_point.sum_squares, [values], 0, values.device):
        assert (int(high) << fixed_point.LIMB_BITS) + int(low) == 2**19 * (2**23 - 2**11) ** 2 > 2**64


def _summed(rows):
    rows = rows.clone()
    peak = fixed_point.sum_rows(rows, rows[0], 48)
    return rows[0].numpy().tobytes(), peak.view(torch.float32).item()


@pytest.mark.parametrize("places", [[], [0], [255, 256], [5000, 2**16 + 4096], [2**17 + 4]])
def test_a_sum_in_place_is_the_same_around_terms_too_large_for_float64(places):
    rows = torch.randn(3, 2**17 + 5, generator=torch.Generator().manual_seed(0)) * 2.0**-30
    rows[:, places] = torch.tensor([[2.0**10], [2.0**-48], [-(2.0**10)]])
    ours, plain = with_and_without(_summed, rows)
    assert ours == plain and ours[0] != rows.sum(0).numpy().tobytes()
    assert ours[1] == rows.abs().max() and all(np.frombuffer(ours[0], np.float32)[places] == 2.0**-48)


@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_a_term_that_is_not_finite_reaches_the_peak(value):
    rows = torch.zeros(3, 3000)
    rows[1, 2000] = value
    assert [str(peak) for _, peak in with_and_without(_summed, rows)] == [str(abs(value))] * 2


def test_rows_of_another_length_are_refused():
    with pytest.raises(ValueError, match="differ in length"):
        fixed_point.sum_rows([torch.ones(4), torch.ones(3)], torch.empty(4), 0)


def _moved(values):
    total, peak = torch.arange(values.numel()), torch.zeros((), dtype=torch.int32)
    fixed_point.move(total, values := values.clone(), 48, peak)
    assert not values.view(torch.int32).any()
    return total.tolist(), peak.view(torch.float32).item()


@pytest.mark.parametrize("large", [[], [0], [255, 256], [999]])
def test_moving_to_the_grid_rounds_to_even_and_zeroes_also_around_large_terms(large):
    assert host_loops().move
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)) * 2.0**-30
    values[300:306] = torch.tensor([0.5, 1.5, -2.5, -0.0, 2**51 - 2**27, 2**27 - 2**51]) * 2.0**-48
    values[large] = -(2.0**10)
    expected = [index + round(Fraction(value) * 2**48) for index, value in enumerate(values.tolist())]
    assert with_and_without(_moved, values.view(10, 100)) == ((expected, values.abs().max()),) * 2


def test_a_total_of_another_length_is_refused():
    with pytest.raises(ValueError, match="differ in length"):
        host_loops().move(np.zeros(3, np.int64), np.zeros(4, np.float32), 1.0, 1)
