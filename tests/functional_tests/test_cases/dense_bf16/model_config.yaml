# GPT in bf16 with dropout and recomputation, on mock data.
ENV_VARS:
  GPUS_PER_NODE: 1
MODEL_ARGS:
  --num-layers: 2
  --hidden-size: 32
  --num-attention-heads: 4
  --seq-length: 16
  --micro-batch-size: 2
  --global-batch-size: 4
  --train-iters: 20
  --lr: 1.0e-3
  --mock-data: true
  --hidden-dropout: 0.1
  --attention-dropout: 0.1
  --bf16: true
  --recompute-granularity: full
  --deterministic-mode: true
TEST_TYPE: regular
