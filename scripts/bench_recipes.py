"""Time the reference layout on a shrunk production recipe. Further flags go to `megatron-det bench step`.

python scripts/bench_recipes.py deepseek --rounds 40

It needs Transformer Engine. With megatron-core 0.21, `muon` needs emerging-optimizers from its repository.
"""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "examples/pretrain_script.py"
BENCH = "-m megatron_det bench step --nproc 2 --reference-layout current --max-ratio 1.03"
SHARED = """
    --transformer-impl transformer_engine --bf16 --swiglu --normalization RMSNorm --disable-bias-linear
    --position-embedding-type rope --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
    --use-distributed-optimizer --num-layers 2 --hidden-size 128 --ffn-hidden-size 256 --seq-length 256
    --max-position-embeddings 256 --micro-batch-size 1 --global-batch-size 8
"""
RECIPES = {
    "deepseek": """
        --multi-latent-attention --q-lora-rank 64 --kv-lora-rank 64 --qk-head-dim 32 --qk-pos-emb-head-dim 32
        --v-head-dim 32 --qk-layernorm --mtp-num-layers 1 --num-experts 4 --moe-grouped-gemm --moe-layer-freq [0,1]
        --moe-ffn-hidden-size 64 --moe-shared-expert-intermediate-size 64 --moe-router-score-function sigmoid
        --moe-router-dtype fp32 --moe-router-enable-expert-bias --moe-router-load-balancing-type seq_aux_loss
        --moe-aux-loss-coeff 0.001 --expert-model-parallel-size 2 --moe-token-dispatcher-type flex
        --moe-flex-dispatcher-backend hybridep --fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather
        --reuse-grad-buf-for-mxfp8-param-ag --use-precision-aware-optimizer --exp-avg-dtype bf16
        --exp-avg-sq-dtype bf16
    """,
    "mamba": """
        --num-layers 4 --hybrid-layer-pattern M*M- --mamba-num-groups 2 --mamba-head-dim 32 --mamba-state-dim 32
        --position-embedding-type none --spec megatron.core.models.hybrid.hybrid_layer_specs hybrid_stack_spec
    """,
    "muon": "--optimizer muon",
}

if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in RECIPES:
        sys.exit(f"Name a recipe: {', '.join(RECIPES)}.")
    flags = [*SHARED.split(), *RECIPES[sys.argv[1]].split(), *sys.argv[2:]]
    sys.exit(subprocess.call([sys.executable, *BENCH.split(), SCRIPT, *flags]))
