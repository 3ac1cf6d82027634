import os
import time

import pytest
import torch.distributed as dist

from megatron_det.testing import RankError, run_on_ranks


def _gather_ranks(offset):
    seen = [None] * dist.get_world_size()
    dist.all_gather_object(seen, dist.get_rank() + offset)
    return dist.get_rank(), seen


def _rank_one_misbehaves(how):
    if os.environ["RANK"] == "1":
        if how == "raises":
            raise KeyError("planted")
        if how == "dies":
            os._exit(3)
    time.sleep(600)


def test_results_come_back_in_rank_order():
    assert run_on_ranks(_gather_ranks, 3, 10) == [(rank, [10, 11, 12]) for rank in range(3)]


@pytest.mark.parametrize(
    ("how", "timeout", "message"),
    [
        ("raises", 300, r"(?s)rank 1 failed.*planted"),
        ("dies", 300, "rank 1 died"),
        ("hangs", 1, "did not finish"),
    ],
)
def test_a_fault_on_one_rank_ends_them_all(how, timeout, message):
    with pytest.raises(RankError, match=message):
        run_on_ranks(
            _rank_one_misbehaves, 2, how, backend=None if how == "hangs" else "gloo", timeout=timeout
        )
