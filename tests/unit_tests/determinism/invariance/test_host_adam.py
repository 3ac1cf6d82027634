"""The offloaded optimizer's update does not follow where a shard is cut."""

import torch

from megatron_det.compat.patches import Patches
from megatron_det.invariance import host_adam


def _trained(cut):
    weights, *gradients = torch.randn(4, 3001, generator=torch.Generator().manual_seed(0))
    shards = [shard.clone() for shard in weights.split(cut)]
    optimizer = torch.optim.AdamW(shards, lr=0.1, fused=True)
    for gradient in gradients:
        for shard, part in zip(shards, gradient.split(cut), strict=True):
            shard.grad = part.clone()
        optimizer.step()
    state = [[optimizer.state[shard][name] for shard in shards] for name in ("exp_avg", "exp_avg_sq")]
    return torch.stack([torch.cat(each) for each in (shards, *state)])


def test_every_element_rounds_as_in_the_vector_loop():
    plain = _trained(3001)
    assert not torch.equal(_trained(7), plain)
    with Patches() as patches:
        host_adam.install(patches)
        assert torch.equal(_trained(7), _trained(3001)) and torch.equal(_trained(100), _trained(3001))
        assert torch.equal(_trained(7)[:, :2944], plain[:, :2944])
