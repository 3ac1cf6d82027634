"""Finding out which ranks of a group share a node, through the rendezvous store."""

import json
import os
import socket
from collections.abc import Callable

import torch.distributed as dist

from megatron_det.collectives import schedule
from megatron_det.compat import nvml


def node_of(rank: int, ranks_per_node: int | None, *, over_nvlink: bool = False) -> str:
    """The name of this process's node. `rank` is its global rank. `over_nvlink`, a domain of hosts is one."""
    if ranks_per_node:
        return str(rank // ranks_per_node)
    domain = nvml.domain() if over_nvlink else None
    return domain or os.environ.get("NCCL_HOSTID") or socket.gethostname()


def announce(store: dist.Store, rank: int, size: int, node: str) -> Callable[[], tuple[int, ...]]:
    """Post this rank's node without waiting. The returned function waits for the group's radices.

    The last rank to post reads every name and decides for all, so the store's traffic is linear in the ranks.
    """
    if size < 4:
        return lambda: (size,)
    # A store outlives its groups, and a later group may have the same name.
    prefix = f"nodes/{size}/{store.add(f'nodes/{size}/turns/{rank}', 1)}"
    store.set(f"{prefix}/{rank}", node)
    if store.add(f"{prefix}/posted", 1) == size:
        nodes = store.multi_get([f"{prefix}/{peer}" for peer in range(size)])
        store.set(f"{prefix}/radices", json.dumps(schedule.radices_for(nodes)))
    return lambda: tuple(json.loads(store.get(f"{prefix}/radices")))
