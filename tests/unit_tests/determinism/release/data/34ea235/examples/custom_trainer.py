"""A trainer of your own on `ProcessGroupCollection`. Every DP and PP size gives the same bits.

torchrun --standalone --nproc-per-node 3 examples/custom_trainer.py runs/dp3
torchrun --standalone --nproc-per-node 2 examples/custom_trainer.py runs/pp2 --pp 2
megatron-det diff runs/dp3 runs/pp2
"""

import argparse
import functools
import os

import torch
import torch.distributed as dist

import megatron_det

SEQUENCE, MICRO_BATCH, MICROBATCHES, VOCABULARY = 16, 2, 8, 128
parser = argparse.ArgumentParser()
parser.add_argument("run_dir")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
args = parser.parse_args()
args.layout_invariant = True
megatron_det.enable_deterministic_mode(args)  # before Megatron imports Transformer Engine

from megatron.core import distributed, optimizer, tensor_parallel  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.pipeline_parallel import get_forward_backward_func  # noqa: E402
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

if gpus := torch.cuda.device_count():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
megatron_det.register_backends()
dist.init_process_group("det_nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "det_gloo")
pgs = megatron_det.ProcessGroupCollection.from_layout(
    tp=args.tp, pp=args.pp, deterministic=True
).deterministic
invariance = megatron_det.LayoutInvariance(pgs, seed=1234, num_microbatches=MICROBATCHES)

config = TransformerConfig(
    num_layers=2,
    hidden_size=32,
    num_attention_heads=4,
    tensor_model_parallel_size=args.tp,
    pipeline_model_parallel_size=args.pp,
    pipeline_dtype=torch.float32,
    deterministic_mode=True,
    finalize_model_grads_func=distributed.finalize_model_grads,
)
tensor_parallel.model_parallel_cuda_manual_seed(1234)
with invariance.initialising():
    ends = {"pre_process": pgs.pp.rank() == 0, "post_process": pgs.pp.rank() == args.pp - 1}
    spec = gpt_layer_specs.get_gpt_layer_local_spec()
    gpt = GPTModel(config, spec, VOCABULARY, SEQUENCE, pg_collection=pgs, **ends).cuda()
ddp_config = distributed.DistributedDataParallelConfig()
model = distributed.DistributedDataParallel(config, ddp_config, gpt, pg_collection=pgs)
adam = optimizer.get_megatron_optimizer(optimizer.OptimizerConfig(lr=1e-2), [model], pg_collection=pgs)
invariance.attach([model], adam)


def forward_step(numbers, chunk):
    """The data must follow the global microbatch's number. These sequences count upwards from it."""
    positions = torch.arange(SEQUENCE).repeat(MICRO_BATCH, 1).cuda()
    tokens = positions + next(numbers)
    losses = chunk(tokens % VOCABULARY, positions, None, labels=(tokens + 1) % VOCABULARY)
    return losses, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach()})


schedule = functools.partial(
    get_forward_backward_func(args.pp, None),
    model=[model],
    seq_length=SEQUENCE,
    micro_batch_size=MICRO_BATCH,
    p2p_communicator=P2PCommunicator(pgs.pp, config),
    pg_collection=pgs,
)
with megatron_det.Recorder(args.run_dir, model, adam, groups=pgs, arguments=args) as recorder:
    for step in range(1, 6):
        model.zero_grad_buffer()
        adam.zero_grad()
        numbers = (step * MICROBATCHES + number for number in invariance.microbatches)
        reports = invariance.forward_backward(
            schedule, step, forward_step_func=forward_step, data_iterator=numbers
        )
        _, grad_norm, _ = adam.step()
        loss = torch.stack([report["lm loss"] for report in reports]).mean() if reports else None
        recorder.step(step, {"lm loss": loss, "grad-norm": grad_norm})

dist.destroy_process_group()
