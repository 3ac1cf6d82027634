"""Where in the global batch the microbatches of one call of a schedule lie."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any


def group_of(arguments: Mapping[str, Any], axis: str) -> Any:
    """The "dp" or "tp" group of a schedule that has these arguments. None if its groups have no such axis."""
    from megatron.core import parallel_state

    if (groups := arguments.get("pg_collection")) is not None:
        return getattr(groups, axis, None)
    if axis == "dp":
        return parallel_state.get_data_parallel_group()
    return parallel_state.get_tensor_model_parallel_group()


def share(arguments: Mapping[str, Any]) -> range:
    """This rank's microbatches, as Megatron's sampler assigns them."""
    rank, size = (dp.rank(), dp.size()) if (dp := group_of(arguments, "dp")) else (0, 1)
    return range(rank, size * arguments["num_microbatches"], size)


def numbering(mine: Sequence[int]) -> Callable[[int], int]:
    """A forward step may read more than once."""
    return lambda read: mine[read % len(mine)] + (read // len(mine) << 32)
