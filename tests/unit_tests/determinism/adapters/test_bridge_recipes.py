"""Megatron-Bridge's own recipes, shrunk: four ranks train, and one process goes on from their checkpoint."""

import json
import math
import os
import sys
import warnings

import pytest

from megatron_det.errors import DeterminismWarning
from megatron_det.testing import ranks, run_on_ranks

from ..trainer.runs import steps

pytestmark = pytest.mark.needs("megatron.bridge")


@pytest.fixture(autouse=True)
def _forked_with_bridge_loaded(monkeypatch):
    monkeypatch.setattr(ranks, "_PRELOADED", (*ranks._PRELOADED, "megatron.bridge.recipes"))


def _recipe(name):
    from megatron.bridge import recipes
    from megatron.bridge.recipes.utils.optimizer_utils import distributed_muon_with_cosine_annealing

    if name == "gpt":
        return recipes.vanilla_gpt_pretrain_config()
    if name == "muon":
        config = recipes.vanilla_gpt_pretrain_config()
        config.optimizer, config.scheduler = distributed_muon_with_cosine_annealing(min_lr=0.0)
        config.ddp.use_distributed_optimizer = config.ddp.overlap_param_gather = False
        return config
    config = recipes.olmoe_7b_pretrain_config()
    vars(config.model).update(
        num_moe_experts=4, moe_router_topk=2, moe_ffn_hidden_size=32, expert_model_parallel_size=1
    )
    config.model.pipeline_model_parallel_layout = None
    return config


def _train(name, flags, model, checkpoint, batch=8):
    from megatron.bridge.training.gpt_step import forward_step
    from megatron.bridge.training.pretrain import pretrain
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

    import megatron_det

    MockGPTLowLevelDataset.size = 300
    config = _recipe(name)
    sizes = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 64, "kv_channels": 8, "vocab_size": None}
    vars(config.model).update(sizes | model, num_attention_heads=4, num_query_groups=4, seq_length=16)
    config.model.cross_entropy_loss_fusion = True  # as most recipes have it, and we turn it off
    vars(config.train).update(train_iters=4, micro_batch_size=1, global_batch_size=batch)
    vars(config.validation).update(eval_interval=3, eval_iters=1)
    vars(config.dataset).update(seq_length=16, num_workers=0, persistent_workers=False, split="8,1,1")
    vars(config.logger).update(tensorboard_dir=None, log_params_norm=True)
    vars(config.checkpoint).update({"save": None, "load": None, "save_interval": 2} | checkpoint)
    config.scheduler.lr_warmup_iters, config.tokenizer.vocab_size = 1, 255
    sys.argv = ["recipe.py"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pretrain(config, forward_step, callbacks=[megatron_det.BridgeCallback(*flags.split())])
    megatron_det.detach()
    return [str(each.message) for each in caught if each.category is DeterminismWarning]


@pytest.mark.parametrize(
    ("name", "layout", "reference"),
    [
        ("gpt", {"tensor_model_parallel_size": 2}, "dp=2,tp=2,ep=1"),
        ("moe", {"pipeline_model_parallel_size": 2}, "dp=2,tp=1,ep=1"),
        ("muon", {}, "dp=4,tp=1,ep=1"),
    ],
    ids=["gpt", "moe", "muon"],
)
def test_one_process_continues_a_recipe_with_the_same_bits(name, layout, reference, tmp_path):
    def train(run, count, flags, model=(), **checkpoint):
        flags += f" --run-dir {tmp_path / run}"
        model = {"sequence_parallel": name == "gpt", **dict(model)}
        said = run_on_ranks(_train, count, name, flags, model, checkpoint, backend=None)[0]
        return steps(tmp_path / run), [text for text in said if "the bits" in text.lower()]

    saves = {"load": str(tmp_path / "saves"), "ckpt_step": 2}
    whole, _ = train("whole", 4, "--reference-layout current", layout, save=saves["load"])
    metadata = json.loads((tmp_path / "saves/iter_0000002/megatron_det.json").read_text())
    assert metadata["settings"]["reference_layout"] == reference
    assert {"lm loss", "grad-norm", "params-norm", "validation lm loss", "state"} <= whole[2].keys()
    assert ("load_balancing_loss" in whole[2]) == (name == "moe")

    assert train("continued", 1, "--reference-layout current", **saves) == (whole[2:], [])
    control, (warning,) = train("control", 1, "--deterministic-collectives", **saves)
    assert control[0]["state"] != whole[2]["state"] and "guarantee was layout-invariant" in warning


def test_a_job_with_tp_cp_ep_and_mtp_is_continued_with_its_own_config(tmp_path):
    model = {"tensor_model_parallel_size": 2, "context_parallel_size": 2, "expert_model_parallel_size": 2}
    model |= {"sequence_parallel": True, "mtp_num_layers": 1, "hidden_dropout": 0.1, "attention_dropout": 0.1}
    model |= {"num_moe_experts": 4, "moe_ffn_hidden_size": 32, "moe_token_dispatcher_type": "alltoall"}
    model |= {"add_bias_linear": False, "position_embedding_type": "rope"}

    def train(run, count, more="", **checkpoint):
        flags = f"--reference-layout current --run-dir {tmp_path / run} {more}"
        said = run_on_ranks(_train, count, "gpt", flags, model, checkpoint, 2, backend=None, timeout=400)[0]
        assert not [text for text in said if "the bits" in text.lower()]
        return steps(tmp_path / run)

    whole = train("whole", 8, save=str(tmp_path / "saves"))
    for count, more in ((4, ""), (2, ""), (1, "--offload-to-host")):
        assert train(f"on-{count}", count, more, load=str(tmp_path / "saves"), ckpt_step=2) == whole[2:]
    assert whole[2]["state"] != whole[3]["state"] and "mtp_1 loss" in whole[2]


def _padding_of_packed_batches():
    from megatron.bridge.data.builders.direct_hf_sft import DirectHFSFTDatasetConfig, HFDatasetSourceConfig
    from megatron.bridge.training import pretrain

    import megatron_det

    def validated(ranks, flags):
        os.environ["WORLD_SIZE"], sys.argv, config = str(ranks), ["recipe.py"], _recipe("gpt")
        config.dataset = DirectHFSFTDatasetConfig(
            seq_length=config.model.seq_length,
            source=HFDatasetSourceConfig(path_or_dataset="json"),
            dataloader_type="single",
            enable_in_batch_packing=True,
        )
        sizes = dict.fromkeys(("tensor_model_parallel_size", "context_parallel_size"), math.isqrt(ranks))
        vars(config.model).update(sizes, sequence_parallel=True, calculate_per_token_loss=True)
        vars(config.model).update(num_layers=2, hidden_size=32, num_attention_heads=4)
        vars(config.train).update(micro_batch_size=2, global_batch_size=4)
        config.ddp.average_in_collective = False
        megatron_det.attach(*flags.split())
        pretrain.runtime_config_update(config)
        megatron_det.detach()
        return config.dataset.in_batch_packing_pad_to_multiple_of

    return validated(16, ""), validated(1, "--reference-layout tp=4,cp=4"), validated(1, "--layout-invariant")


def test_packed_batches_are_padded_as_bridge_pads_them_at_the_reference_layout():
    assert run_on_ranks(_padding_of_packed_batches, 1, backend=None) == [(16, 16, 1)]
