"""The variables that tune the fixed-order backends. None of them changes a bit of any result."""

import os
from typing import NamedTuple

from megatron_det.errors import InputError

SCRATCH_VARIABLE = "MEGATRON_DET_SCRATCH_MIB"
CHECK_VARIABLE = "MEGATRON_DET_CHECK_COLLECTIVES"

_SWITCH = {
    **dict.fromkeys(("", "0", "false", "no", "off"), False),
    **dict.fromkeys(("1", "true", "yes", "on"), True),
}


class Settings(NamedTuple):
    """Every rank of a group needs the same, because they decide which messages are sent."""

    scratch_bytes: int = 64 << 20
    check: bool = False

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
        return cls(int(scratch) << 20, _SWITCH[check.lower()])

    def __str__(self) -> str:
        return f"{SCRATCH_VARIABLE}={self.scratch_bytes >> 20} {CHECK_VARIABLE}={self.check:d}"
