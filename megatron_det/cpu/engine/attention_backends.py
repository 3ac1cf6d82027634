"""Which attention backend serves a configuration, and the patches that attention needs without a GPU."""

import functools
import importlib
import os
import types
from typing import Any

from megatron_det.compat.patches import Patches
from megatron_det.cpu.engine import attention
from megatron_det.cpu.engine.extension import DType, MissingKernel, NVTE_Fused_Attn_Backend, tex

_PACKAGE = "transformer_engine.pytorch.attention.dot_product_attention"


@tex.provides
def get_fused_attn_backend(params: Any) -> tuple[NVTE_Fused_Attn_Backend, str]:
    """The backend, or the reason for none. The limits on types and head sizes are cuDNN's on Hopper."""
    if params.qkv_dtype not in (DType.kBFloat16, DType.kFloat16):
        reason = "the inputs are not in bf16 or fp16"
    elif any(size % 8 or size > 256 for size in (params.head_dim_qk, params.head_dim_v)):
        reason = "a head size is above 256, or is not a multiple of 8"
    elif not attention.supports(params.qkv_layout, params.bias_type):
        reason = f"there is no stand-in for {params.qkv_layout.name} with {params.bias_type.name}"
    else:
        return NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen, ""
    return NVTE_Fused_Attn_Backend.NVTE_No_Backend, reason


def install(patches: Patches) -> None:
    _explain_the_choice(patches)
    _wait_once(patches)


def _wait_once(patches: Patches) -> None:
    """The backward pass of 2.21's ring waits twice for each message. On gloo that waits for a second message."""
    ring = importlib.import_module(f"{_PACKAGE}.context_parallel")

    @patches.around(ring, "flash_attn_p2p_communicate")
    def start(communicate: Any, *args: Any, **kwargs: Any) -> list[Any]:
        return [
            types.SimpleNamespace(wait=functools.cache(work.wait)) for work in communicate(*args, **kwargs)
        ]


def _explain_the_choice(patches: Patches) -> None:
    """Version 2.21 advises installing flash-attn, which needs a GPU, and names no flag when no backend fits."""
    utils = importlib.import_module(f"{_PACKAGE}.utils")
    patches.set(utils, "_NVTE_FLASH_ATTN", 0)  # only the advice reads it

    @patches.around(utils, "get_attention_backend")
    def choose_or_explain(choose: Any, attention_params: Any) -> Any:
        *choice, available = choose(attention_params)
        if not any(available):
            raise MissingKernel(_why_none(attention_params))
        return *choice, available


def _why_none(params: Any) -> str:
    fused, unfused = (os.getenv(f"NVTE_{name}_ATTN") != "0" for name in ("FUSED", "UNFUSED"))
    if not fused and not unfused:
        return "FlashAttention needs a GPU, and has no stand-in on the CPU. Pass --attention-backend auto."
    if not fused:
        cause = "context parallelism" if params.context_parallel else "this configuration"
        return f"Unfused attention does not support {cause}. Pass --attention-backend auto."
    way_out = "remove --context-parallel-size" if params.context_parallel else "pass --attention-backend auto"
    return (
        f"Only fused attention can serve here, and it does not support this configuration ({params.qkv_dtype}, "
        f"head sizes {params.head_dim_qk} and {params.head_dim_v}). On the CPU it needs --bf16 or --fp16, head "
        "sizes (--kv-channels) that are multiples of 8 up to 256, no attention bias and no FP8 attention. "
        f"Change those, or {way_out}. NVTE_DEBUG=1 NVTE_DEBUG_LEVEL=2 prints Transformer Engine's own reasons."
    )
