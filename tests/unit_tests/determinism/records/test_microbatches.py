"""The losses in each trainer's form of a report. adapters/test_loops.py has the digests."""

import pytest
import torch

from megatron_det.records.microbatches import Microbatches


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (lambda x: {"loss": torch.tensor([x, 2.0])}, 1.0),
        (lambda x: {"loss": [x]}, 2.0),
        (lambda x: {"keys": ["loss"], "values": torch.tensor([2.0, x])}, 1.0),
        (lambda x: {"keys": ["loss"], "values": torch.tensor([0.0, x])}, 6.0),
    ],
    ids=["ms-swift", "verl", "miles", "slime"],
)
def test_a_loss_is_that_of_the_whole_step_whichever_rank_had_each_microbatch(report, expected):
    def recorded(*shares):
        ranks = [Microbatches() for _ in shares]
        for rank, share in zip(ranks, shares, strict=True):
            rank.trained([report(each) for each in share])
        return Microbatches.of_the_step([rank.take() for rank in ranks])

    assert recorded([1.0, 2.0, 3.0]) == recorded([3.0], [1.0, 2.0]) == {"loss": expected}
    assert recorded([1.0, 2.0, 4.0]) != {"loss": expected}
