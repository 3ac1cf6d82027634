import dataclasses
import os
import subprocess
import sys
import types
from argparse import Namespace

import pytest

from megatron_det import DeterminismError, DeterminismWarning, enable_deterministic_mode
from megatron_det.compat import stack, started
from megatron_det.compat.megatron import autotune
from megatron_det.compat.patches import Patches
from megatron_det.cpu import startup
from megatron_det.determinism import apply_determinism_to_args, check, guarantee_in_force, save_mode
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.testing.ranks import run_on_ranks


@dataclasses.dataclass
class Config:
    deterministic_mode: bool = False
    use_sharp: bool = False


def state(torch):
    return {
        "env": dict(os.environ),
        "algorithms": torch.are_deterministic_algorithms_enabled(),
        "fill": torch.utils.deterministic.fill_uninitialized_memory,
        "benchmark": torch.backends.cudnn.benchmark,
        "cudnn": torch.backends.cudnn.deterministic,
        "threads": torch.get_num_threads(),
        "guarantee": guarantee_in_force(),
    }


def test_success_pins_everything_and_a_second_call_changes_nothing(fresh_torch):
    fresh_torch.set_num_threads(3)
    fresh_torch.backends.cudnn.benchmark = True
    args, config, other = Namespace(), Config(), type("Other", (), {})()
    with pytest.warns(DeterminismWarning, match="cudnn.benchmark"):
        enable_deterministic_mode(args, config, other)
    after = state(fresh_torch)
    assert after["env"]["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert list(after.values())[1:] == [True, False, False, True, 1, Guarantee.MODE]
    assert args.deterministic_mode and config.deterministic_mode and not vars(other)
    apply_determinism_to_args(args)
    assert state(fresh_torch) == after


def test_the_users_thread_count_wins(fresh_torch):
    os.environ["OMP_NUM_THREADS"] = "3"
    enable_deterministic_mode()
    assert fresh_torch.get_num_threads() == 3


def test_failure_reports_environment_and_features_together_and_changes_nothing(fresh_torch):
    os.environ["NCCL_ALGO"] = "Tree"
    args = Namespace(tp_comm_overlap=True, cross_entropy_loss_fusion=True, deterministic_mode=False)
    before = state(fresh_torch), dict(vars(args))
    with pytest.raises(ValueError, match="3 settings break determinism") as caught:
        enable_deterministic_mode(args)
    assert isinstance(caught.value, DeterminismError)
    assert (state(fresh_torch), vars(args)) == before


def test_a_config_without_flags_is_held_to_the_guarantee_in_force(fresh_torch):
    enable_deterministic_mode(Namespace(deterministic_collectives=True))
    with pytest.raises(DeterminismError, match="--deterministic-collectives refuses SHARP"):
        enable_deterministic_mode(Config(use_sharp=True))
    assert guarantee_in_force() == Guarantee.COLLECTIVES
    enable_deterministic_mode(Namespace(deterministic_collectives=False))
    assert guarantee_in_force() == Guarantee.MODE


@pytest.mark.parametrize("flags", [{"mode": False}, {"mode": True, "warn_only": True}])
def test_no_guarantee_is_in_force_once_torchs_flag_is_relaxed(fresh_torch, flags):
    enable_deterministic_mode()
    fresh_torch.use_deterministic_algorithms(**flags)
    assert guarantee_in_force() == Guarantee.NONE


def test_a_dict_of_settings_is_not_passed_unchecked():
    with pytest.raises(InputError, match="Namespace"):
        check({"tp_comm_overlap": True})


def test_a_frozen_config_is_refused_unless_it_has_the_flag(fresh_torch):
    frozen = dataclasses.make_dataclass("Frozen", ["deterministic_mode"], frozen=True)
    with pytest.raises(DeterminismError, match="frozen"):
        enable_deterministic_mode(frozen(False))
    enable_deterministic_mode(frozen(True))


def test_it_is_too_late_once_a_model_was_built_from_the_config(fresh_torch):
    startup.prepare()
    from megatron.core.transformer import MegatronModule, TransformerConfig

    early, late = (TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1) for _ in range(2))
    enable_deterministic_mode(early)
    models = [MegatronModule(early), MegatronModule(late)]
    enable_deterministic_mode(early)
    with pytest.raises(DeterminismError, match="a model was built from it"):
        enable_deterministic_mode(late)
    assert [model.config.deterministic_mode for model in models] == [True, False]


