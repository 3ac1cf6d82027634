"""Registering `det_gloo` and `det_nccl` with torch.distributed."""

import contextlib
import functools
import os
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from megatron_det.collectives import captures, fp32_accumulation
from megatron_det.collectives.communicator import Communicator
from megatron_det.collectives.engines import Engine, StreamEngine, ThreadEngine
from megatron_det.collectives.group import WATCHDOG_DELAY, FixedOrderGroup, is_fixed_order
from megatron_det.collectives.transports import GlooTransport, Transport
from megatron_det.collectives.with_host import GroupWithHost
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import backend_names, c10d

WITH_HOST = "det_nccl_with_host"

patches = Patches()


def register_backends() -> None:
    """Make `det_gloo` and `det_nccl` valid for `init_process_group` and `new_group`. Idempotent."""
    if "det_gloo" not in dist.Backend.backend_list:
        dist.Backend.register_backend("det_gloo", _create_gloo, extended_api=True, devices=["cpu", "cuda"])
        register_stream_backend("det_nccl", ("cuda",), c10d.new_nccl)
        register_stream_backend(WITH_HOST, ("cuda",), c10d.new_nccl, with_host=True)
    if not patches:
        c10d.group_batched_p2p(patches, is_fixed_order)
        c10d.route_all_gather_out(patches, is_fixed_order)
        backend_names.accept_monitored_barrier(patches, is_fixed_order)
        backend_names.replace_megatrons_native_groups(patches, is_fixed_order)
        captures.install(patches)
        fp32_accumulation.install(patches, is_fixed_order)


def register_stream_backend(
    name: str, devices: tuple[str, ...], new_native: Callable[..., Any], *, with_host: bool = False
) -> None:
    """Register `det_nccl`'s logic over `new_native(spec, timeout, options)`, which behaves as NCCL does."""
    create = functools.partial(_create_with_host if with_host else _create_nccl, name, devices, new_native)
    dist.Backend.register_backend(name, create, extended_api=True, devices=[*devices, *["cpu"] * with_host])


def _create_with_host(
    name: str, devices: tuple[str, ...], new_native: Callable[..., Any], spec: Any, options: Any
) -> FixedOrderGroup:
    group: Any = _create_nccl(name, devices, new_native, spec, options, GroupWithHost)
    shared = {
        key: getattr(spec, key) for key in ("group_rank", "group_size", "timeout", "global_ranks_in_group")
    }
    own = {"store": dist.PrefixStore("host", spec.store), "group_id": f"{spec.group_id} on the host"}
    group.host = _create_gloo(types.SimpleNamespace(**shared, **own), None)
    return group


def _create_gloo(spec: Any, options: Any) -> FixedOrderGroup:
    store, rank, size, timeout = spec.store, spec.group_rank, spec.group_size, spec.timeout

    def connect() -> Transport:
        with _threads_do_not_preempt():
            return GlooTransport(dist.ProcessGroupGloo(store, rank, size, timeout=timeout), rank, size)

    return FixedOrderGroup("det_gloo", ("cpu", "cuda"), _communicator(spec, connect, ThreadEngine()), options)


@contextlib.contextmanager
def _threads_do_not_preempt() -> Iterator[None]:
    """Threads that start in this block get Linux's batch policy: the same share of CPU, and no preempting.

    gloo's socket thread spins while another thread holds a connection's lock. When cores are scarce and its
    wake-up has preempted the holder, it spins for a whole time slice: milliseconds for each message.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _create_nccl(
    name: str,
    devices: tuple[str, ...],
    new_native: Callable[..., Any],
    spec: Any,
    options: Any,
    kind: type[FixedOrderGroup] = FixedOrderGroup,
) -> FixedOrderGroup:
    # NCCL connects on first use, so this is cheap, but it must happen now: it may be part of a split.
    native = new_native(spec, spec.timeout + WATCHDOG_DELAY, options)
    transport = Transport(native, spec.group_rank, spec.group_size)
    transport.joins_stream = True
    transport.most_ctas = c10d.most_ctas(native)
    # Two operands have one order. A ring adds them as we do, where a switch need not keep subnormals.
    transport.sums_floats = spec.group_size <= 2 and os.environ.get("NCCL_ALGO", "").lower() == "ring"
    engine = StreamEngine(high_priority=getattr(options, "is_high_priority_stream", False))
    owner = _communicator(spec, [transport].pop, engine)
    owner.connect()
    return kind(name, devices, owner, getattr(native, "options", options))


def _communicator(spec: Any, connect: Callable[[], Transport], engine: Engine) -> Communicator:
    # torch gives the default group no list of ranks.
    ranks = tuple(spec.global_ranks_in_group or range(spec.group_size))
    return Communicator(spec.group_id, ranks, spec.group_rank, spec.store, spec.timeout, connect, engine)


def fixed_order_backend(native: str) -> str:
    """The name of the backend that orders the sums of "nccl" or "gloo". It is then registered."""
    register_backends()
    return f"det_{native}"
