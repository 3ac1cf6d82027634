"""What Inductor generates for a case of the manifest, in a new process and in one that has met other shapes.

`start` changes the process for good, so each of these is called in one of its own.
"""

import gc
import re
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo import convert_frame
from torch._inductor import config

from megatron_det.compat import classes, stack
from megatron_det.compat.megatron import autotune
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import compiled
from megatron_det.determinism import enable_deterministic_mode
from megatron_det.kernels import installed, manifest
from megatron_det.kernels.inputs import Setting, load
from megatron_det.kernels.scan import Kind
from megatron_det.verify import kernel_cases

from . import mocked_gpu

TOKENS, OTHER_TOKENS = 512, 48
_ADDS = re.compile(r"tl\.(sum|dot|associative_scan)\(|welford|triton_helpers\.prod")
_ADDS_FLOATS = re.compile(r"tl\.atomic_add\(|extern_kernels\.\w+\(")
_MOVES = {"where", "clone", "masked_fill"}


def start():
    """Megatron as on a GPU under deterministic mode. Returns each function that it compiles, and the mode accepts."""
    warnings.simplefilter("ignore")
    sys.modules["transformer_engine"] = None  # which has no kernels here
    import megatron.core  # noqa: F401

    mocked_gpu.install()
    stack.gpu_in_use, autotune.pin_triton_kernels = lambda: True, lambda patches: None
    enable_deterministic_mode()
    entries = {(entry.source, entry.name): entry for entry in manifest.entries()}
    found = [
        entries[each.source, each.name] for each in installed.megatron_kernels() if each.kind is Kind.COMPILED
    ]
    classes.freeze()
    gc.set_threshold(100_000)
    return [entry.cases[0].id for entry in found if not entry.refused]


def _call(name, tokens):
    function, args, kwargs = kernel_cases.build(manifest.cases()[name], Setting("cpu", "bfloat16", tokens))
    function(*args, **kwargs)


def _roundings(graph):
    """Its operators that compute floats."""
    return [
        node.target
        for node in graph.nodes
        if {torch.Tag.pointwise, torch.Tag.reduction} & set(getattr(node.target, "tags", ()))
        and node.target._opname not in _MOVES
        and any(each.is_floating_point() for each in torch.utils._pytree.tree_leaves(node.meta["val"]))
    ]


def _what_decides_bits(graphs):
    """With a sum of floats that is all of the source, block sizes too. Element by element, it is the arithmetic."""
    everything = "".join(source for _, source in graphs)
    operators = [_roundings(graph) for graph, _ in graphs]
    reduces = any(torch.Tag.reduction in operator.tags for each in operators for operator in each)
    if _ADDS_FLOATS.search(everything) or (
        _ADDS.search(everything) and (reduces or max(map(len, operators)) > 1)
    ):
        return ["a sum", re.sub(r"(?m)^ *#.*\n", "", everything)]
    if (
        max(map(len, operators)) <= 1
    ):  # Integers are exact, and a lone operator has no other to be fused with.
        return [str(operator) for each in operators for operator in each]
    lines = re.findall(r"(?m)^ +(tmp\d+ = .*|tl\.store.*)$|(^@triton.jit|'deterministic': \w+)", everything)
    without_addresses = (
        r"(?<=tl\.load\().*?\)(?=\.to\(|$)",
        r"(?<=tl\.store\().*, (?=tmp\d+, )|(?<=\d), [\w &]+\)$",
    )
    return [re.sub("|".join(without_addresses), "", "".join(line)) for line in lines]


def afresh(name):
    torch._dynamo.reset_code_caches()
    with mocked_gpu.generating() as graphs:
        _call(name, TOKENS)
    assert graphs, f"{name} was not compiled"
    return _what_decides_bits(graphs)


def after_other_shapes(name):
    """On another thread, as autograd's is."""
    torch._dynamo.reset_code_caches()
    with mocked_gpu.only_tracing():
        _call(name, OTHER_TOKENS)
    with mocked_gpu.generating() as graphs, ThreadPoolExecutor(1) as pool:
        pool.submit(_call, name, TOKENS).result()
    return _what_decides_bits(graphs) if graphs else None  # its shapes do not follow the tokens


def both(name):
    """None for a function that the mode runs eagerly."""
    if not compiled.is_compiled(load(manifest.cases()[name].target)):
        return None
    return afresh(name), after_other_shapes(name)


def without(what, name):
    """`after_other_shapes`, with a fault."""
    with Patches() as patches:
        settings = vars(config)["_config"]
        if what == "static sums":
            patches.set(convert_frame, "_compile", convert_frame._compile.__wrapped__)
        elif what == "the mode on every thread":
            patches.set(settings["deterministic"], "default", False)
        else:
            patches.set(settings["emulate_precision_casts"], "default", True)
        return after_other_shapes(name)


def graphs_for_three_shapes(name, *, patched):
    """Where dynamo would give up after one compilation."""
    torch._dynamo.reset_code_caches()
    with (
        Patches() as patches,
        torch._dynamo.config.patch(recompile_limit=1),
        mocked_gpu.generating() as graphs,
    ):
        if not patched:
            patches.set(convert_frame, "_compile", convert_frame._compile.__wrapped__)
        for tokens in (32, 48, 64, 32):
            _call(name, tokens)
    return len(graphs)
