"""Fused attention."""

from typing import Any

from megatron_det.compat.cpu.engine.extension import NVTE_Fused_Attn_Backend, tex


@tex.provides
def get_fused_attn_backend(*args: Any, **kwargs: Any) -> tuple[NVTE_Fused_Attn_Backend, str]:
    return NVTE_Fused_Attn_Backend.NVTE_No_Backend, ""
