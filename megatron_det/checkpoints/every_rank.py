"""Work on files that ends alike on every rank of the default group."""

from collections.abc import Callable
from typing import Any

from megatron_det.errors import InputError


def on_every_rank(work: Callable[[], Any], what: str) -> list[Any]:
    """Every rank's result, or one error on them all. `what` begins the message for an `OSError`."""
    import torch.distributed as dist

    outcome: tuple[Any, str | None]
    try:
        outcome = (work(), None)
    except OSError as error:
        outcome = (None, failure(what, error))
    except InputError as error:
        outcome = (None, str(error))
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, outcome)
    if problem := next((problem for _, problem in outcomes if problem), None):
        raise InputError(problem)
    return [result for result, _ in outcomes]


def on_rank_zero(work: Callable[[], Any], what: str) -> Any:
    """Rank 0's result, or its error, on every rank."""
    import torch.distributed as dist

    return on_every_rank(work if dist.get_rank() == 0 else lambda: None, what)[0]


def failure(what: str, error: OSError) -> str:
    return f"{what}: {error}. Check the folder's permissions and free space."
