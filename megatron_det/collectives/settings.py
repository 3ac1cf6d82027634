"""The variables that tune the fixed-order backends. None of them changes a bit of any result."""

import os
from typing import NamedTuple

from megatron_det.errors import InputError

SCRATCH_VARIABLE = "MEGATRON_DET_SCRATCH_MIB"
CHECK_VARIABLE = "MEGATRON_DET_CHECK_COLLECTIVES"
NODE_VARIABLE = "MEGATRON_DET_RANKS_PER_NODE"

_SWITCH = {
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
    **dict.fromkeys(("1", "true", "yes", "on"), True),
}


class Settings(NamedTuple):
    """Every rank of a group needs the same, because they decide which messages are sent."""

    scratch_bytes: int = 64 << 20
    check: bool = False
    #: None to tell nodes apart by their host names.
    ranks_per_node: int | None = None

    @classmethod
    def from_environment(cls) -> "Settings":
        scratch = os.environ.get(SCRATCH_VARIABLE, "").strip() or str(cls().scratch_bytes >> 20)
        if not scratch.isdecimal() or int(scratch) < 1:
            raise InputError(
                f"{SCRATCH_VARIABLE}={scratch} is not a size. Set it to a whole number of MiB, such as 64."
            )
        check = os.environ.get(CHECK_VARIABLE, "").strip()
        if check.lower() not in _SWITCH:
            raise InputError(f"{CHECK_VARIABLE}={check} is neither on nor off. Set it to 1 or 0.")
        node = os.environ.get(NODE_VARIABLE, "").strip()
        if node and (not node.isdecimal() or int(node) < 1):
            raise InputError(
                f"{NODE_VARIABLE}={node} is not a number of ranks. Set it to 1 or more, or unset it to have "
                "the nodes detected."
            )
        return cls(int(scratch) << 20, _SWITCH[check.lower()], int(node) if node else None)

    def __str__(self) -> str:
        node = f" {NODE_VARIABLE}={self.ranks_per_node}" if self.ranks_per_node else ""
        return f"{SCRATCH_VARIABLE}={self.scratch_bytes >> 20} {CHECK_VARIABLE}={self.check:d}{node}"
