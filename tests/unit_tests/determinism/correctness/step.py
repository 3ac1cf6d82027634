"""Forward and backward of one model on one layout, through Megatron's wrappers and schedules."""

import functools

import torch
import torch.distributed as dist

from megatron_det.compat import stack
from megatron_det.model_state.parameters import global_parameters

from . import models  # readies Megatron
from .table import RANKS

# isort: split
from megatron.core import distributed, tensor_parallel
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.transformer.module import Float16Module

MICROBATCHES = 2
SAMPLES = MICROBATCHES * RANKS


class Step:
    """Call it for this rank's losses and reduced gradients. `weights` are those of one rank, by global name."""

    def __init__(self, model, layout, layers, groups, weights=None):
        self.model, self.layout, self.layers, self.groups, self.weights = (
            model,
            layout,
            layers,
            groups,
            weights,
        )
        generator = torch.Generator().manual_seed(0)
        text = torch.randint(
            models.VOCABULARY, (SAMPLES, models.sequence_length(model) + 1), generator=generator
        )
        self.text = self.own_samples(text).to(stack.device())
        self.build()

    def own_samples(self, rows):
        return rows.chunk(self.groups.dp.size())[self.groups.dp.rank()]

    def build(self):
        """Start afresh. That also clears quantisers' scales and histories, and routers' biases."""
        groups = self.groups
        if self.model.uses_engine:
            from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

            FP8GlobalStateManager.reset()
        models.forget_router_losses()
        torch.manual_seed(1)
        tensor_parallel.model_parallel_cuda_manual_seed(
            1 + 100 * groups.pp.rank(),
            tp_rank=groups.tp.rank(),
            ep_rank=groups.ep.rank(),
            etp_rank=groups.expt_tp.rank(),
        )
        self.config = config = models.configure(self.model, self.layout, self.layers)
        chunks = models.build(self.model, config, groups)
        found = global_parameters(chunks)
        self.places = {each.name: (each.parameter.shape, each.tp_rank, each.is_expert) for each in found}
        with torch.no_grad():
            for each in found:
                tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(each.parameter)
                if self.weights is not None:
                    each.parameter.copy_(self.own_slice(each.name, self.weights[each.name]))
                elif each.parameter.dim() == 1:  # zeros and ones would hide a bias that is added twice
                    each.parameter.add_(0.1 * torch.randn_like(each.parameter))
        if self.weights is None:
            self.weights = {each.name: each.parameter.detach().cpu().clone() for each in found}
        self.chunks = [self._wrap(Float16Module(config, chunk) if config.bf16 else chunk) for chunk in chunks]
        config.finalize_model_grads_func = distributed.finalize_model_grads
        if self.layout.ddp.get("overlap_grad_reduce"):
            config.no_sync_func = self.chunks[0].no_sync

    def own_slice(self, name, whole):
        shape, rank, _ = self.places[name]
        return models.slice_like(whole, shape, name, self.config, rank)

    def _wrap(self, module):
        config, groups = self.config, self.groups
        settings = functools.partial(distributed.DistributedDataParallelConfig, **self.layout.ddp)
        if self.layout.wrapper == "torch-fsdp":
            return distributed.TorchFullyShardedDataParallel(
                config, settings(), module, process_group=groups.dp_cp
            )
        if self.layout.wrapper == "megatron-fsdp":
            sharding = settings(
                use_megatron_fsdp=True,
                use_distributed_optimizer=True,
                data_parallel_sharding_strategy="optim_grads_params",
                overlap_grad_reduce=True,
                overlap_param_gather=True,
            )
            return FullyShardedDataParallel(
                config, sharding, module, device=stack.device(), pg_collection=groups
            )
        in_fp32 = settings(grad_reduce_in_fp32=True)
        return distributed.DistributedDataParallel(config, in_fp32, module, pg_collection=groups)

    def __call__(self, training=True):
        for chunk in self.chunks:
            chunk.train(training)
            chunk.zero_grad_buffer()
            chunk.zero_grad()
        batches, groups = self.text.chunk(MICROBATCHES), self.groups
        losses = get_forward_backward_func(groups.pp.size(), self.layout.vpp)(
            forward_step_func=_forward,
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=MICROBATCHES,
            seq_length=self.text.size(1) - 1,
            micro_batch_size=len(batches[0]),
            p2p_communicator=P2PCommunicator(groups.pp, self.config),
            pg_collection=groups,
        )
        return {
            "losses": torch.cat(losses) if losses else None,
            "gradients": {
                each.name: self._gradient(each.parameter) for each in global_parameters(self.chunks)
            },
        }

    def _gradient(self, parameter):
        if self.layout.wrapper == "ddp":
            return parameter.main_grad.clone()
        # Megatron-FSDP gives no gradient where a rank holds nothing of a parameter.
        return torch.zeros(0) if parameter.grad is None else parameter.grad.to_local().clone()

    def unsharded(self, gradients):
        """Join FSDP's shards, which are consecutive runs of elements. A collective."""
        gradients = {name: gradient.float().cpu() for name, gradient in gradients.items()}
        if self.layout.wrapper == "ddp":
            return gradients
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, gradients)
        joined = {}
        for name, (shape, _, is_expert) in self.places.items():
            holders = dist.get_process_group_ranks(self.groups.expt_dp if is_expert else self.groups.dp_cp)
            joined[name] = torch.cat([everyone[rank][name].flatten() for rank in holders]).view(shape)
        return joined


def _forward(batches, chunk):
    text = next(batches)
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(tokens.size(1), device=tokens.device).expand_as(tokens)
    return chunk(tokens, positions, None, labels=labels), _loss


def _loss(losses):
    count = torch.tensor(losses.numel(), dtype=torch.int, device=losses.device)
    return losses.float().sum(), count, losses.detach().float().clone()
