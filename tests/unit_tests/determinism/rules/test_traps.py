import importlib
import json
import sys
from argparse import Namespace

import pytest

from megatron_det.cli import main
from megatron_det.compat import extensions, probes, stack
from megatron_det.compat.patches import Patches
from megatron_det.cpu import startup
from megatron_det.determinism import check
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.rules.environment import check_environment
from megatron_det.rules.machine import Machine
from megatron_det.rules.traps import TRAPS, check_traps


def test_only_the_loading_of_a_pickle_gets_a_warning(monkeypatch):
    monkeypatch.setattr(probes, "engine_refuses_pickles", lambda: True)
    (trap,) = TRAPS

    def named(env=(), **settings):
        return [found.name for found in check_traps([Namespace(**settings)], dict(env))]

    assert named(fp8="hybrid", load="d") == ["fp8"]
    assert named(load="d") == named(fp8="hybrid") == named({trap.unless: "1"}, fp8="hybrid", load="d") == []
    assert trap.unless not in check(Namespace(fp8="hybrid", load="d")).defaults


@pytest.mark.parametrize(("chip", "verdict"), [("sm_90", "refused"), ("sm_80", "warning")])
def test_flash_attentions_backward_pass_is_refused_where_it_takes_effect(chip, verdict):
    name = "NVTE_FUSED_ATTN_USE_FAv2_BWD"
    findings = check_environment({name: "1"}, Guarantee.MODE, Machine((chip,)))
    assert [found.verdict for found in findings if found.name == name] == [verdict]


def test_an_engine_that_cannot_load_is_explained(tmp_path, monkeypatch, fresh_torch, capsys):
    (tmp_path / "transformer_engine" / "pytorch").mkdir(parents=True)
    (tmp_path / "transformer_engine" / "__init__.py").write_text(
        "raise OSError('undefined symbol: cublasLtX')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(probes, "transformer_engine_version", lambda: "2.15.0")
    monkeypatch.delitem(sys.modules, "transformer_engine", raising=False)
    expected = "Transformer Engine is installed but cannot load: undefined symbol: cublasLtX. Install"
    assert main(["doctor"]) == 0  # without a GPU, nothing loads it
    capsys.readouterr()
    monkeypatch.setattr(stack, "gpu_in_use", lambda: True)
    assert main(["doctor", "--json"]) == 1
    [problem] = json.loads(capsys.readouterr().out)["problems"]
    assert problem.startswith(expected)

    monkeypatch.setattr(startup, "_patches", Patches())
    monkeypatch.setattr(startup, "_import_megatron", lambda: importlib.import_module("transformer_engine"))
    with pytest.raises(InputError, match=expected):
        startup.prepare()
    with pytest.raises(OSError), extensions.explaining_engine_failure():
        (tmp_path / "absent").read_text()


def test_fused_accumulation_without_apex_is_explained(monkeypatch, capsys):
    startup.prepare()
    from megatron.core import ModelParallelConfig
    from megatron.core.tensor_parallel import layers

    monkeypatch.setattr(layers, "_grad_accum_fusion_available", False)
    config = ModelParallelConfig(gradient_accumulation_fusion=True)
    with Patches() as patches, pytest.raises(InputError, match="--no-gradient-accumulation-fusion"):
        extensions.explain_missing_apex(patches)
        layers.ColumnParallelLinear(
            4, 4, config=config, init_method=None, bias=False, skip_weight_param_allocation=True
        )

    monkeypatch.delitem(sys.modules, "fused_weight_gradient_mlp_cuda", raising=False)
    for gpu in (False, True):
        monkeypatch.setattr(stack, "gpu_in_use", lambda gpu=gpu: gpu)
        main(["doctor"])
        assert (extensions.FUSION_NEEDS_APEX in capsys.readouterr().out) == gpu
