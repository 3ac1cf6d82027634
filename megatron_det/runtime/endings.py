"""How a rank of `run` ends with a refusal, and tells its launcher of a failure."""

import contextlib
import ctypes
import json
import multiprocessing
import os
import sys

from megatron_det.errors import InputError
from megatron_det.runtime import placement

REFUSED = 2


def refuse_at_exit(error: InputError) -> None:
    """For an exit handler: say why, and make the exit status 2."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        if not tell_the_launcher(REFUSED, str(error)):
            print(f"megatron-det: {error}", file=sys.stderr, flush=True)
    if multiprocessing.parent_process():  # it would end by os._exit too
        os._exit(REFUSED)
    # An exit handler has no other way to set the status and still let Python close its files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(REFUSED), None)
    libc["__cxa_atexit"](libc.fflush, None, None)


def tell_the_launcher(status: int, mistake: str | None) -> bool:
    if not os.path.exists(name := os.environ.get(placement.FAILURES, "")):
        return False
    line = {"rank": int(os.environ.get("RANK", "0")), "status": status, "mistake": mistake}
    with open(name, "ab", buffering=0) as file:
        file.write(json.dumps(line).encode() + b"\n")
    return True
