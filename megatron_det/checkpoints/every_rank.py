"""Work on files that ends alike on every rank of the default group."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from megatron_det.compat.torch.c10d import gather_objects
from megatron_det.errors import InputError
from megatron_det.records.exchange import Lockstep


def on_every_rank(work: Callable[[], Any], what: str) -> list[Any]:
    """Every rank's result, or one error on them all. `what` begins the message for an `OSError`."""
    ranks, result = Lockstep(gather_objects), None
    with ranks.keeping_faults():
        try:
            result = work()
        except OSError as error:
            raise InputError(failure(what, error)) from None
    return ranks.share("a checkpoint", result)


def on_rank_zero(work: Callable[[], Any], what: str) -> Any:
    """Rank 0's result, or its error, on every rank."""
    return on_every_rank(work if dist.get_rank() == 0 else lambda: None, what)[0]


def failure(what: str, error: OSError) -> str:
    return f"{what}: {error}. Check the folder's permissions and free space."
