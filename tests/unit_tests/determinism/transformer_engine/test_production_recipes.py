"""What production recipes switch on: ranks train, and one process goes on from their checkpoint."""

import argparse
import json
import re
import subprocess
import sys

import pytest
import torch

from megatron_det.compat.patches import Patches
from megatron_det.invariance.hooks import layer_calls
from megatron_det.invariance.randomness import Streams
from megatron_det.records.run import load_run
from megatron_det.runtime.dispatchers import VARIABLE

from ..trainer.runs import DROPOUT, PP2, steps
from .captured import with_graphs
from .recipes import DEEPSEEK, ENGINE, EP, EXPERTS, LLAMA, OVERLAP, SCRIPT, SHARDED, launch

SMALL = (
    f"{LLAMA} {DROPOUT} --train-iters 3 --global-batch-size 4 --seq-length 32 --max-position-embeddings 32"
)
PRECISION_AWARE = f"--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 {SHARDED}"
MXFP8 = "--fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather --reuse-grad-buf-for-mxfp8-param-ag"
NVFP4 = f"--fp4-format e2m1 --fp4-param-gather {SHARDED}"
MAMBA = (
    "--mamba-num-groups 2 --mamba-head-dim 8 --mamba-state-dim 8 --position-embedding-type none --num-layers 4 "
    "--spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec --hybrid-layer-pattern M*M-"
)
OFFLOAD = f"--use-precision-aware-optimizer --optimizer-cpu-offload --optimizer-offload-fraction 1 {SHARDED}"
FLEX = "--moe-router-dtype fp32 --moe-token-dispatcher-type flex --moe-flex-dispatcher-backend"
GRAPHS = "--cuda-graph-warmup-steps 1 --cuda-graph-impl"
CURRENT = "--reference-layout current"

# The job's flags, and those of its layout on four ranks.
JOBS = {
    "deepseek": (
        f"{DEEPSEEK} {FLEX} hybridep --moe-router-topk 3 --qk-head-dim 16 --qk-pos-emb-head-dim 32 --v-head-dim 16 "
        f"--q-lora-rank 32 --kv-lora-rank 32 {MXFP8} {PRECISION_AWARE}",
        f"--expert-model-parallel-size 4 {OVERLAP}",
    ),
    "mamba": (f"{MAMBA} {PRECISION_AWARE} --te-rng-tracker", f"{PP2} {OVERLAP}"),
    "nvfp4": (NVFP4, PP2),
    "offload": (
        f"{OFFLOAD} {EXPERTS} {FLEX} deepep --moe-router-topk 3 --num-layers 1",
        "--expert-model-parallel-size 4 --ddp-reduce-scatter-with-fp32-accumulation",
    ),
    "muon": (f"{EXPERTS} --optimizer muon {SHARDED}", f"{EP} {OVERLAP}"),
}


def run(folder, name, ranks, flags, **options):
    said, sums = launch(ranks, f"{SMALL} {flags} --run-dir {folder / name}", **options)
    assert not sums and (name == "control" or not [text for text in said if "bits will change" in text])
    return steps(folder / name)


def assert_close(one, other):
    assert one["state"] != other["state"]
    for name, tolerance in (("lm loss", 2e-3), ("grad-norm", 0.05), ("params-norm", 1e-4)):
        assert one[name] == pytest.approx(other[name], rel=tolerance)


def _rounding_as_megatron_does():
    Patches().set(layer_calls, "after", lambda *args: None)


# Muon's released package does not suit megatron-core 0.21. On a CPU, test_bridge_recipes.py trains with it.
@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.gpu] * (n == "muon")) for n in JOBS])
def test_one_process_continues_with_the_same_bits(name, tmp_path, device):
    if name == "muon":
        pytest.importorskip("emerging_optimizers.legacy_soap")
    flags, layout = JOBS[name]
    whole = run(tmp_path, "whole", 4, f"{flags} {layout} {CURRENT} --save {tmp_path}/saves --save-interval 2")
    flags += f" --load {tmp_path}/saves --ckpt-step 2"
    assert run(tmp_path, "continued", 1, f"{flags} --layout-invariant") == whole[2:]
    # Plain Megatron cannot load the optimizer at another EP size.
    has_ep = "--expert-model-parallel-size" in layout
    other = "--reference-layout dp=2,ep=2" if has_ep else "--deterministic-collectives --no-load-rng"
    assert_close(*run(tmp_path, "control", 1, f"{flags} {other}"), whole[2])


def test_nvfp4_rounds_with_numbers_that_follow_the_stage_unless_it_is_seeded(tmp_path, device):
    flags = f"{NVFP4} {CURRENT} --train-iters 1"
    (one,) = run(tmp_path, "one", 1, flags, before=_rounding_as_megatron_does)
    (two,) = run(tmp_path, "two", 2, f"{flags} {PP2}", before=_rounding_as_megatron_does)
    assert one["lm loss"] == two["lm loss"] and one["state"] != two["state"]


def _seeding_new_generators():
    with_graphs()
    Patches().set(Streams, "_seeded", lambda self, state, seed: torch.Generator().manual_seed(seed))


