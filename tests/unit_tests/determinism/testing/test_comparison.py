"""The comparison sees every bit, and its report says where."""

import dataclasses
import math
import pickle

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.testing import BitMismatch, assert_same_bytes

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.int64, torch.uint8]


def only_difference(actual, expected):
    with pytest.raises(BitMismatch) as caught:
        assert_same_bytes(actual, expected)
    (difference,) = caught.value.differences
    return difference


@given(st.sampled_from(DTYPES), st.binary(min_size=48, max_size=48), st.integers(0, 48 * 8 - 1))
def test_any_bytes_equal_themselves_and_any_flipped_bit_is_located(dtype, data, bit):
    raw = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    assert_same_bytes(raw.view(dtype), raw.clone().view(dtype))
    flipped = raw.clone()
    flipped[bit // 8] ^= 1 << bit % 8
    difference = only_difference(flipped.view(dtype), raw.view(dtype))
    assert (difference.index[0], difference.count) == (bit // 8 // dtype.itemsize, 1)


@given(st.sampled_from(FLOATS), st.sampled_from([0.0, 1.0, -1.0, 3e-8, -3e-8, 100.0]), st.integers(1, 9))
def test_the_distance_counts_representable_values(dtype, start, steps):
    first = last = torch.tensor([start], dtype=dtype)
    for _ in range(steps):
        last = torch.nextafter(last, torch.tensor([math.inf], dtype=dtype))
    assert only_difference(first, last).ulps == only_difference(last, first).ulps == steps


def test_the_distance_between_extremes_does_not_overflow():
    assert only_difference(math.inf, -math.inf).ulps == 2 * 0x7FF0000000000000
    assert only_difference(torch.tensor(2**63 - 1), torch.tensor(-(2**63))).ulps == 2**64 - 1


def test_the_report_names_the_tensor_the_first_index_the_count_and_the_distance():
    expected = torch.ones(2, 3)
    actual = expected.clone()
    actual[1, 0] += 2**-23
    actual[1, 2] += 3 * 2**-23
    assert str(only_difference({"logits": [actual]}, {"logits": [expected]})) == (
        "value['logits'][0]: 2 of 6 elements differ, by up to 3 ULP; "
        "the first, at [1, 0], is 1.0000001192092896 (0x3f800001), not 1.0 (0x3f800000)"
    )


@pytest.mark.parametrize("wrap", [float, numpy.float32, torch.tensor])
def test_the_sign_of_zero_counts(wrap):
    difference = only_difference(wrap(-0.0), wrap(0.0))
    assert difference.ulps == 0 and "sign of zero" in difference.text


def test_a_nan_equals_itself_and_no_other_payload():
    one, other = torch.tensor([[0x7FC00000], [0x7FC00001]], dtype=torch.int32).view(torch.float32)
    assert_same_bytes(one, one.clone())
    difference = only_difference(one, other)
    assert difference.ulps is None and "0x7fc00001" in difference.text


def test_strides_and_sparsity_do_not_count():
    matrix = torch.arange(6.0).view(2, 3)
    assert_same_bytes(matrix.t().contiguous().t(), matrix)
    assert_same_bytes(matrix.to_sparse(), matrix)
    assert only_difference(matrix.t(), matrix.t().contiguous().flip(1)).index == (0, 0)


@dataclasses.dataclass
class Pair:
    first: object
    second: object


@pytest.mark.parametrize(
    ("actual", "expected", "text"),
    [
        (torch.zeros(2), torch.zeros(2, dtype=torch.int32), "not a torch.int32 tensor"),
        (torch.zeros(2), torch.zeros(1, 2), "shape [1, 2]"),
        (torch.zeros(2), None, "not None"),
        ([1], [1, 2], "value[1]: is missing"),
        ({"a": 1}, {}, "value['a']: was not expected"),
        ({"a": 1, "b": []}, {"a": 1}, "value['b']: was not expected"),
        ([], {}, "is [], not {}"),
        (True, 1, "is True, not 1"),
        (Pair(1, "a"), Pair(1, "b"), "value.second: is 'a', not 'b'"),
        (torch.tensor([True]), torch.tensor([False]), "is True (0x01), not False (0x00)"),
    ],
)
def test_structure_dtype_and_shape_count(actual, expected, text):
    assert text in str(only_difference(actual, expected))


def test_a_comparison_of_nothing_does_not_pass():
    assert_same_bytes([1, []], (1, ()))
    with pytest.raises(ValueError, match="nothing was compared"):
        assert_same_bytes({"gradients": []}, {"gradients": []})


def test_an_opaque_object_is_refused_and_not_compared_by_identity():
    opaque = torch.nn.Linear(1, 1)
    with pytest.raises(TypeError, match="value is a Linear"):
        assert_same_bytes(opaque, opaque)


def test_a_long_report_is_cut_and_survives_pickling():
    with pytest.raises(BitMismatch) as caught:
        assert_same_bytes([0.0] * 20, [1.0] * 20)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert len(copy.differences) == 20
    assert str(copy) == str(caught.value) and str(copy).endswith("and 12 more")
