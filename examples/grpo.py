"""A small GRPO loop on Ray's actors and Megatron's schedules, with dynamic batching and a reference model.

megatron-det verify examples/grpo.py --actors 3 --deterministic-collectives
megatron-det run examples/grpo.py --actors 3 --reference-layout current --save saved --rollouts 2 --run-dir runs/rl
megatron-det run examples/grpo.py --actors 1 --reference-layout current --load saved --run-dir runs/rl

Only the last needs anything of megatron_det in the loop: `data_parallel_ranks`, in `Worker.microbatches`.
"""

import argparse
import contextlib
import math
import os
import socket
import tempfile
from pathlib import Path

import reloadable_groups
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, distributed, tensor_parallel
from megatron.core import parallel_state as mpu
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

import megatron_det

VOCABULARY, LONGEST, PROMPTS, GROUP, TOKENS_IN_A_MICROBATCH = 32, 12, 3, 4, 14


def build_model(dropout=0.0):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        hidden_dropout=dropout,
        attention_dropout=0.0,
        calculate_per_token_loss=True,
        finalize_model_grads_func=distributed.finalize_model_grads,
    )
    return GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(), VOCABULARY, LONGEST).cuda()


def trainable(model):
    chunks = [
        distributed.DistributedDataParallel(model.config, distributed.DistributedDataParallelConfig(), model)
    ]
    return chunks, get_megatron_optimizer(OptimizerConfig(lr=1e-2), chunks, use_gloo_process_groups=False)


def logits(model, tokens):
    return model(tokens, torch.arange(tokens.size(1)).expand_as(tokens).cuda(), None)


def log_probs(model, batch):
    tokens = batch["tokens"].cuda()
    return logits(model, tokens[:, :-1]).log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)


def score(batches, model):
    return log_probs(model, next(batches)), lambda found, non_loss_data: found


def policy_loss(batches, model):
    batch = next(batches)

    def loss(new):
        mask, advantages, gap = batch["mask"].cuda(), batch["advantages"].cuda(), batch["reference"] - new
        ratio = (new - batch["old"]).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
        total, count = ((0.05 * (gap.exp() - gap - 1) - gain) * mask).sum(), mask.sum().int()
        return total, count, {"loss": torch.stack([total.detach(), count])}

    return log_probs(model, batch), loss


def collate(samples):
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "tokens": pad([torch.tensor(tokens) for tokens, _ in samples], batch_first=True),
        "mask": pad([torch.ones(len(tokens) - 1) for tokens, _ in samples], batch_first=True),
        "advantages": torch.tensor([[advantage] for _, advantage in samples]),
    }


def run_schedule(forward_step, model, batches, **options):
    sizes = {"num_microbatches": len(batches), "seq_length": LONGEST, "micro_batch_size": 1}
    schedule = get_forward_backward_func()
    return schedule(
        forward_step_func=forward_step, data_iterator=iter(batches), model=model, **sizes, **options
    )


@contextlib.contextmanager
def on_the_host(model):
    """Its weights leave the device, which frees their storage."""
    copies = {each: each.detach().to("cpu", copy=True) for each in model.parameters()}
    for each in copies:
        each.untyped_storage().resize_(0)
    yield
    for each, copy in copies.items():
        each.untyped_storage().resize_(copy.nbytes)
        each.data.copy_(copy)


