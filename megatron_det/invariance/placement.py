"""Which rank of a launch runs which ranks of the reference layout. Nothing here imports torch.

Within a pipeline stage, Megatron numbers ranks by TP, then CP, then DP, and again by expert TP, then EP. A "slot" is
the tensor-parallel ranks that have one CP and one DP rank. A "block" is the fewest neighbouring slots that exchange
nothing with others in a microbatch. A "team" of this launch's slots runs one block at a time, all its ranks together.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

Address = tuple[int, int]
"""A rank of this launch's stage, and one of its threads."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
    """The parallel sizes of one pipeline stage."""

    dp: int
    tp: int = 1
    cp: int = 1
    ep: int = 1
    etp: int = 1

    @property
    def expert_shards(self) -> int:
        return self.ep * self.etp

    @property
    def slots_that_share_experts(self) -> int:
        return math.lcm(self.expert_shards, self.tp) // self.tp

    @property
    def block(self) -> int:
        return math.lcm(self.cp, self.slots_that_share_experts)

    @property
    def ranks_that_share_experts(self) -> int:
        """This many neighbouring data-parallel ranks send their tokens to one set of experts."""
        return self.block // self.cp


class Role(NamedTuple):
    """One model of a rank: its rank in the block, and the rank whose experts it has, which is the same if it runs."""

    rank: int
    expert_rank: int


@dataclasses.dataclass(frozen=True)
class Placement:
    """Each of `launch`'s sizes but DP divides that of `whole`, the reference layout."""

    whole: Sizes
    launch: Sizes
    microbatches: int

    @property
    def count(self) -> int:
        """The tensor-parallel shards on each rank."""
        return self.whole.tp // self.launch.tp

    @property
    def is_megatrons(self) -> bool:
        """Whether each rank has one model, on Megatron's own groups."""
        return dataclasses.replace(self.launch, dp=self.whole.dp) == self.whole

    @functools.cached_property
    def is_in_lockstep(self) -> bool:
        """Whether a rank runs slots other than its own, or has other experts than one shard for each model."""
        whole, launch = self.whole, self.launch
        return (whole.cp, whole.ep, whole.etp) != (launch.cp, launch.ep, launch.etp * self.count)

    @functools.cached_property
    def team(self) -> int:
        """The fewest slots for which every team has a block. 0 if there is no such size."""
        launch, blocks = self.launch, self.whole.dp // self.whole.ranks_that_share_experts
        slots = launch.cp * launch.dp
        if self.whole.slots_that_share_experts % launch.slots_that_share_experts:
            return 0
        sizes = range(launch.block, self.whole.block + 1, launch.block)
        return next((n for n in sizes if slots % n == self.whole.block % n == 0 and slots <= n * blocks), 0)

    @property
    def teams(self) -> int:
        return self.launch.cp * self.launch.dp // self.team

    @property
    def works(self) -> bool:
        """Whether each expert shard is used only on ranks that the launch makes replicas of each other."""
        if not self.team:
            return False
        each = self.whole.expert_shards // self.launch.expert_shards
        if any(len(shards) != each for shards in self._held):
            return False
        data = {frozenset(slot // self.whole.cp for slot in each) for each in self._slots}
        if (
            sum(map(len, data)) > self.whole.ranks_that_share_experts
        ):  # the record counts on all or none in common
            return False
        ranks, tp = range(self.team * self.launch.tp), self.launch.tp
        roles = [self.roles(rank) for rank in ranks]
        dense = [[roles[rank][index].rank % self.whole.tp for index in self.order(rank)] for rank in ranks]
        return all([*dict.fromkeys(dense[rank])] == [*dict.fromkeys(dense[rank % tp])] for rank in ranks)

    def order(self, rank: int) -> list[int]:
        """The indices of `roles`, in an order that gives every replica's parameters the same."""
        shards = [role.expert_rank % self.whole.expert_shards for role in self.roles(rank)]
        return sorted(range(len(shards)), key=shards.__getitem__)

    def slots(self, slot: int) -> list[int]:
        """Those of a block that this slot of the launch runs."""
        return self._slots[slot % self.team]

    def running(self, rank: int) -> list[int]:
        """The ranks of a block that this rank of the launch's stage runs, one in each thread."""
        slot, first = rank // self.launch.tp, rank % self.launch.tp * self.count
        return [each * self.whole.tp + first + i for each in self.slots(slot) for i in range(self.count)]

    def roles(self, rank: int) -> list[Role]:
        """Those that run, and then one for each expert shard that the rank only keeps for its replicas."""
        running, shards = self.running(rank), self.whole.expert_shards
        kept = self._held[rank % self.launch.expert_shards] - {each % shards for each in running}
        return [*(Role(each, each) for each in running), *(Role(running[0], each) for each in sorted(kept))]

    def addresses(self, rank: int) -> dict[int, Address]:
        """Where each rank of a block runs, in the team of this one."""
        size = self.team * self.launch.tp
        team = range(rank - rank % size, rank - rank % size + size)
        return {each: (host, index) for host in team for index, each in enumerate(self.running(host))}

    def share(self, slot: int, microbatches: int, virtual_ranks: int) -> list[range]:
        """For each block that the slot's team runs, the microbatches of the block's first data-parallel rank."""
        width = self.whole.ranks_that_share_experts
        firsts = range(slot // self.team * width, virtual_ranks, self.teams * width)
        return [range(first, microbatches, virtual_ranks) for first in firsts]

    @functools.cached_property
    def _slots(self) -> list[list[int]]:
        period, kinds = self.whole.slots_that_share_experts, self.launch.slots_that_share_experts
        width = self.whole.block // self.team
        by_kind = [
            [slot for slot in range(self.whole.block) if slot % period * kinds // period == kind]
            for kind in range(kinds)
        ]
        return [by_kind[slot % kinds][slot // kinds * width :][:width] for slot in range(self.team)]

    @functools.cached_property
    def _held(self) -> list[set[int]]:
        """The reference layout's expert shards that stand for each of the launch's."""
        held: list[set[int]] = [set() for _ in range(self.launch.expert_shards)]
        for rank in range(self.team * self.launch.tp):
            held[rank % len(held)].update(each % self.whole.expert_shards for each in self.running(rank))
        return held
