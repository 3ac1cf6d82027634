"""When the stand-ins are installed, why each patch is there, and what a missing kernel says."""

import argparse
import contextlib
import importlib
import multiprocessing.spawn
import pickle
import sys
import types
from unittest import mock

import pytest
import torch

from megatron_det.compat import probes, stack
from megatron_det.compat.patches import Patches
from megatron_det.cpu import devices, startup
from megatron_det.cpu.engine import apex, extension, loader, mamba
from megatron_det.errors import InputError
from megatron_det.testing import run_on_ranks

pytestmark = pytest.mark.skipif(not stack.uses_stand_ins(), reason="the stand-ins are not in use")

_MODULES = [module.__name__ for module in (extension.tex, *apex.MODULES, *mamba.MODULES)]


class _AllBut(Patches):
    def __init__(self, left_out):
        super().__init__()
        self.left_out, self.names = left_out, []

    def set(self, owner, name, value):
        self.names.append(name)
        if name != self.left_out:
            super().set(owner, name, value)

    def set_item(self, mapping, key, value):
        self.names.append(key)
        if key != self.left_out:
            super().set_item(mapping, key, value)


def _use_the_engine():
    import transformer_engine.pytorch as te

    from .stand_in_moe_and_optimizer_cases import CASES

    for name in _MODULES:
        importlib.import_module(name)
    te.utils._get_device_compute_capability.cache_clear()
    assert te.get_device_compute_capability() == (9, 0)
    assert te.is_bf16_available()
    with mock.patch.object(torch.version, "cuda", None):
        assert te.is_fp8_block_scaling_available()
    assert te.is_mxfp8_available() and te.is_nvfp4_available()
    for quantizer in (te.MXFP8Quantizer(extension.DType.kFloat8E4M3), te.NVFP4Quantizer()):
        assert (quantizer(torch.ones(32, 32)) + 0).sum() == pytest.approx(1024)
    for name, (dtype, case) in CASES.items():
        if dtype == torch.float32 and name.startswith(
            ("linear", "permute", "sort", "router", "rotary_of_latent")
        ):
            case()
    with mock.patch.object(startup, "prepare") as prepare:
        data = multiprocessing.spawn.get_preparation_data("child")
        pickle.loads(pickle.dumps({**data, "authkey": None}))
    prepare.assert_called_once()


def _works_without(left_out):
    with Patches() as cpu, _AllBut(left_out) as patches:
        devices.install(cpu)
        cpu.set(loader.attention_backends, "install", lambda patches: None)  # tested with attention
        loader.install(patches)
        startup._prepare_spawned_processes(patches)
        try:
            _use_the_engine()
        except Exception:
            if left_out is None:
                raise
            return False, patches.names
        return True, patches.names


def _error(function):
    try:
        function()
    except InputError as error:
        return str(error)
    return "no error"


def _launch_a_kernel_with_no_stand_in():
    from megatron.core.fusions.fused_pad_routing_map import fused_pad_routing_map

    fused_pad_routing_map(torch.ones(4, 2, dtype=torch.bool), 16)


def _installed_with_a_gpu():
    with mock.patch.object(stack, "gpu_in_use", return_value=True), contextlib.ExitStack() as after:
        after.callback(startup.restore)
        startup.prepare()
        return [name for name in _MODULES if name in sys.modules], stack.uses_stand_ins()


def _with_another_version():
    from megatron_det.trainer import model

    with mock.patch.object(probes, "transformer_engine_version", return_value="2.9.0"), Patches() as patches:
        loader.install(patches)
        args = argparse.Namespace(transformer_impl="transformer_engine")
        errors = _error(stack.refuse_a_hidden_engine), _error(lambda: model.choose_implementation(args))
        return sys.modules["transformer_engine"], [name for name in _MODULES if name in sys.modules], errors


def _everything():
    found = types.SimpleNamespace(
        triton=_error(_launch_a_kernel_with_no_stand_in), apex="apex" in sys.modules
    )
    startup.restore()
    _, found.patches = _works_without(None)
    found.needless = [name for name in found.patches if _works_without(name)[0]]
    found.gpu, found.other = _installed_with_a_gpu(), _with_another_version()
    return found


@pytest.fixture(scope="module")
def found():
    return run_on_ranks(_everything, 1)[0]


def test_the_engine_fails_without_each_patch(found):
    assert {"is_cuda", *_MODULES} < set(found.patches)
    assert found.needless == []


def test_no_package_named_apex_appears(found):
    assert not found.apex


def test_nothing_is_installed_when_a_gpu_is_in_use(found):
    assert found.gpu == ([], False)


def test_another_version_is_hidden_and_asking_for_it_is_refused(found):
    package, installed, errors = found.other
    assert (package, installed) == (None, [])
    assert all("te-cpu" in error and "--transformer-impl local" in error for error in errors)
    stack.refuse_a_hidden_engine()  # the installed version is not


def test_a_triton_launch_names_the_kernel_and_the_flag(found):
    assert "_pad_routing_map_kernel needs a GPU" in found.triton
    assert "--moe-router-padding-for-quantization" in found.triton


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        ("fused_topk_with_score_function_qb_fwd", "--moe-router-fusion"),
        ("multi_tensor_adam_capturable", "--optimizer-cuda-graph"),
        ("CommOverlapHelper", "--tp-comm-overlap"),
        ("never_heard_of", "--transformer-impl local"),
    ],
)
def test_a_missing_function_names_itself_and_the_flag(name, flag):
    with pytest.raises(extension.MissingKernel, match=f"^{name} needs a GPU.*{flag}"):
        getattr(extension.tex, name)()