@pytest.mark.parametrize(
    ("probe", "name", "value"),
    [
        ("nccl_communicator_exists", "NCCL_ALGO", "Ring"),
        ("blas_may_have_started", "CUBLAS_WORKSPACE_CONFIG", ":4096:8"),
        ("engine_attention_is_built", "NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0"),
    ],
)
def test_a_late_default_is_refused_and_an_inherited_one_is_not(fresh_torch, monkeypatch, probe, name, value):
    monkeypatch.setattr(started, probe, lambda: True)
    with pytest.raises(DeterminismError, match=f"{name}: it is too late.*export {name}={value}"):
        enable_deterministic_mode()
    os.environ.update(check(env={}).defaults)
    enable_deterministic_mode()


def test_fixed_order_collectives_do_without_a_late_nccl_default(fresh_torch, monkeypatch):
    monkeypatch.setattr(started, "nccl_communicator_exists", lambda: True)
    enable_deterministic_mode(Namespace(deterministic_collectives=True))
    assert "NCCL_ALGO" not in os.environ


@pytest.mark.parametrize(("start", "in_time"), [(b"", True), (b"\xef\xbb\xbf", False)])
def test_a_conf_file_is_in_time_only_if_nccl_could_read_it(
    fresh_torch, monkeypatch, system_folder, start, in_time
):
    monkeypatch.setattr(started, "nccl_communicator_exists", lambda: True)
    (system_folder / "nccl.conf").write_bytes(start + b"NCCL_ALGO=Ring\n")
    assert ("NCCL_ALGO" in check().defaults) == in_time


def test_building_attention_is_noticed_and_importing_it_is_not(monkeypatch):
    engine = types.SimpleNamespace(DotProductAttention=type("DotProductAttention", (), {}))
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", engine)
    subclass = type("TEDotProductAttention", (engine.DotProductAttention,), {})
    assert not started.engine_attention_is_built()
    engine.built = subclass()
    assert started.engine_attention_is_built()


def test_checking_does_not_import_torch():
    program = (
        "import argparse, sys; from megatron_det.determinism import check; "
        "assert check(argparse.Namespace(moe_router_fusion=True, layout_invariant=True)).findings; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)


def _autotune_policies():
    from megatron.core import tuning

    before = tuning.active_policy()
    stack.gpu_in_use = lambda: True
    os.environ.update(check(env={}).defaults)
    modes = []
    for _ in range(2):
        restore = save_mode()
        enable_deterministic_mode()
        modes.append(tuning.active_policy().mode)
        restore()
        modes.append(tuning.active_policy().mode)
    tuning.install({"mode": "pinned", "verify_every": 7})
    autotune.pin_triton_kernels(Patches())
    return before, modes, tuning.active_policy().verify_every


@pytest.mark.needs("megatron.core.tuning")
def test_triton_autotuners_are_pinned_on_a_gpu_and_the_users_policy_is_kept():
    assert run_on_ranks(_autotune_policies, 1, backend=None) == [(None, ["pinned", "auto"] * 2, 7)]


def _late_variables():
    import torch
    import torch.distributed as dist

    def late():
        return {found.name for found in check().findings if "too late" in found.text}

    dist.init_process_group("nccl")
    stages = [late()]
    ones = torch.ones(4, 4, device="cuda")
    product = ones @ ones
    stages.append(late())
    dist.all_reduce(product)
    return [*stages, late()]


@pytest.mark.gpu
def test_real_cublas_and_nccl_are_noticed_when_they_start():
    env = {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0", "NCCL_SOCKET_IFNAME": "lo"}
    [(idle, multiplied, reduced)] = run_on_ranks(_late_variables, 1, backend=None, env=env)
    assert not idle
    assert "CUBLAS_WORKSPACE_CONFIG" in multiplied and "NCCL_ALGO" not in multiplied
    assert "NCCL_EP_HT_EM_AG_SCAN_MODE" in reduced


@pytest.mark.gpu
def test_the_probes_name_the_gpu_without_initialising_cuda():
    program = (
        "import torch; from megatron_det.compat import probes; "
        "chips = probes.cuda_chips() + probes.rocm_chips(); assert probes.library_versions()['nccl']; "
        "assert not torch.cuda.is_initialized(); device = torch.cuda.get_device_properties(0); "
        "name = device.gcnArchName if torch.version.hip else f'sm_{device.major}{device.minor}'; "
        "assert name.split(':')[0] in chips, chips"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
