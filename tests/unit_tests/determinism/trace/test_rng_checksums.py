"""Stored traces have these checksums, so a faster way to read a generator must give the same."""

import random

import numpy as np
import pytest

from megatron_det.trace.rng_checksums import RngChecksums


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.Philox])
def test_numpys_part_is_that_of_its_public_state(kind):
    before, found = np.random.get_bit_generator(), set()
    np.random.set_bit_generator(kind(7))
    try:
        for draws in (0, 1, 700):
            np.random.random(draws)
            words, state = random.getstate()[1], np.random.get_state(legacy=False)["state"]
            expected = hash((words[1], words[-1], state.get("pos", 0), int(state["key"][1]))) & 0xFFFF
            assert RngChecksums()() >> 48 == expected
            found.add((state.get("pos"), int(state["key"][1])))
    finally:
        np.random.set_bit_generator(before)
    assert len(found) == (3 if kind is np.random.MT19937 else 1)
