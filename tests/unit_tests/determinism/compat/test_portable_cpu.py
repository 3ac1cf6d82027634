"""The portable CPU profile. That it gives the same bits on other CPUs is what the golden cases test."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from megatron_det.compat.cpu import portable_cpu
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError
from megatron_det.records import fingerprint

on_x86 = pytest.mark.skipif(not portable_cpu.is_available(), reason="needs an x86-64 CPU with AVX2")

ROOTS = {
    "sqrt": torch.sqrt,
    "in place": lambda x: x.sqrt_(),
    "out": lambda x: torch.sqrt(x, out=torch.empty(0, dtype=x.dtype)),
    "foreach": lambda x: torch._foreach_sqrt([x])[0],
    "power": lambda x: x**0.5,
    "power in place": lambda x: x.pow_(0.5),
    "power out": lambda x: torch.pow(x, 0.5, out=torch.empty_like(x)),
    "strided": lambda x: x.view(100, -1).t().sqrt().t().flatten(),
}


@pytest.fixture
def exact_roots():
    with Patches() as patches:
        portable_cpu.round_square_roots_correctly(patches)
        yield


@pytest.mark.parametrize("form", ROOTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_form_of_square_root_is_correctly_rounded(exact_roots, form, dtype):
    values = np.exp(np.random.default_rng(0).uniform(-30, 30, 100_000)).astype(dtype)
    assert ROOTS[form](torch.tensor(values)).numpy().tobytes() == np.sqrt(values).tobytes()


def test_square_roots_keep_their_types_gradients_and_errors(exact_roots):
    assert torch.tensor([4, 9]).sqrt().tolist() == [2.0, 3.0]
    assert torch.tensor(4.0, dtype=torch.bfloat16).sqrt().dtype == torch.bfloat16
    assert torch.tensor(-1.0).sqrt().isnan() and torch.tensor(-1 + 0j).sqrt() == 1j
    x = torch.tensor([4.0], requires_grad=True)
    (x.sqrt() + x**0.5 + x**3).backward()
    assert x.grad.item() == 48.5
    with pytest.raises(RuntimeError):
        torch.tensor([4]).sqrt_()


@on_x86
def test_the_profile_shows_in_the_fingerprint_and_can_be_undone():
    code = """
import json
from megatron_det.compat.cpu import portable_cpu
from megatron_det.records import fingerprint
portable_cpu.enable()
during = fingerprint.take()
portable_cpu.disable()
print(json.dumps([during, fingerprint.take()]))
"""
    env = {name: value for name, value in os.environ.items() if name not in portable_cpu.VARIABLES}
    output = subprocess.check_output([sys.executable, "-c", code], env={**env, "CUDA_VISIBLE_DEVICES": ""})
    during, after = json.loads(output)
    assert (during["instruction_set"], during["threads"]) == ("AVX2", 1)
    assert during["environment"]["MKL_CBWR"] == "COMPATIBLE"
    assert fingerprint.differences(during, after) == {"onednn": (False, True), "portable_cpu": (True, False)}


def test_another_cpu_changes_bits_only_without_the_profile():
    for portable in (False, True):
        amd, intel = ({"cpu": cpu, "portable_cpu": portable} for cpu in ("AMD", "Intel"))
        assert bool(fingerprint.changes(amd, intel)) != portable


@on_x86
def test_a_conflicting_or_late_setting_is_refused_and_left_alone(monkeypatch, command):
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    monkeypatch.delenv("MKL_CBWR", raising=False)
    status, text = command("pretrain", "--portable-cpu")
    assert status == 2 and "OMP_NUM_THREADS=4" in text and "MKL_CBWR=COMPATIBLE, and it is too late" in text
    assert os.environ["OMP_NUM_THREADS"] == "4" and not portable_cpu.is_enabled()


def test_a_cpu_without_avx2_is_refused(monkeypatch):
    monkeypatch.setattr(portable_cpu.platform, "machine", lambda: "aarch64")
    with pytest.raises(DeterminismError, match="x86-64 CPU with AVX2"):
        portable_cpu.enable()
