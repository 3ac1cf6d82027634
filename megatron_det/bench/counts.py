"""Counting what rank 0 launches to sum a step's gradients: Megatron's own buckets, on meta tensors and fake streams."""

import argparse
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.bench import fake_nccl
from megatron_det.bench.streams import FakeGPU
from megatron_det.collectives import captures, schedule, sums, symmetric_memory
from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.cpu import startup
from megatron_det.invariance.batches import DEFAULT_GRID
from megatron_det.trainer import arguments, model

_META = torch.device("meta")


@dataclasses.dataclass(frozen=True)
class Counts:
    ranks_per_node: int
    symmetric_memory: bool
    sends_and_receives: int
    #: Our sums and copies. NCCL's kernels are not among them.
    kernels: int
    #: NCCL's all-gathers, and the small all-reduces in which ranks meet.
    native_collectives: int
    host_waits: int
    #: By those sends.
    bytes_sent: int
    #: The sum of each stream's peak, with the symmetric memory.
    device_bytes: int


@dataclasses.dataclass(frozen=True)
class Report:
    data_parallel_size: int
    #: On rank 0.
    parameters: int
    buckets: int
    largest_bucket_bytes: int
    scratch_bytes: int
    results: list[Counts]


class _Agreed(symmetric_memory.NVLink):
    """The decisions of a group whose start-up has gone well, which meta tensors cannot make."""

    nodes: Sequence[int]
    gpu: FakeGPU

    def _survey(self, device: torch.device) -> tuple[int, ...]:
        radices = schedule.shared_radices(self.nodes)
        return radices if symmetric_memory.can_share(radices) else ()

    def _connect(self, device: torch.device, radices: tuple[int, ...]) -> symmetric_memory.SymmetricMemory:
        segment = torch.empty(self.held_bytes, dtype=torch.uint8, device=device)
        return symmetric_memory.SymmetricMemory(self._transport, segment, [0] * radices[0], radices)

    def _matches(self, memory: symmetric_memory.SymmetricMemory, operand: Tensor, scatter: Any) -> bool:
        launch = self.gpu.launch
        memory.kernel = lambda row, distances, out, *_: launch("kernels", [row], [out])
        return True


def count(args: argparse.Namespace, node_sizes: Sequence[int]) -> Report:
    """`args` are the trainer's complete flags. This process must have no default group."""
    startup.prepare()
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection

    gpu, layout = FakeGPU(), arguments.layout_of(args, args.world_size)
    with Patches() as patches:
        patches.enter(
            warnings.catch_warnings(action="ignore", category=FutureWarning)
        )  # torch's, to Megatron
        fake_nccl.install(gpu, patches)
        patches.set(stack, "device", lambda: _META)
        patches.set(torch.cuda, "current_device", lambda: _META)
        dist.init_process_group(fake_nccl.BACKEND, store=dist.HashStore(), rank=0, world_size=args.world_size)
        patches.on_undo(dist.destroy_process_group)
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            layout.vpp,
            expert_model_parallel_size=layout.ep,
            expert_tensor_parallel_size=layout.etp,
            create_gloo_process_groups=False,
        )
        patches.on_undo(parallel_state.destroy_model_parallel)
        groups = ProcessGroupCollection.use_mpu_process_groups()
        arguments.settle_implementation(args, engine_usable=False)
        config = model.transformer_config(args)
        config.perform_initialization = False
        with _META:
            chunks = model.build_chunks(args, config, groups, args.vocab_size)
            chunks = model.distribute(chunks, args, config, groups)
        buffers = [buffer for chunk in chunks for buffer in chunk.buffers + chunk.expert_parallel_buffers]
        buckets = [bucket.grad_data.nbytes for buffer in buffers for bucket in buffer.buckets]
        owners = [owner for owner in captures.communicators if owner.is_connected]
        modes = (False, True) if all(owner.settings.symmetric_memory for owner in owners) else (False,)
        if args.reference_layout:
            patches.enter(sums.on_grid(sums.Grid(DEFAULT_GRID, [])))
        return Report(
            args.data_parallel_size,
            sum(parameter.numel() for chunk in chunks for parameter in chunk.parameters()),
            len(buckets),
            max(buckets),
            groups.dp_cp._limit,
            [_step(gpu, chunks, owners, size, mode) for size in node_sizes for mode in modes],
        )


def _step(gpu: FakeGPU, chunks: list[Any], owners: list[Any], node_size: int, symmetric: bool) -> Counts:
    for owner in owners:
        transport, nodes = owner.transport, [rank // node_size for rank in owner.ranks]
        transport.radices, transport.nvlink = schedule.radices_for(nodes), None
        if symmetric:
            limit = owner.settings.scratch_bytes
            transport.nvlink = _Agreed(transport, owner.store, "", limit, owner.has_one_queue)
            transport.nvlink.nodes, transport.nvlink.gpu = nodes, gpu
    gpu.synchronize()
    for stream in gpu.streams:
        stream.peak = stream.used
    for _ in range(2):  # The first prepares kernels and symmetric memory.
        gpu.counts.clear()
        for chunk in chunks:
            chunk.zero_grad_buffer()
            if chunk.ddp_config.overlap_grad_reduce:
                chunk.start_grad_sync()
        for chunk in chunks:
            chunk.finish_grad_sync()
            if chunk.ddp_config.use_distributed_optimizer:
                chunk.start_param_sync(force_sync=True)
    names = ("sends and receives", "kernels", "native collectives", "host waits", "bytes sent")
    found = [*(gpu.counts[name] for name in names), sum(stream.peak for stream in gpu.streams)]
    return Counts(node_size, symmetric, *found)
