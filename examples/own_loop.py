"""A small trainer on Megatron's schedules. It knows nothing of megatron_det; own_loop_adapter.py adapts it."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, distributed, tensor_parallel
from megatron.core import parallel_state as mpu
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

SEQUENCE, VOCABULARY = 16, 128
TRACKER = "latest_checkpointed_iteration.txt"


def parse_args():
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("--hidden-size", type=int, default=32)
    add("--hidden-dropout", type=float, default=0.1)
    add("--micro-batch-size", type=int, default=2)
    add("--global-batch-size", type=int, default=6)
    add("--pipeline-model-parallel-size", type=int, default=1)
    add("--overlap-grad-reduce", action="store_true")
    add("--ddp-bucket-size", type=int)
    add("--seed", type=int, default=1234)
    add("--train-iters", type=int, default=4)
    add("--eval-interval", type=int, default=2)
    add("--exit-interval", type=int)
    add("--save-interval", type=int)
    add("--save")
    add("--load")
    return parser.parse_args()


def validate_args(args):
    args.world_size = int(os.environ["WORLD_SIZE"])
    args.data_parallel_size = args.world_size // args.pipeline_model_parallel_size
    if args.global_batch_size % (args.micro_batch_size * args.data_parallel_size):
        raise ValueError("The data-parallel ranks cannot share the global batch equally.")


def build_model(args):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=args.hidden_size,
        num_attention_heads=4,
        hidden_dropout=args.hidden_dropout,
        pipeline_model_parallel_size=args.pipeline_model_parallel_size,
        pipeline_dtype=torch.float32,
        deterministic_mode=torch.are_deterministic_algorithms_enabled(),
        finalize_model_grads_func=distributed.finalize_model_grads,
    )
    ends = {"pre_process": mpu.is_pipeline_first_stage(), "post_process": mpu.is_pipeline_last_stage()}
    gpt = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(), VOCABULARY, SEQUENCE, **ends).cuda()
    ddp = distributed.DistributedDataParallelConfig(
        overlap_grad_reduce=args.overlap_grad_reduce, bucket_size=args.ddp_bucket_size
    )
    model = [distributed.DistributedDataParallel(config, ddp, gpt)]
    config.no_sync_func = model[0].no_sync
    return model, get_megatron_optimizer(OptimizerConfig(lr=1e-2), model)


def equal_share(args):
    """The numbers of this rank's microbatches in a global batch."""
    total = args.global_batch_size // args.micro_batch_size
    return range(mpu.get_data_parallel_rank(), total, args.data_parallel_size)


def training_share(args):
    return equal_share(args)


def forward_step(batches, model):
    tokens = next(batches).cuda()
    positions = torch.arange(SEQUENCE).repeat(len(tokens), 1).cuda()

    def loss(losses):
        total, count = losses.sum(), torch.tensor(losses.numel(), dtype=torch.int).cuda()
        return total, count, {"lm loss": torch.stack([total.detach(), count])}

    return model(tokens[:, :-1], positions, None, labels=tokens[:, 1:]), loss


def mean_loss(args, schedule, model, batch, share, forward_only=False):
    """Of the global batch with that number. Only the last stage has it."""
    generator = torch.Generator().manual_seed(batch)
    starts = torch.randint(VOCABULARY, (args.global_batch_size, 1), generator=generator)
    microbatches = ((starts + torch.arange(SEQUENCE + 1)) % VOCABULARY).split(args.micro_batch_size)
    reports = schedule(
        forward_step_func=forward_step,
        data_iterator=(microbatches[number] for number in share),
        model=model,
        num_microbatches=len(share),
        seq_length=SEQUENCE,
        micro_batch_size=args.micro_batch_size,
        forward_only=forward_only,
    )
    if not reports:
        return {}
    totals = torch.stack([report["lm loss"] for report in reports]).sum(0)
    dist.all_reduce(totals, group=mpu.get_data_parallel_group())
    return {"lm loss": totals[0] / totals[1]}


def train_step(args, schedule, model, optimizer, step):
    model[0].zero_grad_buffer()
    optimizer.zero_grad()
    metrics = mean_loss(args, schedule, model, step, training_share(args))
    return {**metrics, "grad-norm": optimizer.step()[1]}


@torch.no_grad()
def evaluate(args, model, step):
    model[0].eval()
    losses = mean_loss(args, get_forward_backward_func(), model, 0, equal_share(args), forward_only=True)
    model[0].train()
    return losses


def state_dict(model, optimizer, is_loading):
    metadata = {"dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True)}
    state = {"model": model[0].module.sharded_state_dict(metadata=metadata)}
    return {**state, "optimizer": optimizer.sharded_state_dict(state, is_loading, metadata=metadata)}


def save_checkpoint(args, model, optimizer, step):
    (folder := Path(args.save, f"iter_{step:07d}")).mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state_dict(model, optimizer, False), str(folder))
    if dist.get_rank() == 0:
        Path(args.save, TRACKER).write_text(str(step))
    dist.barrier()


def load_checkpoint(args, model, optimizer):
    """Returns the number of steps that have been made."""
    if not (args.load and Path(args.load, TRACKER).exists()):
        return 0
    step = int(Path(args.load, TRACKER).read_text())
    state = dist_checkpointing.load(state_dict(model, optimizer, True), f"{args.load}/iter_{step:07d}")
    model[0].module.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    return step


def train(args, model, optimizer, done):
    for step in range(done + 1, args.train_iters + 1):
        metrics = train_step(args, get_forward_backward_func(), model, optimizer, step)
        if dist.get_rank() == args.world_size - 1:
            print(f"step {step}: loss {metrics['lm loss']:.4f}")
        if step % args.eval_interval == 0:
            evaluate(args, model, step)
        if args.save and step % (args.save_interval or args.train_iters) == 0:
            save_checkpoint(args, model, optimizer, step)
        if args.exit_interval and step % args.exit_interval == 0:
            break


def main():
    validate_args(args := parse_args())
    if gpus := torch.cuda.device_count():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl")
    mpu.initialize_model_parallel(pipeline_model_parallel_size=args.pipeline_model_parallel_size)
    torch.manual_seed(args.seed)
    tensor_parallel.model_parallel_cuda_manual_seed(args.seed)
    model, optimizer = build_model(args)
    train(args, model, optimizer, load_checkpoint(args, model, optimizer))
    mpu.destroy_model_parallel()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
