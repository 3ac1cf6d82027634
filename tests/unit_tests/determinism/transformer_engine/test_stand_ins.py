"""The stand-ins agree with float64 formulas. Everything runs in one rank, so this process is not patched."""

import inspect
import sys
import traceback
import types

import pytest
import torch

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.testing import run_on_ranks

pytestmark = pytest.mark.skipif(not stack.uses_stand_ins(), reason="the stand-ins are not in use")

_TOLERANCE = {torch.float32: 5e-6, torch.bfloat16: 3e-2}
# Fused attention and FP8 have tests of their own.
_FILES = (
    "activations",
    "apex",
    "gemm",
    "multi_tensor",
    "norms",
    "permutation",
    "rope",
    "router",
    "softmax",
    "triton_kernels",
)


def _stand_ins():
    """Where each is looked up, and its name. Queries, which take no tensor, are left out."""
    import transformer_engine.pytorch.triton.permutation as launchers

    from megatron_det.cpu.engine import apex, extension, permutation, triton_kernels

    for source in (extension.tex, *apex.MODULES, triton_kernels.kernels, permutation.launchers):
        for name in source.__all__:
            value = getattr(source, name)
            if (
                inspect.isfunction(value)
                and value.__module__.rpartition(".")[2] in _FILES
                and name[:4] != "get_"
            ):
                yield launchers if source is permutation.launchers else source, name


def _excess(dtype, case):
    """The largest error, in tolerances."""
    torch.manual_seed(0)
    errors = []
    for got, want in case():
        assert got.shape == want.shape
        errors.append((got.double() - want).abs().max() / want.abs().max().clamp(min=1e-9))
    return torch.stack(errors).nan_to_num(torch.inf).max().item() / _TOLERANCE[dtype]


def _spoiled(value):
    """With its first tensor changed, or None if it has no tensor. An overflow flag does not count."""
    if torch.is_tensor(value) and (value.is_floating_point() or value.numel() > 1):
        return value.detach().abs() * 1.5 + 0.25 if value.is_floating_point() else value.flip(0)
    if isinstance(value, types.SimpleNamespace):
        return types.SimpleNamespace(**{**vars(value), "COS": value.COS + 0.25})
    for index, item in enumerate(value if isinstance(value, list | tuple) else ()):
        if (changed := _spoiled(item)) is not None:
            return [*value[:index], changed, *value[index + 1 :]]
    return None


def _accuracy():
    """Each case's error, and for each stand-in the error of the first case that calls it, with its input spoiled."""
    from .stand_in_moe_and_optimizer_cases import CASES

    excess, reached, controls, spoil = {}, {}, {}, None
    importers = [
        module for name, module in sys.modules.items() if name.startswith("transformer_engine.pytorch")
    ]

    def watched(key, real):
        def call(*args, **kwargs):
            reached.setdefault(key, current)
            values = (_spoiled if key == spoil else list)([*args, *kwargs.values()])
            return real(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

        return call

    with Patches() as patches:
        for owner, name in list(_stand_ins()):
            key = f"{owner.__name__}.{name}"
            controls[key] = None
            real = getattr(owner, name)
            for module in {owner, *(module for module in importers if vars(module).get(name) is real)}:
                patches.set(module, name, watched(key, real))
        for current, case in CASES.items():
            try:
                excess[current] = _excess(*case)
            except Exception:
                excess[current] = traceback.format_exc()
        for spoil, current in list(reached.items()):
            if isinstance(excess[current], float):
                controls[spoil] = _excess(*CASES[current])
    return excess, controls


def _changed_by_position():
    """The activations that give one element alone other bits than they give it in a long tensor."""
    import transformer_engine_torch as tex

    x = torch.randn(128, 2, generator=torch.Generator().manual_seed(0)) * 3
    functions = [(name, getattr(tex, name)) for name in ("gelu", "qgelu", "silu", "swiglu", "glu")]
    return [
        name for name, f in functions if not f(x, None).equal(torch.cat([f(row[None], None) for row in x]))
    ]


def _masters():
    """Adam's master weights, kept whole and as remainders, after steps too small for bf16."""
    from transformer_engine.pytorch.optimizers import FusedAdam

    found = []
    for remainders in (False, True):
        torch.manual_seed(0)
        parameter = torch.nn.Parameter(torch.randn(999).bfloat16())
        optimizer = FusedAdam([parameter], lr=1e-3, master_weights=True, store_param_remainders=remainders)
        for _ in range(4):
            parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        found.append((parameter.detach(), optimizer.state[parameter]["master_param"]))
    (_, whole), (high, low) = found
    return whole.view(torch.int32).tolist(), (high.float().view(torch.int32) + low).tolist(), low.any().item()


def _rows_per_block():
    from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax as Apex
    from transformer_engine.pytorch.attention.dot_product_attention.softmax import FusedScaleMaskSoftmax

    return [
        (Apex.get_batch_per_block(8, n, 2, 2), FusedScaleMaskSoftmax.get_batch_per_block(n))
        for n in (20, 128, 132)
    ]


def _everything():
    return types.SimpleNamespace(
        accuracy=_accuracy(), moved=_changed_by_position(), masters=_masters(), rows=_rows_per_block()
    )


@pytest.fixture(scope="module")
def found():
    return run_on_ranks(_everything, 1)[0]


def test_results_and_gradients_agree_with_float64(found):
    excess = found.accuracy[0]
    wrong = [f"{name}: {value}" for name, value in excess.items() if isinstance(value, str) or value > 1]
    assert excess
    assert not wrong, "\n".join(wrong)


def test_every_stand_in_has_a_case_that_fails_when_its_input_is_spoiled(found):
    controls = found.accuracy[1]
    assert "transformer_engine_torch.generic_gemm" in controls
    untested = [name for name, excess in controls.items() if excess is None or excess <= 1]
    assert not untested, "\n".join(untested)


def test_an_activation_does_not_depend_on_the_position_of_an_element(found):
    assert found.moved == []


def test_remainders_hold_every_bit_of_the_master_weights(found):
    whole, joined, any_remainder = found.masters
    assert any_remainder
    assert joined == whole


def test_apex_fuses_the_softmax_shapes_that_transformer_engine_does(found):
    assert all(ours == theirs for ours, theirs in found.rows)
