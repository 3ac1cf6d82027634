"""A bad device: one flipped bit, on one rank."""

import dataclasses
import itertools
import os
import time

import torch
import torch.distributed as dist

from megatron_det.model_state.parameters import global_modules
from megatron_det.model_state.shards import owned_shards


def flip(tensor):
    tensor.data[(0,) * tensor.ndim].view(torch.int32).bitwise_xor_(1 << 3)


class _Flipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, is_due):
        ctx.is_due = is_due
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if ctx.is_due():
            flip(gradient)
        return gradient, None


@dataclasses.dataclass(frozen=True)
class Fault:
    rank: int
    module: str
    phase: str
    one_in: int = 1
    """Of so many calls, the last is wrong."""

    def plant(self, model, optimizer):
        if dist.get_rank() != self.rank:
            return
        module, calls = dict(global_modules(model))[self.module], itertools.count(1)
        getattr(self, f"_in_{self.phase}")(module, model, optimizer, lambda: next(calls) % self.one_in == 0)

    def _in_forward(self, module, model, optimizer, is_due):
        def hook(module, args, result):
            if is_due():
                flip(result[0] if isinstance(result, tuple) else result)

        module.register_forward_hook(hook)

    def _in_backward(self, module, model, optimizer, is_due):
        module.register_forward_pre_hook(lambda _, args: (_Flipped.apply(args[0], is_due), *args[1:]))

    def _in_sum(self, module, model, optimizer, is_due):
        """In a row-parallel layer's product, before the ranks add theirs."""
        multiply = module._forward_impl
        module._forward_impl = lambda **given: (flip(product := multiply(**given)), product)[1]

    def _in_optimizer(self, module, model, optimizer, is_due):
        (shard,) = (each for each in owned_shards(model, optimizer) if each.of.parameter is module.weight)
        assert shard.numel
        shard.optimizer.register_step_post_hook(lambda *_: flip(shard.main) if is_due() else None)

    def _in_every_update(self, module, model, optimizer, is_due):
        """In the optimizer's kernel, whoever calls it."""
        kind = type(next(each.optimizer for each in owned_shards(model, optimizer) if each.optimizer))
        update = kind.step.__wrapped__

        def step(self):
            update(self)
            for group in self.param_groups:
                for main in group["params"]:
                    flip(main)

        kind.step = kind.profile_hook_step(step)

    def _in_stall(self, module, model, optimizer, is_due):
        module.register_forward_hook(lambda *_: time.sleep(60) if is_due() else None)

    def _in_death(self, module, model, optimizer, is_due):
        module.register_forward_hook(lambda *_: os._exit(9) if is_due() else None)
