import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.kernels.hazards import ATOMICS, AUTOTUNING
from megatron_det.kernels.scan import scan

TRITON = """
import triton
import triton.language as tl

BLOCK = 64

@triton.jit
def _twice(x):
    return x + x

@triton.jit
def _kernel(out, x):
    tl.store(out, _twice(tl.load(x)))

def _launch(out, x):
    _kernel[(BLOCK,)](out, x)

def double(out, x):
    _launch(out, x)

def caller(out, x):
    double(out, x)
"""


def found(text, **others):
    sources = {"k.py": text, **{f"{name}.py": other for name, other in others.items()}}
    return {k.name: k for k in scan({path: textwrap.dedent(text) for path, text in sources.items()})}


def test_a_triton_kernel_is_named_by_its_nearest_public_launcher():
    (kernel,) = found(TRITON).values()
    assert (kernel.name, kernel.launches) == ("double", ("k._kernel", "k._twice"))


def test_a_triton_kernel_that_nothing_launches_is_still_found():
    assert set(found(TRITON.partition("def _launch")[0])) == {"_kernel"}


@pytest.mark.parametrize(
    "imported", ["from k import _kernel\nK = None", "from .k import _kernel", "import k"]
)
def test_a_launcher_in_another_file_is_found(imported):
    name = "k._kernel" if imported == "import k" else "_kernel"
    assert "remote" in found(TRITON, other=f"{imported}\ndef remote(x):\n    {name}[(1,)](x, x)")


@pytest.mark.parametrize(
    ("text", "name", "kind"),
    [
        ("from megatron.core.jit import jit_fuser\n@jit_fuser\ndef f(x): return x", "f", "compiled"),
        ("import torch\nclass A:\n  @torch.compile(dynamic=False)\n  def f(s): pass", "A.f", "compiled"),
        ("from torch import compile as c\ndef g(): pass\nf = c(g)", "f", "compiled"),
        ("import torch as t\ndef outer():\n  @t.jit.script\n  def f(): pass", "outer.f", "compiled"),
        ("import torch\ndef fuse(g): return torch.compile(g)\n@fuse\ndef f(): pass", "f", "compiled"),
        (
            "import torch, functools\n@functools.partial(torch.compile, mode='a')\ndef f(): pass",
            "f",
            "compiled",
        ),
        ("from triton import jit\ntry:\n  @jit\n  def f(): pass\nexcept OSError: pass", "f", "launcher"),
        ("import triton\ndef g(): pass\nf = triton.jit(g)", "f", "launcher"),
        ("import cuda.tile as ct\n@ct.kernel\ndef k(): pass\ndef f(): ct.launch(0, 1, k)", "f", "launcher"),
        ("def f():\n  from apex.optimizers import FusedAdam", "apex", "library"),
        ("from torch.utils.cpp_extension import load_inline\ndef f(): load_inline(name='a')", "f", "native"),
    ],
)
def test_each_way_to_make_a_kernel_is_found(text, name, kind):
    assert {kernel.name: kernel.kind for kernel in found(text).values()} == {name: kind}


def test_subclasses_of_a_librarys_class_are_wrappers():
    text = (
        "import transformer_engine as te\nclass A(te.pytorch.Linear): pass\nclass B(A): pass\nclass C: pass"
    )
    assert set(found(text)) == {"transformer_engine", "A", "B"}


def test_mentions_are_not_kernels():
    assert not found('import re, torch\n"@triton.jit"\n# import apex\nP = re.compile("a")\nQ = torch.compile')


def test_cuda_source_is_read():
    text = (
        "// __global__ void old(\n__global__ void __launch_bounds__(8) add(float* x) { atomicAdd(x, 1.f); }"
    )
    (kernel,) = scan({"k.cu": text})
    assert (kernel.name, kernel.line, kernel.hazards) == ("add", 2, (ATOMICS,))


@pytest.mark.parametrize(
    ("old", "new", "hazards"),
    [
        ("tl.store(out,", "tl.atomic_add(out,", (ATOMICS,)),
        ("return x + x", "tl.inline_asm_elementwise('red.global.add.f32 [$0], $1;')", (ATOMICS,)),
        ("tl.store(out, _twice(tl.load(x)))", "tl.atomic_add(out, 1)", ()),
        ("tl.store(out, _twice(tl.load(x)))", "tl.atomic_add(out, x.to(tl.int64))", ()),
        ("tl.store(out,", "tl.atomic_max(out,", ()),
        (
            "@triton.jit\ndef _k",
            "@triton.autotune(configs=[1, 2], key=[])\n@triton.jit\ndef _k",
            (AUTOTUNING,),
        ),
        ("@triton.jit\ndef _k", "@triton.autotune(configs=[1], key=[])\n@triton.jit\ndef _k", ()),
    ],
)
def test_hazards_are_flagged_on_the_launcher(old, new, hazards):
    assert found(TRITON.replace(old, new))["double"].hazards == hazards


@given(st.text(st.characters(categories=["L", "N", "Zs"])), st.integers(0, 20))
def test_a_digest_ignores_comments_docstrings_and_layout(words, line):
    lines = TRITON.replace("x + x", "(x  +  x)").replace(
        "def double(out, x):", f'def double(out, x):\n    "{words}"'
    )
    lines = lines.split("\n")
    lines.insert(line, f"# {words}")
    assert found("\n".join(lines))["double"].digest == found(TRITON)["double"].digest


@pytest.mark.parametrize(("old", "new"), [("x + x", "x * x"), ("= 64", "= 32"), ("(BLOCK,)", "(BLOCK, 2)")])
def test_a_digest_covers_helpers_constants_and_the_launch(old, new):
    assert found(TRITON.replace(old, new))["double"].digest != found(TRITON)["double"].digest
