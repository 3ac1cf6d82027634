"""Finding the sums between ranks whose order is not specified."""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator

import torch

from megatron_det.collectives.log import call_site, format_site
from megatron_det.compat.torch.dispatch import native_reductions


@dataclasses.dataclass(frozen=True)
class NativeSum:
    operation: str
    reduction: str
    dtype: torch.dtype
    #: `file:line` of the nearest caller outside torch.
    site: str


@contextlib.contextmanager
def record_native_sums() -> Iterator[list[NativeSum]]:
    """List each floating-point SUM, AVG, PREMUL_SUM or PRODUCT that a native backend is asked for.

    It covers every thread of this process, so backward too, and the fixed-order backends' own calls. It does
    not see kernels that communicate without torch.distributed.

        with record_native_sums() as sums:
            train_step()
        assert not sums
    """
    sums: list[NativeSum] = []

    def listen(operation: str, reduction: str, tensors: list[torch.Tensor]) -> None:
        floats = [tensor.dtype for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()]
        if floats and reduction in ("SUM", "AVG", "PREMUL_SUM", "PRODUCT"):
            sums.append(NativeSum(operation, reduction, floats[0], format_site(call_site(sys._getframe(1)))))

    with native_reductions(listen):
        yield sums
