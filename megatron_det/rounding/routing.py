"""Keeping the first version's routing. A near-tie would otherwise send a token to another expert."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import module_calls
from megatron_det.rounding.calls import Calls, Site
from megatron_det.rounding.tables import Tables

_NEAR = 0.25
"""A token whose logits are further than this share from the first version's is another token, and keeps its own."""


def keep(calls: Calls, tables: Tables, patches: Patches, *, is_first: bool) -> None:
    """Each of Megatron's routers has its logits sketched, and then chooses from the first version's.

    So a router that disagrees by more than rounding shows in its logits, or in what it makes of equal ones.
    """

    def routing(site: Site, route: Callable[..., Any], logits: Tensor, *args: Any, **kwargs: Any) -> Any:
        if module_calls.tensors_are_readable() and (found := calls.within(site, logits, "logits")):
            key, where = found
            own = where.as_matrix(logits)
            numbers = (where.rows[:, None] * where.width + where.columns).view(-1)
            if is_first:
                tables.write(key, numbers, kept := _without_ties(own))
            elif (first := tables.read(key, numbers, own)) is None:
                kept = own
            else:
                is_near = (first - own).float().norm(dim=1) <= _NEAR * first.float().norm(dim=1)
                kept = torch.where(is_near[:, None], first, own)
            logits = kept.view(logits.shape) + (logits - logits.detach())
        return route(logits, *args, **kwargs)

    for site in calls.sites:
        router: Any = site.place.module
        if is_a(router, "Router"):
            patches.set(router, "routing", functools.partial(routing, site, router.routing))


def _without_ties(logits: Tensor) -> Tensor:
    """16-bit logits often tie, and two kernels need not break a tie in the same way."""
    values, places = logits.sort(dim=1, stable=True)
    for _ in range(logits.shape[1]):
        if not (values[:, 1:] <= values[:, :-1]).any():
            break
        above = torch.nextafter(values[:, :-1], torch.full_like(values[:, :-1], torch.inf))
        values[:, 1:] = torch.maximum(values[:, 1:], above)
    return values.gather(1, places.argsort(dim=1))
