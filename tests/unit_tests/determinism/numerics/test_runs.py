import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.numerics.runs import equal_part, joined


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 8), st.integers(0, 4), st.integers(1, 2))))
def test_joining_keeps_each_element_as_often_as_it_came(cuts):
    """Views of two buffers, which may touch, overlap, leave gaps, be empty or be strided."""
    buffers = torch.arange(12.0), torch.arange(100.0, 112.0)
    views = [buffers[which][start : start + count : step] for which, start, count, step in cuts]
    before, after = ([value for each in found for value in each.tolist()] for found in (views, joined(views)))
    assert sorted(after) == sorted(before)


@given(st.lists(st.integers(0, 9)), st.integers(1, 7))
def test_equal_parts_have_each_element_once(sizes, count):
    parts = [
        [(index, at) for index, start, stop in equal_part(sizes, part, count) for at in range(start, stop)]
        for part in range(count)
    ]
    assert [each for part in parts for each in part] == [
        (i, at) for i, n in enumerate(sizes) for at in range(n)
    ]
    assert max(map(len, parts)) - min(map(len, parts)) <= 1


def test_the_gradients_of_a_bucket_are_joined_without_a_copy():
    bucket = torch.zeros(2**16 + 64)
    (run,) = joined([each.view(-1, 64) for each in reversed(bucket[64:].split(1024))])
    assert (run.data_ptr(), run.numel()) == (bucket[64:].data_ptr(), 2**16)
