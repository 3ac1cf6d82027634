"""Constructs in a kernel's source that let its bits vary between runs."""

import ast
import re
from collections.abc import Iterable

from megatron_det.kernels.syntax import dotted

ATOMICS = "floating-point atomics"
AUTOTUNING = "timing-based autotuning"

_ATOMIC_CALL = re.compile(r"atomic_(add|sub)(x\d)?$")
_ATOMIC_TEXT = re.compile(
    r"\b(unsafeA|fastA|gpuA|a)tomicAdd(_block|_system)?\s*\("
    r"|\b(red|atom|multimem\.(red|ld_reduce))[\w.:]*\.add[\w.:]*\.b?f\d"
)
_TIMERS = {"do_bench", "do_bench_cudagraph", "autotune_launch", "exhaustive_search"}


def in_text(text: str) -> set[str]:
    """In CUDA, HIP or PTX."""
    return {ATOMICS} if _ATOMIC_TEXT.search(text) else set()


def in_python(nodes: Iterable[ast.AST]) -> set[str]:
    """Source has no types, so an atomic sum counts unless its operand is plainly an integer."""
    found: set[str] = set()
    for outer in nodes:
        docstrings = {id(node.value) for node in ast.walk(outer) if isinstance(node, ast.Expr)}
        for node in ast.walk(outer):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
                found |= in_text(node.value)
                if node.value.startswith("max-autotune"):
                    found.add(AUTOTUNING)
            elif isinstance(node, ast.Call):
                name = dotted(node.func).rpartition(".")[2]
                if _ATOMIC_CALL.match(name) and not (len(node.args) > 1 and _is_integer(node.args[1])):
                    found.add(ATOMICS)
                elif name in _TIMERS or (name == "autotune" and _has_a_choice(node)):
                    found.add(AUTOTUNING)
    return found


def _is_integer(node: ast.AST) -> bool:
    if isinstance(node, ast.Constant):
        return isinstance(node.value, int)
    is_cast = isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "to"
    return is_cast and any(re.search(r"\.u?int\d+$", dotted(arg)) for arg in getattr(node, "args", ()))


def _has_a_choice(call: ast.Call) -> bool:
    given = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "configs")]
    return not any(isinstance(configs, ast.List | ast.Tuple) and len(configs.elts) == 1 for configs in given)
