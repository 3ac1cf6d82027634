"""Compiling Megatron's functions so that their bits follow from the shapes of a call alone. For torch 2.11 to 2.14.

A function that has met two shapes is compiled once for all shapes. Inductor then fixes the order of each sum from the
sizes that it happened to see, and after eight compilations dynamo runs the function eagerly, which rounds otherwise.
A resume or a replay has met other shapes than the job had, and would get other bits.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config as dynamo_config
from torch._dynamo import convert_frame, exc
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._inductor import config as inductor_config
from torch._inductor.custom_graph_pass import CustomGraphPass

from megatron_det.compat.patches import Patches

# The operators that add many terms, as Inductor's decompositions leave them.
_SUMS = {
    *("sum", "mean", "prod", "var", "var_mean", "linalg_vector_norm", "cumsum", "cumprod", "logcumsumexp"),
    *("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"),
}


class _Restart(CustomGraphPass):
    """Has dynamo trace again, for the sizes at hand, where the forward or backward pass adds floats."""

    def __init__(self, exits: contextlib.ExitStack) -> None:
        self._exits = exits

    def __call__(self, graph: torch.fx.Graph) -> None:
        if dynamo_config.automatic_dynamic_shapes and _has_a_sum(graph) and _has_a_symbolic_size(graph):
            self._exits.enter_context(dynamo_config.patch(automatic_dynamic_shapes=False))
            InstructionTranslator.current_tx().speculation_log.clear()  # that trace may take another path
            raise exc.TensorifyScalarRestartAnalysis  # the only restart that a backend may ask for

    def uuid(self) -> str:
        """In the key of Inductor's caches, so that no graph is found there which this has not seen."""
        return __name__


def _tensors(node: torch.fx.Node) -> list[torch.Tensor]:
    value = node.meta.get("val")
    values = value if isinstance(value, tuple | list) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def _has_a_sum(graph: torch.fx.Graph) -> bool:
    return any(
        getattr(node.target, "_opname", None) in _SUMS and any(map(torch.is_floating_point, _tensors(node)))
        for node in graph.nodes
    )


def _has_a_symbolic_size(graph: torch.fx.Graph) -> bool:
    sizes = (
        size for node in graph.nodes for each in _tensors(node) for size in (*each.shape, *each.stride())
    )
    return any(isinstance(size, torch.SymInt) for size in sizes)


def install(patches: Patches) -> None:
    """A function with a sum gets, for each shape, the code of a process that has met no other. Idempotent."""
    if hasattr(convert_frame._compile, "keeps_sums_static"):
        return

    @patches.around(convert_frame, "_compile")
    def compile_frame(compile_: Callable[..., Any], code: Any, names: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as exits:
            if names.get("__name__", "").startswith("megatron."):
                limits = dict.fromkeys(("recompile_limit", "accumulated_recompile_limit"), sys.maxsize)
                exits.enter_context(dynamo_config.patch(limits))
                exits.enter_context(inductor_config.patch(joint_custom_pre_pass=_Restart(exits)))
            return compile_(code, names, *args, **kwargs)

    vars(convert_frame._compile)["keeps_sums_static"] = True
