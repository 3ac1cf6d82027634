"""The digest of a whole job's parameters and optimizer state. docs/formats.md defines it."""

import functools
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from megatron_det.model_state.parameters import Model
from megatron_det.model_state.shards import Shard, owned_shards, replica_scope
from megatron_det.numerics.digest import MASK, digest_later
from megatron_det.numerics.runs import equal_part
from megatron_det.records.exchange import Exchange

Piece = tuple[Shard, int, int]
"""A shard, and the range of its elements to read."""
Known = Mapping[tuple[Shard, str], int]
"""The digests of shards' tensors, by role, that a trace has just taken."""
Shares = tuple[dict[str, tuple[int, int]], int]
"""By signature, the sum of this rank's share and the number of shares; and the sum of the undeclared shards."""


class StateDigest:
    """Splits the job's state so that each element is read by one rank. Every rank constructs it.

    Ranks that hold the same shards find each other by comparing short signatures, so the one scheme serves
    DDP, several optimizer instances, hybrid FSDP and experts, whichever groups they were built on.
    """

    def __init__(
        self, model: Model, optimizer: Any, exchange: Exchange, shards: list[Shard] | None = None
    ) -> None:
        self._exchange = exchange
        self.shards = owned_shards(model, optimizer) if shards is None else shards
        signed, self._undeclared = _families(self.shards)
        held = exchange(list(signed))
        self._assigned: list[Piece] = []
        self._shares: dict[str, tuple[int, int]] = {}
        for name, family in signed.items():
            replicas = [rank for rank, names in enumerate(held) if name in names]
            share = equal_part(
                [shard.numel for shard in family], replicas.index(exchange.rank), len(replicas)
            )
            pieces = [(family[index], start, stop) for index, start, stop in share]
            self._assigned += pieces
            self._shares[name] = len(pieces), len(replicas)

    def start(self, known: Known | None = None) -> Callable[[], Shares]:
        """Enqueue the work on the device. The result is for `combine_shares`. Neither communicates."""
        read = digest_pieces([*self._assigned, *self._undeclared], known)

        def finish() -> Shares:
            terms = iter(read())
            sums = {
                name: (sum(itertools.islice(terms, pieces)) & MASK, holders)
                for name, (pieces, holders) in self._shares.items()
            }
            return sums, sum(terms) & MASK

        return finish

    def local(self, known: Known | None = None) -> tuple[int, int]:
        """This rank's contribution, for `combine`. It does not communicate."""
        sums, undeclared = self.start(known)()
        return sum(total for total, _ in sums.values()) & MASK, undeclared

    @classmethod
    def combine_shares(cls, contributions: Sequence[Shares]) -> str | None:
        """A rank whose model has just changed reads all that it holds. None if it left a share that no rank read."""
        shares: dict[str, list[Sequence[int]]] = defaultdict(list)
        for sums, _ in contributions:
            for name, share in sums.items():
                shares[name].append(share)
        total = 0
        for found in shares.values():
            found = [share for share in found if share[1] == 1][:1] or found
            if len(found) != found[0][1]:
                return None
            total += sum(value for value, _ in found)
        return cls.combine([(total, 0), *((0, undeclared) for _, undeclared in contributions)])

    @staticmethod
    def combine(contributions: Sequence[Sequence[int]]) -> str:
        # Ranks with a bare module read all of it. Those that agree are replicas, and count once.
        total = sum(assigned for assigned, _ in contributions) + sum({whole for _, whole in contributions})
        return f"{total & MASK:016x}"

    def __call__(self) -> str:
        """The digest of the state now, on every rank."""
        return self.combine(self._exchange(self.local()))


class HeldState:
    """The same digest, where each rank reads all that it holds, and replicas find each other in `combine`.

    It needs no agreement between the ranks, and it also covers replicas that differ.
    """

    def __init__(self, shards: list[Shard]) -> None:
        self._signed, self._undeclared = _families(shards)
        self._pieces = [(shard, 0, shard.numel) for family in self._signed.values() for shard in family]

    def local(self, known: Known | None = None) -> tuple[dict[str, int], int]:
        terms = iter(digest_pieces([*self._pieces, *self._undeclared], known)())
        sums = {name: sum(itertools.islice(terms, len(each))) & MASK for name, each in self._signed.items()}
        return sums, sum(terms) & MASK

    @staticmethod
    def combine(contributions: Sequence[Sequence[Any]]) -> str:
        """The first holder's terms, plus how each other holder departs from them."""
        firsts: dict[str, int] = {}
        total = sum({whole for _, whole in contributions})
        for rank, (sums, _) in enumerate(contributions):
            total += key_of(f"rank {rank}") * sum(v - firsts.setdefault(name, v) for name, v in sums.items())
        return f"{(total + sum(firsts.values())) & MASK:016x}"


def _families(shards: list[Shard]) -> tuple[dict[str, list[Shard]], list[Piece]]:
    """The shards that may have replicas, by signature, and those of which nothing says so."""
    families: dict[Any, list[Shard]] = defaultdict(list)
    undeclared: list[Piece] = []
    for shard in shards:
        if shard.of.is_copy or not shard.numel:
            continue
        if (scope := replica_scope(shard)) is None:
            undeclared.append((shard, 0, shard.numel))
        else:
            families[scope, shard.of.is_expert, shard.sharding].append(shard)
    return {signature(key, family): family for key, family in families.items()}, undeclared


def digest_pieces(pieces: Sequence[Piece], known: Known | None = None) -> Callable[[], list[int]]:
    """Each piece's term of the state digest, over its weights and optimizer state. Only the result waits."""
    parts, terms, totals = [], [], [0] * len(pieces)
    for index, (shard, start, stop) in enumerate(pieces):
        name, is_whole = label(shard), stop - start == shard.numel
        for role, tensor in shard.tensors().items():
            key = key_of(f"{name}/{role}")
            if known and is_whole and (shard, role) in known:
                totals[index] = (totals[index] + key * known[shard, role]) & MASK
                continue
            if is_whole or (tensor.numel() != shard.numel and start == 0):
                parts.append((tensor, shard.offset))
            elif tensor.numel() == shard.numel:
                parts.append((tensor.reshape(-1)[start:stop], shard.offset + start))
            else:  # state of another shape, such as a factored moment, goes with the first element
                continue
            terms.append((index, key))
    digests = digest_later(parts)

    def finish() -> list[int]:
        for (index, key), value in zip(terms, digests(), strict=True):
            totals[index] = (totals[index] + key * value) & MASK
        return totals

    return finish


def label(shard: Shard) -> str:
    """The parameter's global name, with what tells its tensor-parallel shards apart."""
    tp = f"@{shard.of.tp_rank}" if shard.of.tp_rank else ""
    return shard.of.name + tp + "".join(f"#{place}" for place in shard.coordinate)


@functools.cache
def key_of(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") | 1


def signature(family: object, shards: Iterable[Shard]) -> str:
    contents = [(label(shard), shard.offset, shard.numel, shard.main is None) for shard in shards]
    return hashlib.sha256(repr((family, contents)).encode()).hexdigest()[:24]
