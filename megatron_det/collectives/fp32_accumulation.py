"""Megatron's reduce-scatter that accumulates in fp32 adds in `torch.sum`'s order. Ours accumulates in fp32 too."""

import sys
from collections.abc import Callable
from typing import Any

from megatron_det.compat.imports import when_imported
from megatron_det.compat.patches import Call, Given, Patches
from megatron_det.compat.torch import c10d

_NAME = "reduce_scatter_with_fp32_accumulation"


def install(patches: Patches, is_fixed_order: Callable[[Any], bool]) -> None:
    def in_our_order(call: Call, given: Given) -> Any:
        if not is_fixed_order(given["group"]):
            return call()
        out, whole = given["output_tensor"].view(-1), given["input_tensor"].view(-1)
        return c10d.public("reduce_scatter")(out, whole, given["op"], given["group"], given["async_op"])

    module = f"megatron.core.distributed.{_NAME}"
    when_imported(patches, module, lambda _: patches.wrap(sys.modules[module], _NAME, in_our_order))
