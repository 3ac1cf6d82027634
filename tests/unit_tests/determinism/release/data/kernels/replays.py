import torch
from ops import doubled

from megatron_det.testing import assert_replays


def test_doubled():
    assert_replays(doubled, (torch.randn(8),))
