"""The variables that tune the fixed-order backends. None of them changes a bit of any result."""

import os
from typing import NamedTuple

from megatron_det.errors import InputError

SCRATCH_VARIABLE = "MEGATRON_DET_SCRATCH_MIB"
CHECK_VARIABLE = "MEGATRON_DET_CHECK_COLLECTIVES"
NODE_VARIABLE = "MEGATRON_DET_RANKS_PER_NODE"
SYMMETRIC_VARIABLE = "MEGATRON_DET_SYMMETRIC_MEMORY"

_MIB_FOR_A_GPU, _MOST_MIB = 16, 1024
_SWITCH = {
    **dict.fromkeys(("0", "false", "no", "off"), False),
    **dict.fromkeys(("1", "true", "yes", "on"), True),
}


def _switch(variable: str, default: bool) -> bool:
    value = os.environ.get(variable, "").strip()
    if value and value.lower() not in _SWITCH:
        raise InputError(f"{variable}={value} is neither on nor off. Set it to 1 or 0.")
    return _SWITCH.get(value.lower(), default)


class Settings(NamedTuple):
    """Every rank of a group needs the same, because they decide which messages are sent."""

    scratch_bytes: int = 64 << 20
    check: bool = False
    #: None to tell nodes apart by their NVLink domains and host names.
    ranks_per_node: int | None = None
    symmetric_memory: bool = True

    @classmethod
    def from_environment(cls, gpus: int = 0) -> "Settings":
        """For a group of NCCL, `gpus` is its size. Its scratch grows with that, as Megatron's buckets do."""
        default = min(max(cls().scratch_bytes >> 20, _MIB_FOR_A_GPU * gpus), _MOST_MIB)
        scratch = os.environ.get(SCRATCH_VARIABLE, "").strip() or str(default)
        if not scratch.isdecimal() or int(scratch) < 1:
            raise InputError(
                f"{SCRATCH_VARIABLE}={scratch} is not a size. Set it to a whole number of MiB, such as 64."
            )
        node = os.environ.get(NODE_VARIABLE, "").strip()
        if node and (not node.isdecimal() or int(node) < 1):
            raise InputError(
                f"{NODE_VARIABLE}={node} is not a number of ranks. Set it to 1 or more, or unset it to have "
                "the nodes detected."
            )
        return cls(
            int(scratch) << 20,
            _switch(CHECK_VARIABLE, False),
            int(node) if node else None,
            _switch(SYMMETRIC_VARIABLE, True),
        )

    def __str__(self) -> str:
        node = f" {NODE_VARIABLE}={self.ranks_per_node}" if self.ranks_per_node else ""
        off = "" if self.symmetric_memory else f" {SYMMETRIC_VARIABLE}=0"
        return f"{SCRATCH_VARIABLE}={self.scratch_bytes >> 20} {CHECK_VARIABLE}={self.check:d}{node}{off}"
