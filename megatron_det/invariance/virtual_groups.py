"""The members of the reference layout's process groups, for one rank of a launch."""

import math
from collections.abc import Sequence
from typing import Any

from megatron_det.invariance.network import Network
from megatron_det.invariance.placement import Address, Placement, Role
from megatron_det.invariance.shard_groups import ShardGroup


class VirtualGroups:
    """`real` is the launch's collection. `levels` are the sizes of hierarchical context parallelism, if any."""

    def __init__(self, real: Any, placement: Placement, levels: Sequence[int]) -> None:
        self._real, self._placement, self._levels = real, placement, levels
        self._rank: int = real.tp_dp_cp.rank()
        self._addresses = placement.addresses(self._rank)

    def of_a_model(self, index: int, role: Role, network: Network) -> dict[str, Any]:
        """Those that its thread has in place of the launch's, by their names in a collection."""
        placement, real = self._placement, self._real
        whole, threads = placement.whole, len(placement.running(self._rank))

        def group(name: str, rank: int, size: int, stride: int = 1) -> ShardGroup:
            return ShardGroup(
                name, getattr(real, name), _line(self._addresses, rank, size, stride), rank, network
            )

        def across(name: str, hosts: Sequence[int], indices: Sequence[int]) -> ShardGroup:
            members = dict(enumerate((host, each) for host in hosts for each in indices))
            own = hosts.index(self._rank) * len(indices) + index % len(indices)
            return ShardGroup(name, getattr(real, name), members, own, network)

        found: dict[str, Any] = {
            "tp": group("tp", role.rank, whole.tp),
            "tp_cp": group("tp_cp", role.rank, whole.tp * whole.cp),
            "tp_dp_cp": across("tp_dp_cp", range(real.tp_dp_cp.size()), range(threads)),
        }
        if placement.is_in_lockstep:
            found |= self._of_context(role.rank, self._addresses, network)
        if real.ep.size() == placement.launch.ep:
            found["expt_tp"] = group("expt_tp", role.expert_rank, whole.etp)
            found["tp_ep"] = group("tp_ep", role.expert_rank, whole.expert_shards)
            if placement.is_in_lockstep:
                found["ep"] = group("ep", role.expert_rank, whole.ep, whole.etp)
        elif (
            placement.count > 1
        ):  # `ep` is left out: the same threads of the launch's EP ranks share the experts
            host, first = self._rank - real.tp_ep.rank(), index - index % placement.count
            found["expt_tp"] = group("expt_tp", role.rank, whole.tp)
            found["tp_ep"] = across(
                "tp_ep", range(host, host + real.tp_ep.size()), range(first, first + placement.count)
            )
        return found

    def of_a_slot(self, slot: int, network: Network) -> dict[str, Any]:
        """For the thread that runs the script's forward step, once for all of a rank's tensor-parallel shards."""
        placement = self._placement
        addresses = {
            rank: (host, index // placement.count) for rank, (host, index) in self._addresses.items()
        }
        rank = slot * placement.whole.tp + self._real.tp.rank() * placement.count
        return self._of_context(rank, addresses, network)

    def _of_context(self, rank: int, addresses: dict[int, Address], network: Network) -> dict[str, Any]:
        whole = self._placement.whole

        def group(name: str, size: int, stride: int) -> ShardGroup:
            return ShardGroup(
                name, self._real.cp, _line(addresses, rank, size, stride * whole.tp), rank, network
            )

        levels = [group(f"hcp {i}", n, math.prod(self._levels[:i])) for i, n in enumerate(self._levels)]
        return {"cp": group("cp", whole.cp, 1), **({"hcp": levels} if levels else {})}


def _line(addresses: dict[int, Address], rank: int, size: int, stride: int) -> dict[int, Address]:
    """The group of `rank` on an axis of this size and stride."""
    first = rank - rank // stride % size * stride
    return {each: addresses[each] for each in range(first, first + size * stride, stride)}
