"""One training step on Megatron's own model, DDP, optimizer and pipeline schedules."""

import argparse
import datetime
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.checkpoints import data_identity, metadata_file
from megatron_det.checkpoints.continuity import State
from megatron_det.compat import stack
from megatron_det.compat.megatron import optimizers
from megatron_det.errors import InputError
from megatron_det.numerics.seeds import derive_seed
from megatron_det.process_groups import ProcessGroupCollection
from megatron_det.rules.job import Job
from megatron_det.runtime import setup
from megatron_det.runtime.configuration import Source
from megatron_det.runtime.run import Run
from megatron_det.trainer import arguments, data, model


class Trainer:
    """A GPT on the ranks of the default group. `args` are the flags of `megatron-det pretrain`."""

    def __init__(self, given: argparse.Namespace) -> None:
        self.args = args = argparse.Namespace(**vars(given))
        self.run = run = Run(given)

        def validate() -> None:
            vars(args).update(metadata_file.to_adopt(Job.of(vars(args))))
            vars(args).update(vars(arguments.complete(args, dist.get_world_size())))
            model.choose_implementation(args)

        run.configure(Source(lambda: dict(vars(args)), vars(args).update, seeds_each_step=True), validate)
        settings = run.settings
        self.config = model.transformer_config(args)
        setup.enable_mode(settings, args, self.config)
        self.samples = data.Samples(args)
        run.seen.are_bound_for_a_device = stack.gpu_in_use()

        layout = arguments.layout_of(args, args.world_size)
        shares_a_gpu = stack.gpu_in_use() and dist.get_backend() == "gloo"
        if shares_a_gpu and not settings.fixed_order and layout.pp * layout.ep > 1:
            raise InputError(
                "These ranks share a GPU, so they talk over gloo, which cannot send CUDA tensors between "
                "stages or experts. Pass --deterministic-collectives, or give each rank a GPU."
            )
        timeout = datetime.timedelta(minutes=args.distributed_timeout_minutes)
        sizes = {axis: getattr(layout, axis) for axis in ("tp", "pp", "vpp", "cp", "ep", "etp")}
        self._collection = ProcessGroupCollection.from_layout(
            **sizes, gloo=args.use_distributed_optimizer, deterministic=settings.fixed_order, timeout=timeout
        )
        self.groups: Any = self._collection.deterministic or self._collection

        self.iteration = self.consumed_samples = 0
        self._seed(derive_seed(args.seed))
        with run.building(self.groups):
            chunks = model.build_chunks(args, self.config, self.groups, self.samples.vocab_size)
        model.initialise(chunks, args)
        self.model = model.distribute(chunks, args, self.config, self.groups)
        self.optimizer = model.build_optimizer(self.model, args, self.config, self.groups)
        self.schedule = model.build_schedule(self.optimizer, args)
        self.state = State(self.model, self.optimizer, self.schedule)
        run.built(self.state)
        # The order of the samples follows from the data and the settings, and not from the run's length.
        run.has_data(lambda job: {data_identity.CONTENT: self.samples.identity})

    def step(self) -> dict[str, float]:
        """Train on the next global batch. Every rank gets the same metrics, under Megatron-LM's names."""
        for chunk in self.model:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        # Each step is seeded afresh, so that a resumed run needs no stored generator state.
        self._seed(derive_seed(self.args.seed, self.iteration, self.groups.pp.rank(), self.groups.dp.rank()))
        loss = self._forward_backward()
        _, grad_norm, num_zeros = self.optimizer.step()
        self.schedule.step(increment=1)
        self.iteration += 1
        self.consumed_samples += self.args.global_batch_size
        metrics = {"lm loss": loss, "grad-norm": grad_norm, "params-norm": self._params_norm()}
        # TensorBoard and Megatron's own tools hold float32.
        narrowed = {name: torch.as_tensor(value).float().item() for name, value in metrics.items()}
        return {**narrowed, "num-zeros": int(num_zeros)}

    def start(self) -> None:
        self.run.start(self.state, groups=self.groups)

    def close(self, error: BaseException | None = None) -> None:
        """End the run and release the groups. Another trainer can then be built in this process."""
        try:
            self.run.close(error)
        finally:
            self._collection.destroy()

    def _seed(self, seed: int) -> None:
        from megatron.core import tensor_parallel

        groups = self.groups
        tensor_parallel.model_parallel_cuda_manual_seed(
            seed, tp_rank=groups.tp.rank(), ep_rank=groups.ep.rank(), etp_rank=groups.expt_tp.rank()
        )

    def _forward_backward(self) -> torch.Tensor:
        from megatron.core.pipeline_parallel import get_forward_backward_func
        from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

        args, groups = self.args, self.groups
        mine = self.run.microbatches(groups.dp)
        schedule = get_forward_backward_func(groups.pp.size(), args.virtual_pipeline_model_parallel_size)
        schedule = self.run.schedule(schedule, self.iteration)
        reports = schedule(
            forward_step_func=_forward_step,
            data_iterator=[self.samples.microbatches(self.consumed_samples, mine) for _ in self.model],
            model=self.model,
            num_microbatches=len(mine),
            seq_length=args.seq_length,
            micro_batch_size=args.micro_batch_size,
            p2p_communicator=P2PCommunicator(groups.pp, self.config),
            pg_collection=groups,
        )
        totals = torch.zeros(2, dtype=torch.float64, device=stack.device())
        if reports:
            totals += torch.stack([report["lm loss"] for report in reports]).sum(0, dtype=torch.float64)
            dist.all_reduce(totals, group=groups.dp_cp)
        dist.broadcast(totals, group=groups.pp, group_src=groups.pp.size() - 1)
        return totals[0] / totals[1]

    def _params_norm(self) -> float:
        return self.run.params_norm(self._native_params_norm)

    @torch.no_grad()
    def _native_params_norm(self) -> float:
        squares = 0.0
        for part in optimizers.parts(self.optimizer):
            norms = [torch.zeros((), device=stack.device())]
            if counted := optimizers.counted_parameters(part):
                norms += torch._foreach_norm(counted)
            square = torch.stack(norms).double().square().sum()
            dist.all_reduce(square, group=part.get_grad_stats_parallel_group())
            squares += square.item()
        return math.sqrt(squares)


def _forward_step(batches: Iterator[dict[str, torch.Tensor]], chunk: Any) -> tuple[torch.Tensor, Any]:
    batch = {name: tensor.to(stack.device(), non_blocking=True) for name, tensor in next(batches).items()}
    output = chunk(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return output, functools.partial(_loss, batch["loss_mask"])


def _loss(mask: torch.Tensor, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    total, tokens = (losses.float() * mask).sum(), mask.sum()
    return total, tokens.int(), {"lm loss": torch.stack([total.detach(), tokens])}
