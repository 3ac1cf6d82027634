"""Inductor gives each of Megatron's compiled functions the same code after other shapes, and from either thread."""

import importlib
import os

import pytest

from megatron_det.launch import processes

pytestmark = [pytest.mark.needs("triton"), pytest.mark.only_in("te")]

NORM, DROPOUT = "ops.norm.torch_norm:L2Norm._norm", "fusions.fused_bias_dropout:bias_dropout_add_fused_train"
SWIGLU, SUM = "fusions.fused_bias_swiglu:swiglu", "ops.mtp_kl_loss:_local_sum_exp"


def _in_histories(function, args, options):
    return getattr(importlib.import_module(f"{__package__}.histories"), function)(*args, **options)


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    """Calls a function of `histories` where Megatron has no CPU layer. `names` are the compiled functions."""
    env = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("inductor"))}
    with processes.started(processes.FRESH, [env]) as (child,):

        def call(function, *args, **options):
            return child.call(_in_histories, function, args, options)

        call.names = call("start")
        yield call


def test_no_compiled_function_depends_on_earlier_shapes_or_on_the_thread(process):
    found = {name: process("both", name) for name in process.names}
    eager = [name for name, codes in found.items() if codes is None]
    assert all("weighted_" in name and name.endswith("_back") for name in eager)
    codes = {name: codes for name, codes in found.items() if codes}
    assert len(codes) > 70 and [name for name, (first, later) in codes.items() if later != first] == []
    assert codes[NORM][0][0] == codes[DROPOUT][0][0] == "a sum" != codes[SWIGLU][0][0]
    assert sum(len(first) > 4 for first, _ in codes.values()) > 40


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("static sums", NORM),
        ("static sums", DROPOUT),  # whose sum is the bias's gradient
        ("the mode on every thread", SUM),
        ("the same roundings", SWIGLU),
    ],
)
def test_other_code_is_seen(process, fault, name):
    assert process("without", fault, name) not in (process("afresh", name), None)


def test_a_sum_is_compiled_once_for_each_shape_and_no_function_falls_back_to_eager(process):
    assert process("graphs_for_three_shapes", SUM, patched=True) == 3
    assert process("graphs_for_three_shapes", SWIGLU, patched=True) == 2
    assert process("graphs_for_three_shapes", SWIGLU, patched=False) == 1
