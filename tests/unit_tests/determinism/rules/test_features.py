import argparse
import dataclasses
import importlib.util
import re
import runpy
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import pytest

from megatron_det.compat import probes, stack
from megatron_det.determinism import check
from megatron_det.guarantee import Guarantee
from megatron_det.rules import features
from megatron_det.rules.conditions import on
from megatron_det.rules.features import FEATURES, Status, check_features
from megatron_det.rules.report import Verdict
from megatron_det.rules.traps import TRAPS

MODE, COLLECTIVES, LAYOUT = LEVELS = Guarantee.MODE, Guarantee.COLLECTIVES, Guarantee.LAYOUT
ROOT = Path(__file__).parents[4]
MOE = {"num_experts": 4}
GDN = {"experimental_attention_variant": "gated_delta_net"}

# The weakest guarantee that refuses each case. The first attribute is the one that the message names.
REFUSED = [
    (MODE, {"cross_entropy_loss_fusion": True}),
    (MODE, {"tp_comm_overlap": True}),
    (MODE, {"moe_router_aux_loss_fusion": True, "moe_router_fusion": False}),
    (MODE, {"moe_router_fusion": True, "moe_router_aux_loss_fusion": None}),
    (MODE, {"moe_router_fusion": True}),
    (MODE, {"sft": True, **GDN}),
    (MODE, {"sequence_packing_scheduler": "dp_balanced", "hybrid_layer_pattern": "G-*-"}),
    (MODE, {"gdn_kernel_backend": "fla", **GDN}),
    (MODE, {"dsa_kernel_backend": "tilelang"}),
    (MODE, {"dynamic_context_parallel": True}),
    (MODE, {"triton_autotune_mode": "record"}),
    (MODE, {"fim_data": True}),
    (MODE, {"rl_partial_rollouts": True, "perform_rl_step": True}),
    (MODE, {"logits_load_ignore_errors": True}),
    (MODE, {"softmax_type": "learnable", "transformer_impl": "transformer_engine"}),
    (COLLECTIVES, {"moe_flex_dispatcher_backend": "ncclep", "moe_token_dispatcher_type": "flex"}),
    (COLLECTIVES, {"moe_megakernel_backend": "mok"}),
    (COLLECTIVES, {"symmetric_ar_type": "two_shot"}),
    (COLLECTIVES, {"gtp_remat_nccl_ub": True}),
    (COLLECTIVES, {"use_sharp": True}),
    (COLLECTIVES, {"batch_invariant_collective": "multimem", "batch_invariant_mode": True}),
    (COLLECTIVES, {"transformer_impl": "inference_optimized"}),
    (LAYOUT, {"defer_embedding_wgrad_compute": True}),
    (LAYOUT, {"use_megatron_fsdp": True}),
    (LAYOUT, {"use_torch_fsdp2": True}),
    (LAYOUT, {"tensor_parallel_num_weight_shards": 4, "tensor_model_parallel_size": 2}),
    (LAYOUT, {"fp8": "hybrid"}),
    (LAYOUT, {"fp8": "e4m3", "fp8_recipe": "custom"}),
    (LAYOUT, {"overlap_moe_expert_parallel_comm": True, "fp4": "e2m1"}),
    (LAYOUT, {"cuda_graph_impl": "full_iteration"}),
    (LAYOUT, {"optimizer_cuda_graph": True}),
    (LAYOUT, {"te_rng_tracker": True, "recompute_granularity": "selective", "attention_dropout": 0.1}),
    (LAYOUT, {"rampup_batch_size": [8, 8, 100]}),
    (LAYOUT, {"moe_router_load_balancing_type": ["aux_loss", "quantile_balancing"], **MOE}),
    (LAYOUT, {"moe_router_force_biased": 0.5}),
    (LAYOUT, {"mtp_standalone": True}),
    (LAYOUT, {"hybrid_layer_pattern": "D*"}),
    (LAYOUT, {"embedding_min_norm": 0.1}),
    (LAYOUT, {"triton_autotune_chaos": True}),
    (LAYOUT, {"qk_clip": True}),
    (LAYOUT, {"exp_avg_dtype": "torch.float16", "use_precision_aware_optimizer": True}),
    (LAYOUT, {"optimizer_offload_fraction": 0.5, "optimizer_cpu_offload": True}),
    (LAYOUT, {"data_parallel_random_init": True}),
    (LAYOUT, {"dataloader_type": "cyclic", "data_sharding": False}),
    (LAYOUT, {"reset_attention_mask": True, "pipeline_model_parallel_size": 3}),
    (LAYOUT, {"non_persistent_ckpt_type": "local"}),
    (LAYOUT, {"ckpt_format": "torch", "save": "d"}),
    (LAYOUT, {"muon_ns_batch_size": 8, "muon_tp_mode": "layer_sharded"}),
    (LAYOUT, {"optimizer": "sgd"}),
]


