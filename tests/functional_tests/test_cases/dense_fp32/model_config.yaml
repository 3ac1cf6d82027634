# GPT in fp32 with dropout, warm-up and cosine decay.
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
  --data-path: ${CASE_PATH}/../../corpus.txt
  --hidden-dropout: 0.1
  --attention-dropout: 0.1
  --lr-decay-style: cosine
  --lr-warmup-iters: 4
  --deterministic-mode: true
TEST_TYPE: regular
