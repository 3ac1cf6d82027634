"""The specified order on any process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.collectives import reductions
from megatron_det.collectives.arguments import require_dense
from megatron_det.collectives.communicator import run_staged
from megatron_det.collectives.group import is_fixed_order
from megatron_det.collectives.settings import Settings
from megatron_det.collectives.transports import GlooTransport, ListGatherTransport, Transport
from megatron_det.compat.torch import c10d
from megatron_det.errors import InputError


def all_reduce(tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: dist.ProcessGroup | None = None) -> None:
    """`torch.distributed.all_reduce` with the bits of a fixed-order group, whatever `group` is."""
    group = _member_of(group)
    if is_fixed_order(group):
        dist.all_reduce(tensor, op, group)
        return
    transport = _transport(group, [tensor], op)
    body = reductions.all_reduce(transport, [tensor], op, Settings.from_environment().scratch_bytes)
    with torch.inference_mode():
        run_staged(body, [tensor], [tensor], host=transport.host_only)


def reduce_scatter(
    output: Tensor,
    input: Tensor | list[Tensor],
    op: Any = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Reduce-scatter with the bits of a fixed-order group, whatever `group` is.

    `input` is one tensor with a share for each rank, or a list of the shares, which may differ in size.
    """
    group = _member_of(group)
    inputs = [input] if isinstance(input, Tensor) else list(input)
    if is_fixed_order(group):
        if isinstance(input, Tensor):
            c10d.public("reduce_scatter")(output, input, op, group)
        else:
            dist.reduce_scatter(output, inputs, op, group)
        return
    transport, limit = _transport(group, inputs, op), Settings.from_environment().scratch_bytes
    if isinstance(input, Tensor):
        body = reductions.reduce_scatter(transport, [output], inputs, op, limit)
    else:
        body = reductions.reduce_scatter_list(transport, output, inputs, op, limit)
    with torch.inference_mode():
        run_staged(body, inputs, [output], host=transport.host_only)


def _member_of(group: Any) -> Any:
    group = dist.group.WORLD if group is None else group
    if group is None:
        raise InputError("There is no process group. Call torch.distributed.init_process_group first.")
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise InputError(f"Rank {dist.get_rank()} is not in this group. Call this on the group's ranks only.")
    return group


def _transport(group: dist.ProcessGroup, tensors: list[Tensor], op: Any) -> Transport:
    require_dense(tensors, "A fixed-order sum", ("cpu", "cuda"))
    backend = c10d.native_backend_of(group, tensors[0].device) if tensors else None
    kind = {"gloo": GlooTransport, "nccl": Transport}.get(backend or "", ListGatherTransport)
    transport = kind(group, group.rank(), group.size())
    transport.begin(lambda: ([(tensor.dtype, tensor.numel()) for tensor in tensors], c10d.reduction_name(op)))
    return transport
