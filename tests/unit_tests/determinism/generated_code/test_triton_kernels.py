"""Our Triton kernels compile for GPUs that are not here, to code whose sums have one order and one rounding."""

import ast
import re
import types
from pathlib import Path

import pytest
import torch

import megatron_det
from megatron_det.compat.patches import Patches

# Where the stand-ins for Transformer Engine are loaded, they refuse to launch a Triton kernel.
pytestmark = [pytest.mark.needs("triton"), pytest.mark.only_in("newest")]

TARGETS = {"sm_90": ("cuda", 90, 32), "sm_100": ("cuda", 100, 32), "gfx942": ("hip", "gfx942", 64)}
# Triton compiles one variant for aligned pointers and sizes, one for others, and one for a size of 1.
SHAPES = {"aligned": (8192, 0), "unaligned": (8191, 1), "one column": (1, 0)}
FLOAT_ATOMIC, FUSED, INEXACT = "an atomic on floats", "a fused multiply-add", "inexact arithmetic"
_IN_THE_MACHINES_CODE = {
    # ptxas may fuse a multiply that names no rounding with the addition after it.
    FUSED: r"\b(fma|mad)\.[\w.]*f(16|32|64)|\bmul(\.ftz)?\.b?f(16|32|64)|\bv_(pk_)?(fma|mad|mac)\w*_(f|bf|mix)",
    FLOAT_ATOMIC: r"\b(atom|red)\.[\w.:]*f(16|32|64)|\.cas\.|_atomic_\w*(f16|f32|f64|cmpswap)|\bds_add\w*_f",
    INEXACT: r"\.ftz\b|\.approx\b|\bdiv\.full",
}


def compile_ahead(target, launch):
    """Each variant that `launch()` would have Triton compile on that GPU. Nothing runs."""
    import triton
    from triton.backends.compiler import GPUTarget

    variants = {}
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget(*TARGETS[target]),
        get_current_device=lambda: target,
        get_current_stream=lambda device: 0,
    )
    with Patches() as patches:
        patches.set(triton.runtime.driver, "_active", driver)

        @patches.around(triton.JITFunction, "run")
        def compile_only(run, *args, warmup, **options):
            kernel = run(*args, warmup=True, **options)
            variants[kernel.hash] = kernel

        launch()
    return list(variants.values())


def faults(kernel):
    code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    assert kernel.asm.get("cubin") or kernel.asm["hsaco"]
    # On AMD, an exact division takes five fused operations, and an exact conversion to int64 takes one.
    # It also widens fp16 with one that multiplies by 1 or adds -0.
    code = re.sub(r"v_fma_mix_f32 .*(, 1\.0, |, neg\(0\) )", "", code)
    allowed = {FUSED: 5 * code.count("v_div_fixup") + code.count("v_floor_f32")}
    counts = {fault: len(re.findall(pattern, code)) for fault, pattern in _IN_THE_MACHINES_CODE.items()}
    return {fault for fault, count in counts.items() if count > allowed.get(fault, 0)}


def left_out(kernels, root=Path(megatron_det.__file__).parent):
    """The `triton.jit` functions under `root` that are none of `kernels`, and that none of those calls."""
    functions = {
        (path.stem, node.name): {getattr(each, "id", getattr(each, "attr", "")) for each in ast.walk(node)}
        for path in root.rglob("*.py")
        if "triton" in (source := path.read_text())
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef)
        and any(re.search(r"\bjit\b", ast.unparse(d)) for d in node.decorator_list)
    }
    reached = [(kernel.src.fn.__module__.rpartition(".")[2], kernel.src.fn.__name__) for kernel in kernels]
    while reached:
        called = functions.pop(reached.pop(), ())
        reached += [key for key in functions if key[1] in called]
    return sorted(name for _, name in functions)


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield


@pytest.mark.parametrize("target", TARGETS)
def test_every_variant_of_every_kernel_compiles_to_exact_and_ordered_code(target):
    from .launches import launch_all

    seen = set()
    for shape, (count, offset) in SHAPES.items():
        kernels = compile_ahead(target, lambda: launch_all(count, offset))  # noqa: B023
        assert left_out(kernels) == [], "Launch it in launches.py."
        assert [(k.name, k.src.signature, shape, found) for k in kernels if (found := faults(k))] == []
        assert {kernel.hash for kernel in kernels} - seen, f"{shape} is no variant of its own"
        seen |= {kernel.hash for kernel in kernels}


@pytest.mark.parametrize("target", TARGETS)
def test_a_faulty_kernel_is_found(target):
    from . import faulty_kernels as faulty

    def faults_of(kernel, **options):
        values = torch.empty(128)
        return faults(*compile_ahead(target, lambda: kernel[(1,)](values, values, **options)))

    assert faults_of(faulty.adds_atomically) == {FLOAT_ATOMIC}
    assert faults_of(faulty.adds_a_product) == faults_of(faulty.averages_a_product) == {FUSED}
    assert faults_of(faulty.adds_a_product, enable_fp_fusion=False) == set()


def test_a_kernel_that_is_not_launched_is_found():
    from . import faulty_kernels as faulty

    values = torch.empty(128)
    kernels = compile_ahead("sm_90", lambda: faulty.adds_a_product[(1,)](values, values))
    assert left_out(kernels, Path(__file__).parent) == ["adds_atomically", "averages_a_product"]
