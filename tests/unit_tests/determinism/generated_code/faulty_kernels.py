"""The negative controls of `test_triton_kernels.py`."""

import triton
import triton.language as tl


@triton.jit
def _with_a_product(values, out):
    index = tl.arange(0, 128)
    return tl.load(out + index) + tl.load(values + index) * 0.3


@triton.jit
def adds_atomically(values, out):
    tl.atomic_add(out, tl.sum(tl.load(values + tl.arange(0, 128))))


@triton.jit
def adds_a_product(values, out):
    tl.store(out + tl.arange(0, 128), _with_a_product(values, out))


@triton.jit
def averages_a_product(values, out):
    tl.store(out + tl.arange(0, 128), tl.div_rn(_with_a_product(values, out), 3.0))
