"""What the flex dispatcher calls in DeepEP and HybridEP, in torch and with their order of addition.

Both send a token once to each rank that has one of its experts, and add what returns in float32. Within a domain of
neighbouring ranks they add in rank order. Then, with each domain's sum rounded to the tokens' type:

- DeepEP adds the domains in order. Each has 8 ranks.
- HybridEP starts from its own domain's sum, which it does not round, and goes down from there, wrapping around.
  Before it sends a token back, it adds the rank's own experts in order.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError

DEEP_EP_DOMAIN = 8


@dataclasses.dataclass(frozen=True)
class Copies:
    """Each of `count` tokens has a copy for some targets. `tokens` has each target's, in order."""

    tokens: Sequence[Tensor]
    count: int
    domains: Sequence[range]
    """The targets, in the order of addition."""
    rounds_the_first: bool = True

    @classmethod
    def of(cls, wanted: Tensor, domain: int, first: int | None = None) -> "Copies":
        """`wanted` has a row for each token and a column for each target. `first` is HybridEP's own rank."""
        count, size = wanted.shape
        domains = [range(start, min(start + domain, size)) for start in range(0, size, domain)]
        if first is not None:
            domains = [domains[first // domain - back] for back in range(len(domains))]
        tokens = wanted.T.nonzero()[:, 1].split(wanted.sum(0).tolist())
        return cls(tokens, count, domains, first is None)

    @property
    def sizes(self) -> list[int]:
        return list(map(len, self.tokens))

    def spread(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, torch.cat(list(self.tokens)))

    def add_up(self, rows: Tensor) -> Tensor:
        parts, total = (
            rows.split(self.sizes),
            rows.new_zeros(self.count, *rows.shape[1:], dtype=torch.float32),
        )
        for place, domain in enumerate(self.domains):
            partial = torch.zeros_like(total)
            for target in domain:
                partial[self.tokens[target]] += parts[target]
            total += partial.to(rows.dtype) if place or self.rounds_the_first else partial
        return total.to(rows.dtype)


class _Each(torch.autograd.Function):
    """One of `Copies`' two operations, of which each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.other = backward
        return forward(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.other(gradient), None, None


def _spread(copies: Copies, rows: Tensor) -> Tensor:
    return _Each.apply(rows, copies.spread, copies.add_up)


def _add_up(copies: Copies, rows: Tensor) -> Tensor:
    return _Each.apply(rows, copies.add_up, copies.spread)


class _Route:
    """The way of one microbatch's tokens to the ranks of a group, and back."""

    def __init__(self, group: Any, copies: Copies) -> None:
        from megatron.core import tensor_parallel

        self._group, self._copies, self._all_to_all = group, copies, tensor_parallel.all_to_all
        sizes = torch.tensor(copies.sizes, device=copies.tokens[0].device)
        everyones = tensor_parallel.gather_from_sequence_parallel_region(sizes, group=group)
        self._arriving = everyones.view(len(sizes), -1)[:, group.rank()].tolist()

    def there(self, rows: Tensor) -> Tensor:
        return self._all_to_all(self._group, _spread(self._copies, rows), self._arriving, self._copies.sizes)

    def back(self, rows: Tensor) -> Tensor:
        return _add_up(self._copies, self._all_to_all(self._group, rows, self._copies.sizes, self._arriving))


def _deep_ep_dispatch(
    x: Tensor, experts: Tensor, probs: Tensor, num_experts: int, group: Any, **streams: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, _Route]:
    local = num_experts // group.size()
    wanted = (experts[..., None] // local == torch.arange(group.size(), device=x.device)).any(1)
    route = _Route(group, Copies.of(wanted, DEEP_EP_DOMAIN))
    experts = route.there(experts) - local * group.rank()
    is_foreign = (experts < 0) | (experts >= local)
    counts = (experts[..., None] == torch.arange(local, device=x.device)).sum((0, 1)).cpu()
    probs = route.there(probs).masked_fill(is_foreign, 0)
    return route.there(x), experts.masked_fill(is_foreign, -1), probs, counts, route


def _deep_ep_combine(x: Tensor, group: Any, route: _Route, **streams: Any) -> tuple[Tensor, None]:
    return route.back(x), None


def _hybrid_ep_dispatch(
    domain: int,
    *,
    x: Tensor,
    routing_map: Tensor | None,
    probs: Tensor,
    group: Any,
    num_local_experts: int,
    num_permuted_tokens: int | None = None,
    pad_multiple: int | None = None,
    topk_idx: Tensor | None = None,
    **tuning: Any,
) -> tuple[Tensor, Tensor, None, Tensor, tuple[_Route, Copies, Tensor]]:
    if routing_map is None:
        assert topk_idx is not None
        routing_map = (topk_idx[..., None] == torch.arange(probs.shape[1], device=x.device)).any(1)
    wanted = routing_map.view(len(x), group.size(), num_local_experts).any(2)
    route = _Route(group, Copies.of(wanted, domain, group.rank()))
    mine = slice(group.rank() * num_local_experts, (group.rank() + 1) * num_local_experts)
    chosen = route.there(routing_map.to(torch.uint8))[:, mine].bool()
    probs, copies = route.there(probs)[:, mine].T[chosen.T], Copies.of(chosen, num_local_experts)

    counts = torch.tensor(copies.sizes)
    added = -counts % (pad_multiple or 1)
    places = (torch.arange(len(probs)) + (added.cumsum(0) - added).repeat_interleave(counts)).to(x.device)
    length = len(probs) + int(added.sum())
    if num_permuted_tokens not in (None, length):
        raise DeterminismError(
            "--moe-expert-rank-capacity-factor needs HybridEP's own kernels. Remove it, or run on GPUs at the "
            "job's own expert-parallel size."
        )
    x, probs = (
        each.new_zeros(length, *each.shape[1:]).index_copy(0, places, each)
        for each in (_spread(copies, route.there(x)), probs)
    )
    return x, probs, None, counts + added, (route, copies, places)


def _hybrid_ep_combine(*, x: Tensor, handle: tuple[_Route, Copies, Tensor], **tuning: Any) -> Tensor:
    route, copies, places = handle
    return route.back(_add_up(copies, x.index_select(0, places)))


def install(hybrid_ep_domain: int, patches: Patches) -> None:
    """Put these in place of the packages' functions, which need not be installed."""
    from megatron.core.transformer.moe import token_dispatcher

    for name, function in {
        "fused_dispatch": _deep_ep_dispatch,
        "fused_combine": _deep_ep_combine,
        "set_deepep_num_sms": lambda count: None,
        "hybrid_ep_dispatch": lambda **given: _hybrid_ep_dispatch(hybrid_ep_domain, **given),
        "hybrid_ep_combine": _hybrid_ep_combine,
    }.items():
        patches.set(token_dispatcher, name, function)
