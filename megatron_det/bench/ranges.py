"""Named ranges for torch's profiler and for Nsight Systems, Megatron's own included."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Self

import torch

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches


class Ranges(Patches):
    """Inside its `with` block each range goes to torch's profiler, and on a GPU to NVTX, after `prefix`.

    Megatron (0.16 to 0.21) sends its ranges to `torch.cuda.nvtx` alone, which torch's profiler does not see.
    """

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix, self._thread = prefix, threading.local()

    def __enter__(self) -> Self:
        from megatron.core import utils

        self._nvtx_push, self._nvtx_pop = torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop
        self.set(utils, "_nvtx_enabled", True)
        self.set(utils, "_nvtx_range_get_func_path", _name_of_the_caller)
        self.set(torch.cuda.nvtx, "range_push", self._push)
        self.set(torch.cuda.nvtx, "range_pop", self._pop)
        return self

    @contextlib.contextmanager
    def named(self, name: str) -> Iterator[None]:
        self._push(name)
        try:
            yield
        finally:
            self._pop()

    def _push(self, msg: str) -> None:
        record = torch.profiler.record_function(msg)
        vars(self._thread).setdefault("open", []).append(record.__enter__())
        if stack.gpu_in_use():
            self._nvtx_push(self._prefix + msg)

    def _pop(self) -> None:
        if stack.gpu_in_use():
            self._nvtx_pop()
        self._thread.open.pop().__exit__(None, None, None)


def _name_of_the_caller() -> str:
    """0.16 reads the source file for this. Both sides of a benchmark would pay that, and their ratio would shrink."""
    caller = sys._getframe(2)  # of nvtx_range_push or nvtx_range_pop
    return ".".join((caller.f_globals["__name__"], caller.f_code.co_name))
