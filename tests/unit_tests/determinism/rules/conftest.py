import os
from unittest import mock

import pytest

from megatron_det import determinism
from megatron_det.compat import probes, stack, started
from megatron_det.guarantee import Guarantee
from megatron_det.rules import nccl, nccl_conf
from megatron_det.rules.variables import OBSERVED, RULES


@pytest.fixture(autouse=True)
def system_folder(tmp_path, monkeypatch):
    """A machine with no settings, conf files or GPUs, whatever this one has. Returns its /etc."""
    folder = tmp_path / "etc"
    folder.mkdir()
    monkeypatch.setattr(nccl_conf, "SYSTEM_FOLDER", folder)
    monkeypatch.setattr(nccl_conf, "account_home", lambda: None)
    monkeypatch.setattr(nccl, "LIBRARY_FOLDERS", ())
    monkeypatch.setattr(probes, "cuda_chips", lambda: ())
    monkeypatch.setattr(probes, "torch_is_rocm", lambda: False)
    monkeypatch.setattr(determinism, "_enabled", Guarantee.NONE)
    monkeypatch.setattr(determinism, "_unknown_fields", set())
    with mock.patch.dict(os.environ, HOME=str(tmp_path)):
        for name in (*OBSERVED, *(rule.name for rule in RULES), "NCCL_CONF_FILE", "LOCAL_RANK"):
            os.environ.pop(name, None)
        yield folder


@pytest.fixture
def fresh_torch(monkeypatch):
    """torch as in a process that has started nothing. Its flags are restored afterwards."""
    import torch
    import torch.utils.deterministic

    monkeypatch.setattr(started, "blas_may_have_started", lambda: False)
    monkeypatch.setattr(started, "engine_attention_is_built", lambda: False)
    monkeypatch.setattr(stack, "gpu_in_use", lambda: False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    threads, enabled = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    yield torch
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(enabled)
