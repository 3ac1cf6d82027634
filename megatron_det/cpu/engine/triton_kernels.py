"""Triton launches. Multi-latent attention's RoPE and the padding of NVFP4's scales have stand-ins. Any other raises.

A stand-in reads the kernel's arguments by name, and writes where the kernel would.
"""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from megatron_det.compat.patches import Patches
from megatron_det.cpu.engine import microscaling, rope
from megatron_det.cpu.engine.extension import Extension, missing
from megatron_det.cpu.engine.operands import widened

kernels = Extension("megatron.core.fusions.fused_mla_yarn_rope_apply")
kernels.provides(microscaling.zero_pad_kernel)
_MODULES = kernels.__name__, "transformer_engine.common.triton.pad"


def install(patches: Patches) -> None:
    """Without it, every version of Triton fails with an error about drivers."""
    jit = importlib.import_module("triton.runtime.jit")
    real = jit.KernelInterface.__getitem__

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        inner = kernel
        while isinstance(inner.fn, jit.KernelInterface):  # autotuning and heuristics wrap it
            inner = inner.fn
        if not isinstance(inner, jit.JITFunction):  # Triton's interpreter needs no GPU
            return real(kernel, grid)
        module, name = inner.fn.__module__, inner.fn.__name__
        if module not in _MODULES or name not in kernels.__all__:
            missing(f"The Triton kernel {module}.{name}")
        return lambda *args, **kwargs: getattr(kernels, name)(
            SimpleNamespace(**dict(zip(inner.arg_names, args, strict=False)), **kwargs)
        )

    patches.set(jit.KernelInterface, "__getitem__", launcher)


def _turned(x: Tensor, call: SimpleNamespace, cu_seqlens: Tensor | None, *, backward: bool = False) -> Tensor:
    """`x` is [token, head, channel]. Neighbouring channels are rotated, and come out as two halves or in place."""
    at = getattr(call, "position_ids", None)
    if at is None and cu_seqlens is None:
        at = torch.arange(len(x)) // call.batch_size
    elif at is None:
        at = rope.positions(x, None, "NVTE_THD", cu_seqlens, call.cp_size, call.cp_rank)
    cos, sin = (widened(table).reshape(-1, 1, call.emb_dim)[at] for table in (call.COS, call.SIN))
    if getattr(call, "INVERSE", False):
        sin = -sin
    halves = torch.arange(call.emb_dim).view(-1, 2).T.flatten()
    pairs, x = halves.argsort(), widened(x)
    if not backward or call.REMOVE_INTERLEAVING:
        x = x[..., halves]
    y = rope.rotation(x, cos, sin, interleaved=False, backward=backward)
    return y[..., pairs] if backward or call.REMOVE_INTERLEAVING else y


@kernels.provides
def _mla_rope_fwd_inplace_kernel(call: SimpleNamespace) -> None:
    part = call.Q.data[..., call.nope_dim :]
    part.copy_(_turned(part, call, call.cu_seqlens_q))


@kernels.provides
def _mla_rope_bwd_inplace_kernel(call: SimpleNamespace) -> None:
    part = call.DO.data[..., call.nope_dim :]
    part.copy_(_turned(part, call, call.cu_seqlens_q, backward=True))


@kernels.provides
def _mla_rope_fwd_kv_split_kernel(call: SimpleNamespace) -> None:
    shared = call.K_POS_EMB.reshape(-1, 1, call.emb_dim)
    call.O_KEY.data[..., : call.k_dim] = call.KV.data[..., : call.k_dim]
    call.O_KEY.data[..., call.k_dim :] = _turned(shared, call, call.cu_seqlens_kv)
    call.O_VALUE.data.copy_(call.KV.data[..., call.k_dim :])


@kernels.provides
def _mla_rope_bwd_kv_split_kernel(call: SimpleNamespace) -> None:
    shared = widened(call.dK[..., call.k_dim :]).sum(1, keepdim=True)
    call.dKV.data.copy_(torch.cat([call.dK.data[..., : call.k_dim], call.dV.data], -1))
    call.dEMB.data.copy_(_turned(shared, call, call.cu_seqlens_kv, backward=True))
