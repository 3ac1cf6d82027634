import importlib
import json
import sys
from argparse import Namespace

import pytest

from megatron_det.cli import main
from megatron_det.compat import extensions, probes, stack
from megatron_det.compat.patches import Patches
from megatron_det.determinism import check
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.rules.environment import check_environment
from megatron_det.rules.machine import Machine
from megatron_det.rules.traps import TRAPS, check_traps

# One for each row, in order. The first attribute is the one that the warning names.
CASES = [
    {"fp8": "hybrid", "load": "d"},
    {"tp_only_amax_red": True, "fp8": "hybrid"},
    {"fp8_param_gather": True},
    {"exp_avg_dtype": "fp8"},
    {"pipeline_model_parallel_size": 2, "use_distributed_optimizer": False, "save": "d"},
    {"gradient_accumulation_fusion": True, "use_megatron_fsdp": True, "data_parallel_size": 1},
    {"gpu_sniff_test_interval": 5},
    {"rl_partial_rollouts": True, "perform_rl_step": True},
    {"logits_load_ignore_errors": True},
    {"dist_ckpt_optim_fully_reshardable": False, "use_distributed_optimizer": True, "save": "d"},
    {"gradient_accumulation_fusion": True, "use_distributed_optimizer": False},
    {"num_experts": 4},
]


@pytest.mark.parametrize(
    ("trap", "settings"), list(zip(TRAPS, CASES, strict=True)), ids=[t.name for t in TRAPS]
)
def test_a_trap_warns_where_it_applies(monkeypatch, trap, settings):
    monkeypatch.setattr(probes, "transformer_engine_version", lambda: "2.18.0+abc")
    monkeypatch.setattr(probes, "engine_refuses_pickles", lambda: True)
    monkeypatch.setattr(probes, "megatron_requantises_on_load", lambda: False)

    def named(guarantee=Guarantee.LAYOUT, env=(), gpu=True, **changes):
        configs = [Namespace(**settings | changes)]
        return [found.name for found in check_traps(configs, guarantee, dict(env), gpu=gpu)]

    first = next(iter(settings))
    assert named() == [first]
    assert named(**{first: None}) == []
    assert bool(named(Guarantee.MODE)) == (trap.since == Guarantee.MODE)
    assert bool(named(gpu=False)) != trap.only_on_gpu
    if trap.unless:
        assert named(env={trap.unless: "1"}) == []
        assert trap.unless not in check(Namespace(**settings)).defaults


@pytest.mark.parametrize(
    ("strategy", "dp", "cp", "warns"),
    [
        ("optim", 2, 1, True),
        ("no_shard", 2, 1, True),
        ("optim_grads", 2, 1, False),
        ("optim_grads", 1, 2, False),
    ],
)
def test_fused_accumulation_is_safe_where_fsdp_shards_the_gradients(strategy, dp, cp, warns):
    args = Namespace(
        gradient_accumulation_fusion=True,
        use_megatron_fsdp=True,
        data_parallel_sharding_strategy=strategy,
        data_parallel_size=dp,
        context_parallel_size=cp,
    )
    assert bool(check_traps([args], Guarantee.MODE, {}, gpu=False)) == warns


def test_only_the_newest_megatron_requantises_on_load():
    assert probes.megatron_requantises_on_load() == (probes.megatron_version() >= "0.21")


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

    monkeypatch.setattr(stack, "_patches", Patches())
    monkeypatch.setattr(stack, "_import_megatron", lambda: importlib.import_module("transformer_engine"))
    with pytest.raises(InputError, match=expected):
        stack.prepare()
    with pytest.raises(OSError), extensions.explaining_engine_failure():
        (tmp_path / "absent").read_text()


def test_fused_accumulation_without_apex_is_explained(monkeypatch, capsys):
    stack.prepare()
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