@pytest.fixture(autouse=True)
def engine(tmp_path, monkeypatch):
    """A stand-in for an installed Transformer Engine, which fails if it is imported. Returns its router."""
    package = tmp_path / "site" / "transformer_engine"
    (package / "pytorch").mkdir(parents=True)
    (package / "__init__.py").write_text("raise RuntimeError('imported')")
    (package / "pytorch" / "router.py").write_text("def fused_moe_aux_loss(probs, coeff): ...")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setattr(probes, "transformer_engine_version", lambda: "2.11.0")
    monkeypatch.delitem(sys.modules, "transformer_engine", raising=False)
    return package / "pytorch" / "router.py"


def refused(guarantee, *configs):
    return [found.name for found in check_features(configs, guarantee) if found.verdict == "refused"]


@pytest.fixture(scope="module")
def megatron():
    from megatron_det.cpu.startup import prepare

    prepare()
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(num_layers=2, hidden_size=16, num_attention_heads=2)
    return config, DistributedDataParallelConfig(), OptimizerConfig()


@pytest.fixture(scope="module")
def parser(megatron):
    from megatron.training import arguments

    return arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))


@pytest.mark.parametrize(("weakest", "settings"), REFUSED, ids=lambda case: str(case)[:50])
def test_a_feature_is_refused_by_name_from_its_guarantee_up(weakest, settings):
    for guarantee in LEVELS:
        assert (next(iter(settings)) in refused(guarantee, Namespace(**settings))) == (guarantee >= weakest)


def test_every_row_that_refuses_has_a_case_a_reason_and_a_fix():
    for feature in FEATURES:
        if Status.REFUSED in feature.statuses:
            assert any(feature.when.find([Namespace(**settings)]) for _, settings in REFUSED), feature.name
            assert feature.reason and feature.fix


def test_no_guarantee_promises_more_of_a_feature_than_a_weaker_one():
    for feature in FEATURES:
        # Where a test happened to run is no promise.
        statuses = [Status.CPU if status is Status.GPU else status for status in feature.statuses]
        assert statuses == sorted(statuses, key=list(Status).index), feature.name


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"moe_router_fusion": True, "moe_router_aux_loss_fusion": False},
        {"sft": True},
        {
            "softmax_type": "learnable",
            "transformer_impl": "transformer_engine",
            "attention_backend": "unfused",
        },
        {"gdn_kernel_backend": "fla"},
        {"fp8": None, "fp8_recipe": "delayed"},
        {"expert_model_parallel_size": 1, "moe_router_load_balancing_type": "seq_aux_loss", **MOE},
        {"expert_tensor_parallel_size": 2, "tensor_model_parallel_size": 2, **MOE},
        {"dataloader_type": "single", "non_persistent_ckpt_type": "global"},
        {"reset_attention_mask": True, "create_attention_mask_in_dataloader": False},
        {"dist_ckpt_optim_fully_reshardable": False, "use_distributed_optimizer": True, "save": None},
    ],
    ids=str,
)
def test_the_neighbours_of_refused_settings_are_accepted(settings):
    assert refused(LAYOUT, Namespace(**settings), object()) == []


def test_a_feature_is_recognised_across_configs():
    assert refused(MODE, Namespace(sft=True), Namespace(**GDN)) == ["sft"]
    assert refused(MODE, Namespace(tp_comm_overlap=False), Namespace(tp_comm_overlap=True))


def test_an_unverified_feature_warns_and_a_supported_one_does_not():
    findings = check_features([Namespace(qk_clip=True, use_distributed_optimizer=True)], MODE)
    assert {found.name: found.verdict for found in findings} == {
        "use_distributed_optimizer": "ok",
        "qk_clip": "warning",
    }


