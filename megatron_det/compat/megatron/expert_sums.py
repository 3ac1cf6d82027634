"""Megatron's compiled functions that sum over an expert's activations, in 0.16 to 0.21.

Inductor fixes a sum's order from the first sizes that it sees, and keeps it in a cache that jobs share. An expert's
token count changes at every step, so a rerun, a resume or another layout would get another order.
"""

import importlib
import re

from megatron_det.compat.patches import Patches

MODULES = ("fused_bias_swiglu", "fused_bias_geglu", "fused_weighted_squared_relu")
_SUMS = re.compile(r".*weighted_.*_back")  # the gradient of the router's weights


def run_eagerly(patches: Patches) -> None:
    """Leave those sums to torch's kernel. The element-wise functions that they call stay compiled. Idempotent."""
    from megatron_det.compat.torch.compiled import is_compiled

    for module in (importlib.import_module(f"megatron.core.fusions.{name}") for name in MODULES):
        for name, function in list(vars(module).items()):
            if _SUMS.fullmatch(name) and is_compiled(function):
                patches.set(module, name, function._torchdynamo_orig_callable)
    # 0.16's GroupedMLP compiles its activation when it is built, and autograd derives the sum.
    experts = importlib.import_module("megatron.core.transformer.moe.experts")
    if hasattr(experts, "jit_fuser"):
        patches.set(experts, "jit_fuser", lambda function: function)
