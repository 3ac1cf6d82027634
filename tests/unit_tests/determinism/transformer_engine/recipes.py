"""Tiny versions of what people train, as flags of a script on megatron.training, with the default fusions."""

import contextlib
import dataclasses
import io
import os
import runpy
import sys
import warnings

from megatron_det.determinism import check
from megatron_det.errors import DeterminismWarning
from megatron_det.testing import run_on_ranks

from ..collectives.reference import OVER_NCCL
from ..integrations.test_examples import SCRIPT

ENGINE = (
    "--transformer-impl transformer_engine --num-layers 2 --hidden-size 32 --ffn-hidden-size 64 --train-iters 4 "
    "--global-batch-size 6 --micro-batch-size 1 --hidden-dropout 0 --attention-dropout 0"
)
LLAMA = (
    "--bf16 --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope "
    "--untie-embeddings-and-output-weights"
)
GQA = "--group-query-attention --num-query-groups 2"
EXPERTS = "--num-experts 4 --moe-grouped-gemm --moe-token-dispatcher-type alltoall --moe-ffn-hidden-size 32"
DEEPSEEK = (
    f"{LLAMA} {EXPERTS} --multi-latent-attention --q-lora-rank 16 --kv-lora-rank 16 --qk-head-dim 8 "
    "--qk-pos-emb-head-dim 8 --v-head-dim 8 --qk-layernorm --moe-layer-freq [0,1] "
    "--moe-shared-expert-intermediate-size 32 --moe-router-score-function sigmoid --moe-router-dtype fp32 "
    "--moe-router-enable-expert-bias --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.001 "
    "--moe-permute-fusion --mtp-num-layers 1"
)
FP8 = f"{LLAMA} --num-layers 1 --seq-length 32 --max-position-embeddings 32 --fp8-format hybrid --fp8-recipe"
FSDP = (
    "--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params --ckpt-format fsdp_dtensor "
    "--megatron-fsdp-main-grads-dtype fp32"
)
SHARDED = "--use-distributed-optimizer"
OVERLAP = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather"
TP_SP = "--tensor-model-parallel-size 2 --sequence-parallel"
VPP = "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"
EP = "--expert-model-parallel-size 2"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """`model` also runs on one rank, with the flags `alone`. `layout` needs `ranks`."""

    model: str
    layout: str
    ranks: int
    tolerance: float = 0.02
    env: dict = dataclasses.field(default_factory=dict)
    alone: str = (
        "--no-load-optim"  # one step needs no optimizer state, which most formats tie to their layout
    )


RECIPES = {
    "llama": Recipe(f"{LLAMA} {GQA} --num-layers 4", f"{TP_SP} {VPP} {OVERLAP}", 4),
    "mixtral": Recipe(
        f"{LLAMA} {GQA} {EXPERTS} --moe-aux-loss-coeff 0.01 --global-batch-size 4", f"{EP} {OVERLAP}", 4
    ),
    "deepseek": Recipe(f"{DEEPSEEK} --global-batch-size 4", f"{EP} {SHARDED}", 4),
    "context": Recipe(f"{LLAMA} {GQA} --global-batch-size 2", f"--context-parallel-size 4 {SHARDED}", 4),
    "fp8-tensorwise": Recipe(f"{FP8} tensorwise --fp8-param-gather {SHARDED}", TP_SP, 4, 0.1),
    "fp8-blockwise": Recipe(f"{FP8} blockwise --global-batch-size 3", SHARDED, 3, 0.1),
    "fp8-delayed": Recipe(
        f"{FP8} delayed --global-batch-size 3", "", 3, 0.1, {"NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"}
    ),
    "fp16": Recipe("--fp16 --initial-loss-scale 1024 --loss-scale-window 2", OVERLAP, 3),
    # Its weights are part of the optimizer's state.
    "fsdp": Recipe(f"{LLAMA} {FSDP} {SHARDED}", "", 3, alone=""),
}


def _run_script(flags, plant, before):
    """Returns our warnings, and the places of native floating-point sums."""
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
    from megatron.core.ssm.gated_delta_net import common as gated_delta_net

    import megatron_det
    from megatron_det.compat.megatron import scripts
    from megatron_det.compat.patches import Patches
    from megatron_det.testing import record_native_sums

    def train(call, given):
        plant(given["model"])
        return call()

    MockGPTLowLevelDataset.size = 30  # shuffling its usual 100,000 documents takes longer than the steps
    gated_delta_net.HAVE_FLA = True  # it insists on that library, and calls none of it in deterministic mode
    if before:
        before()
    sys.argv = [SCRIPT, *f"{ENGINE} {flags}".split()]
    with (
        record_native_sums() as sums,
        warnings.catch_warnings(record=True) as caught,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        warnings.simplefilter("always")
        megatron_det.attach()
        if plant:
            scripts.hook(Patches(), "train", train)
        try:
            runpy.run_path(SCRIPT, run_name="__main__")
        except SystemExit as ending:
            assert not ending.code
    return [str(each.message) for each in caught if each.category is DeterminismWarning], {
        each.site for each in sums
    }


def launch(ranks, flags, *, plant=None, before=None, env=None):
    """Run the example script. Each rank calls `before()` first, and `plant(model)` before the first step."""
    env = {**check(env=dict(os.environ)).defaults, **OVER_NCCL, **(env or {})}
    results = run_on_ranks(_run_script, ranks, flags, plant, before, backend=None, env=env)
    return results[0][0], set().union(*(sums for _, sums in results))