@pytest.mark.parametrize("status", [Status.GPU, Status.CPU, Status.STAND_INS, Status.UNVERIFIED])
@pytest.mark.parametrize("gpu", [False, True])
def test_what_repeated_only_with_stand_ins_warns_on_a_gpu_alone(monkeypatch, status, gpu):
    monkeypatch.setattr(features, "FEATURES", [features.Feature("a kernel", on("fast"), (status,) * 3)])
    monkeypatch.setattr(stack, "gpu_in_use", lambda: gpu)
    monkeypatch.setattr(probes, "cuda_chips", lambda: ("sm_90",) * gpu)
    warnings = check(Namespace(fast=True)).messages(Verdict.WARNING)
    stand_ins = gpu and status is Status.STAND_INS
    assert len(warnings) == (stand_ins or status is Status.UNVERIFIED)
    assert any("stand-in kernels" in warning for warning in warnings) == stand_ins
    elsewhere = check(Namespace(fast=True), gpu=not gpu).messages(Verdict.WARNING)
    assert (elsewhere != warnings) == (status is Status.STAND_INS)


def test_the_fused_aux_loss_is_accepted_exactly_where_megatron_can_ask_for_a_fixed_order(megatron, engine):
    from megatron.core.extensions import transformer_engine

    engine.write_text("def fused_moe_aux_loss(probs, coeff, *, deterministic=False): ...")
    megatron_asks = hasattr(transformer_engine, "te_supports_deterministic_moe_aux_loss")
    assert (refused(MODE, Namespace(moe_router_fusion=True)) == []) == megatron_asks
    assert "transformer_engine" not in sys.modules


def test_the_unrelated_package_named_apex_does_not_count(engine, monkeypatch):
    apex = engine.parents[2] / "apex"
    apex.mkdir()
    (apex / "__init__.py").touch()
    monkeypatch.delitem(sys.modules, "apex", raising=False)
    importlib.invalidate_caches()
    assert probes.apex_version() is None
    (apex / "multi_tensor_apply").mkdir()
    assert probes.apex_version() is not None


def test_megatrons_default_configs_pass_every_guarantee(megatron):
    assert refused(LAYOUT, *megatron) == []


def test_a_real_config_is_refused_with_its_class_and_its_enums_are_read(megatron):
    from megatron.core.enums import Fp8Recipe

    config = dataclasses.replace(megatron[0])
    config.fp8, config.fp8_recipe = "hybrid", Fp8Recipe.delayed
    [message] = [found.message for found in check_features([config], LAYOUT) if found.verdict == "refused"]
    assert message.startswith(
        "fp8=hybrid (from TransformerConfig): --layout-invariant refuses FP8 with delayed"
    )


@pytest.mark.needs("megatron.training")
def test_megatron_lms_default_arguments_suit_every_guarantee(parser):
    args = parser.parse_args([])
    assert refused(COLLECTIVES, args) == []
    assert refused(LAYOUT, args) == []


@pytest.mark.needs("megatron.training")
def test_every_attribute_and_flag_in_the_table_is_megatrons_own(megatron, parser):
    known = {*vars(parser.parse_args([])), *(f.name for c in megatron for f in dataclasses.fields(c))}
    known.add("data_parallel_size")  # validate_args derives it
    older = {"hybrid_context_parallel", "kitchen_config_file", "kitchen_recipe_number", "logits_load_dir"}
    assert {name for feature in (*FEATURES, *TRAPS) for name in feature.when.reads} - known <= older
    flags = {flag for feature in (*FEATURES, *TRAPS) for flag in re.findall(r"--[\w-]+", feature.fix)}
    assert flags - parser._option_string_actions.keys() == set()


def test_the_docs_show_the_tables_as_they_are(tmp_path):
    render = runpy.run_path(str(ROOT / "scripts" / "render_docs.py"))["main"]
    assert render(["--check"]) == 0, "run `python scripts/render_docs.py`"

    page = Path(shutil.copy(ROOT / "docs" / "tables.md", tmp_path))
    fresh = page.read_text()
    page.write_text(fresh.replace("**refused**", "supported", 1))
    assert render([str(tmp_path), "--check"]) == 1
    assert render([str(tmp_path)]) == 0
    assert page.read_text() == fresh


@pytest.mark.parametrize(
    ("expert_tp", "shards", "sharded"), [(1, 1, False), (None, 2, False), (1, 2, True), (None, 4, True)]
)
def test_experts_weight_shards_are_counted_against_their_own_tp_size(expert_tp, shards, sharded):
    [row] = (row for row in FEATURES if row.name == "sharded weight rematerialisation")
    sizes = {"expert_tensor_parallel_size": expert_tp, "expert_tensor_parallel_num_weight_shards": shards}
    assert bool(row.when.find([Namespace(tensor_model_parallel_size=2, **sizes, **MOE)])) == sharded