class Worker:
    def __init__(self, rank, size, address, dropout=0.0):
        if gpus := torch.cuda.device_count():
            torch.cuda.set_device(rank % gpus)
        dist.init_process_group("cpu:gloo,cuda:nccl", address, rank=rank, world_size=size)
        reloadable_groups.install()
        mpu.initialize_model_parallel(create_gloo_process_groups=False)
        torch.manual_seed(1)
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        self.policy, self.reference = build_model(dropout), build_model().requires_grad_(False)
        self.reference.load_state_dict(self.policy.state_dict())
        self.model, self.optimizer = trainable(self.policy)

    @torch.no_grad()
    def generate(self, rollout):
        """It stands in for an inference engine. An answer is good if its tokens are even."""
        generator, samples = torch.Generator().manual_seed(rollout), []
        with reloadable_groups.released(), on_the_host(self.reference):
            for prompt in torch.randint(VOCABULARY, (PROMPTS,), generator=generator):
                tokens = prompt.repeat(GROUP, 1)
                for _ in range(LONGEST - 1):
                    odds = logits(self.policy.eval(), tokens.cuda())[:, -1].softmax(-1).cpu()
                    tokens = torch.cat([tokens, odds.multinomial(1, generator=generator)], 1)
                lengths = torch.randint(2, LONGEST + 1 - rollout % 2 * 7, (GROUP,), generator=generator)
                answers = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
                rewards = torch.stack([(each % 2 == 0).float().mean() for each in answers])
                advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
                samples += zip([each.tolist() for each in answers], advantages.tolist(), strict=True)
        return samples

    def microbatches(self, samples):
        """Every rank makes as many as the one with the most tokens needs."""
        mine, size = megatron_det.data_parallel_ranks(mpu.get_data_parallel_group())
        shares = [samples[rank::size] for rank in range(size)]
        most = max(sum(len(tokens) for tokens, _ in share) for share in shares)
        count = min(math.ceil(most / TOKENS_IN_A_MICROBATCH), len(shares[-1]))
        return [collate(shares[rank][index::count]) for rank in mine for index in range(count)]

    def train(self, samples):
        batches = self.microbatches(samples)
        with torch.no_grad():
            options = {"forward_only": True, "collect_non_loss_data": True}
            scores = [
                run_schedule(score, [each.eval()], batches, **options)
                for each in (self.reference, *self.model)
            ]
        for batch, reference, old in zip(batches, *scores, strict=True):
            batch.update(reference=reference, old=old)
        self.model[0].train().zero_grad_buffer()
        self.optimizer.zero_grad()
        run_schedule(policy_loss, self.model, batches)
        return len(batches), float(self.optimizer.step()[1])

    def state(self, is_loading):
        metadata = {"dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True)}
        state = {"model": self.policy.sharded_state_dict(metadata=metadata)}
        return state | {"optimizer": self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)}

    def save(self, folder, rollout):
        Path(folder).mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(self.state(False) | {"rollout": rollout}, folder)

    def load(self, folder):
        state = dist_checkpointing.load(self.state(True), folder)
        self.policy.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return state["rollout"]


def start_ray(home):
    """On the loopback address. Ray asks the cloud's metadata service where it runs, unless it has a cluster file."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    quiet = dict.fromkeys(("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"), "0")
    os.environ.update(quiet, HOME=home, GLOO_SOCKET_IFNAME="lo")
    import ray

    sizes = {"num_cpus": 1, "object_store_memory": 100 * 2**20}
    ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **sizes)
    return ray


def main(home):
    parser = argparse.ArgumentParser()
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--rollouts", type=int, default=4)
    parser.add_argument("--save", type=os.path.abspath)
    parser.add_argument("--load", type=os.path.abspath)
    args, ray = parser.parse_args(), start_ray(home)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    remote = ray.remote(num_cpus=0, num_gpus=min(torch.cuda.device_count(), 1))(Worker)
    workers = [remote.remote(rank, args.actors, address) for rank in range(args.actors)]

    def on_all(method, *values):
        return ray.get([getattr(worker, method).remote(*values) for worker in workers])[0]

    for rollout in range(on_all("load", args.load) if args.load else 0, args.rollouts):
        count, norm = on_all("train", on_all("generate", rollout))
        print(f"rollout {rollout + 1}: {count} microbatches on the first rank, gradient norm {norm:.4f}")
    if args.save:
        on_all("save", args.save, args.rollouts)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