def test_layers_in_graphs_give_the_bits_of_a_replay_without_them(tmp_path, device):
    model = f"{DEEPSEEK} --moe-router-force-load-balancing"
    flags = f"{model} {GRAPHS} transformer_engine --cuda-graph-modules attn moe_router moe_preprocess"
    job = run(tmp_path, "job", 3, f"{flags} {CURRENT} --global-batch-size 6", before=with_graphs)
    assert run(tmp_path, "replay", 1, f"{flags} --reference-layout dp=3,ep=1 --global-batch-size 6") == job
    assert job[2]["seq_load_balancing_loss"] > 0


def test_megatrons_own_graphs_give_the_bits_of_eager_layers(tmp_path, device):
    flags, eager = f"{CURRENT} {GRAPHS} local", run(tmp_path, "eager", 1, CURRENT)
    assert run(tmp_path, "graphs", 1, flags, before=with_graphs) == eager
    assert run(tmp_path, "control", 1, flags, before=_seeding_new_generators)[2]["state"] != eager[2]["state"]


def test_a_graph_of_a_whole_iteration_keeps_the_order_of_its_sums(tmp_path, device):
    flags = f"--deterministic-collectives --global-batch-size 3 --no-check-for-nan-in-loss-and-grad {SHARDED}"
    graphed = run(tmp_path, "graph", 3, f"{flags} {GRAPHS} full_iteration", before=with_graphs)
    assert graphed == run(tmp_path, "eager", 3, flags)


def test_overlapped_experts_and_deferred_gradients_give_the_bits_of_a_replay_without_them(tmp_path, device):
    flags = f"{DEEPSEEK} {EP} --moe-router-force-load-balancing --train-iters 2 --global-batch-size 8"
    flags += " --overlap-moe-expert-parallel-comm --delay-wgrad-compute --reference-layout dp=4,ep=2"
    assert run(tmp_path, "job", 4, f"{flags} {OVERLAP}") == run(tmp_path, "replay", 2, flags)


def test_hybrid_eps_domain_is_kept_and_a_resume_in_another_is_told(tmp_path, device):
    flags = f"{EXPERTS} --expert-model-parallel-size 4 --moe-router-topk 3 {FLEX} hybridep --train-iters 2"
    flags, saves = f"{flags} --deterministic-collectives", tmp_path / "saves"
    whole = run(tmp_path, "whole", 4, f"{flags} --save {saves} --save-interval 1", env={VARIABLE: "2"})
    assert (
        json.loads((saves / "iter_0000001/megatron_det.json").read_text())["settings"]["hybrid_ep_domain"]
        == 2
    )
    said, _ = launch(4, f"{SMALL} {flags} --load {saves} --ckpt-step 1 --run-dir {tmp_path}/other")
    assert any("hybrid_ep_domain was 2 and is 4" in text for text in said)
    assert_close(*steps(tmp_path / "other"), whole[1])


def _for_a_schedule_and_short_documents():
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

    MockGPTLowLevelDataset.max_sequence_length = 12

    @Patches().around(argparse.ArgumentParser, "parse_args")
    def without_a_batch_size(parse, parser, words=None):
        """The example script has one among its defaults, and a schedule excludes it."""
        return parse(parser, re.sub(r"--global-batch-size \d+", "", " ".join(words or sys.argv[1:])).split())


def test_a_batch_size_schedule_document_masks_and_full_validation(tmp_path, device):
    flags = f"{SMALL} --step-batch-size-schedule 0:3,90:6 --train-iters 6 --exit-interval 3 --full-validation"
    flags += " --transformer-impl local --no-persist-layer-norm --no-masked-softmax-fusion --eval-interval 2"
    flags += " --multiple-validation-sets"  # Without it, Megatron 0.21 fails in a full validation.

    def trained(name, ranks, more):
        launch(
            ranks, f"{flags} {more} --run-dir {tmp_path / name}", before=_for_a_schedule_and_short_documents
        )
        return steps(tmp_path / name)

    resets = "--reset-attention-mask --reset-position-ids"
    job = trained("job", 3, f"{resets} {CURRENT}")
    assert [line["batch-size"] for line in job] == [3, 6, 6] and "validation lm loss" in job[1]
    replay = f"{resets} --reference-layout dp=3,ep=1"
    assert trained("replay", 1, replay) == job
    trained(
        "resumed", 1, f"{replay} --save {tmp_path}/saves --save-interval 9"
    )  # It ends where the size changes.
    assert trained("resumed", 1, f"{replay} --load {tmp_path}/saves") == job
    assert (
        trained("control", 1, "--reference-layout dp=3 --exit-interval 1")[0]["lm loss"] != job[0]["lm loss"]
    )


def test_the_benchmark_times_a_script_and_keeps_its_record(tmp_path, device):
    flags = f"{CURRENT} {SCRIPT} {ENGINE} {SMALL} {MAMBA} --rounds 2 --warmup 1 --max-ratio 99 --run-dir {tmp_path}"
    command = [sys.executable, "-m", "megatron_det", "bench", "step", "--json", *flags.split()]
    (result,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["results"]
    assert len(result["rounds"]) == 2 and min(map(min, result["rounds"])) > 0
    assert (
        [each.name for each in tmp_path.glob("*/*")] == [result["variant"]] == ["reference-layout(current)"]
    )
    record = load_run(next(tmp_path.glob("*/*")))
    assert (
        list(record.steps) == [1, 2, 3, 4] and "Mamba layers" in record.launches[0]["not_verified_on_a_gpu"]
    )
