"""Checking, within one run, that replicas still hold the same bits."""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from torch import nn

from megatron_det.compat.megatron.optimizers import local_values
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError, ReplicaDriftError
from megatron_det.model_state import step_points
from megatron_det.model_state.shards import Shard, replica_scope
from megatron_det.records.aux_state import step_counts
from megatron_det.records.exchange import Exchange
from megatron_det.records.state import digest_pieces, label, signature
from megatron_det.text import name_ranks

_LISTED = 3
_DRIFT = (
    "They apply the same updates, so this is faulty hardware, or code that changes parameters on some ranks only. "
    "Resume from a checkpoint from before the last clean check, and replace that device if the same rank drifts again."
)


class ReplicaCheck:
    """Every rank constructs it. Ranks that hold the same elements of the same parameters are replicas.

    A shard that several ranks update is compared with its optimizer state. Under a distributed optimizer, the
    whole parameters are compared too, and also before the update: the gather after it erases the evidence.
    Replicas also lie along other axes: a norm on each tensor-parallel rank, a tied embedding on two stages.
    """

    def __init__(
        self, chunks: Sequence[nn.Module], shards: list[Shard], exchange: Exchange, patches: Patches
    ) -> None:
        self.is_due = True
        """Whether the step under way may be one that is checked."""
        self._exchange = exchange
        self._has_passed = False
        self._tp_rank = max((shard.of.tp_rank for shard in shards if not shard.of.is_expert), default=0)
        families: dict[Any, list[Shard]] = collections.defaultdict(list)
        for shard in shards:
            kin: tuple[Any, ...] = replica_scope(shard), shard.of.is_expert, shard.sharding
            if step_points.is_replicated_over_tp(shard):
                shard, kin = _on_any_tp_rank(shard), (*kin, "tp")
            if shard.numel:
                families[False, *kin].append(shard)
            if step_points.is_fully_sharded(shard):
                continue
            if getattr(shard.of.parameter, "shared_embedding", False):
                families[bool(shard.sharding), "tied", shard.of.name].append(_whole(shard))
            elif shard.sharding:
                families[True, *kin].append(_whole(shard))
        if biases := [_expert_bias(s) for s in shards if s.of.module._buffers.get("expert_bias") is not None]:
            families[False, "expert bias"] = list({bias.of.name: bias for bias in biases}.values())
        signed = {signature(key, family): (key[0], family) for key, family in families.items()}
        holders = collections.Counter(name for held in exchange(list(signed)) for name in held)
        if max(holders.values(), default=0) < 2:
            raise InputError(
                "--check-replicas has nothing to compare: no two ranks hold the same parameters. Run two or "
                "more data-parallel replicas that are not fully sharded, or drop the flag."
            )
        self._families = {name: family for name, (_, family) in signed.items() if holders[name] > 1}
        self._gathered = {name for name in self._families if signed[name][0]}
        self._stale = self._gathered if any(map(step_points.gathers_late, chunks)) else set()
        self._early: dict[str, list[int]] = {}
        self._digests: dict[str, list[int]] = {}
        if self._gathered and hasattr(chunks[0], "finish_grad_sync"):
            step_points.before_call(chunks[0], "finish_grad_sync", self._before_the_update, patches)

    def local(self) -> dict[str, str]:
        """This rank's contribution, for `judge`. It does not communicate."""
        early, self._early = self._early, {}
        self._digests = {
            name: early.get(name, []) + ([] if name in self._stale else self._digest(name))
            for name in self._families
        }
        return {
            name: hashlib.sha256(repr(each).encode()).hexdigest()[:16] for name, each in self._digests.items()
        }

    def judge(self, step: int, contributions: Sequence[dict[str, str]]) -> None:
        """Raise on every rank, after one more collective, if any replicas disagree."""
        camps: dict[str, dict[str, list[int]]] = collections.defaultdict(dict)
        for rank, families in enumerate(contributions):
            for name, total in families.items():
                camps[name].setdefault(total, []).append(rank)
        if not (split := [name for name in camps if len(camps[name]) > 1]):
            self._has_passed = True
            return
        name = split[0]
        most, *rest = sorted(camps[name].values(), key=len, reverse=True)
        others = sorted(rank for camp in rest for rank in camp)
        details = None
        if self._exchange.rank in (most[0], others[0]):
            details = [label(shard) for shard in self._families[name]], self._digests[name]
        reports, tp_ranks = zip(*self._exchange((details, self._tp_rank)), strict=True)
        (names, theirs), (_, ours) = reports[most[0]], reports[others[0]]
        pairs = enumerate(zip(theirs, ours, strict=False))
        drifted = list(dict.fromkeys(names[index % len(names)] for index, (a, b) in pairs if a != b))
        listed = ", ".join(drifted[:_LISTED]) + f" and {len(drifted) - _LISTED} more" * (
            len(drifted) > _LISTED
        )
        if len(most) > len(rest[0]):
            found = f"{name_ranks(others)} drifted from {name_ranks(most)} in {listed}."
        else:
            found = f"{name_ranks(others)} and {name_ranks(most)} disagree in {listed}. No majority says which drifted."
        is_everywhere = not self._has_passed and len(most) == len(rest[-1])
        cause = _missing_reduction([most, *rest], tp_ranks, step) if is_everywhere else _DRIFT
        raise ReplicaDriftError(f"The replicas differ at step {step}: {found} {cause}")

    def _before_the_update(self) -> None:
        self._early = {name: self._digest(name) for name in self._gathered if self.is_due}

    def _digest(self, name: str) -> list[int]:
        family = self._families[name]
        counts = step_counts(family)
        digests = digest_pieces([(shard, 0, shard.numel) for shard in family])()
        return [digest + int(count or 0) for digest, count in zip(digests, counts(), strict=True)]


def _missing_reduction(camps: Sequence[Sequence[int]], tp_ranks: Sequence[int], step: int) -> str:
    """For replicas that have never agreed, and of which none stands out. Each camp holds the same bits."""
    places = [{tp_ranks[rank] for rank in camp} for camp in camps]
    across_tp = len(set().union(*places)) == sum(map(len, places))
    text = (
        "They part evenly at the first check, which points at a missing reduction: these gradients are not summed "
        f"over {'the tensor-parallel ranks' if across_tp else 'these ranks'}. Add that sum to the model, and "
        "see that the ranks start from the same weights."
    )
    return text + " If --check-replicas 1 passes the first steps, suspect the hardware instead." * (step > 1)


def _on_any_tp_rank(shard: Shard) -> Shard:
    return dataclasses.replace(shard, of=dataclasses.replace(shard.of, tp_rank=0))


def _expert_bias(of_router: Shard) -> Shard:
    """Megatron updates it from token counts that it sums over the tensor- and data-parallel ranks."""
    router: Any = of_router.of.module
    name = f"{of_router.of.name.rpartition('.')[0]}.expert_bias"
    found = dataclasses.replace(of_router.of, name=name, parameter=router.expert_bias, tp_rank=0)
    return Shard(found, 0, router.expert_bias.numel(), lambda: router.expert_bias)


def _whole(shard: Shard) -> Shard:
    parameter = shard.of.parameter
    weights = functools.partial(local_values, parameter)
    return dataclasses.replace(
        shard, offset=0, numel=parameter.numel(), weights=weights, main=None, optimizer=None
    )
