# RoPE, RMSNorm, SwiGLU, grouped-query attention, no biases and untied embeddings.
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
  --position-embedding-type: rope
  --normalization: RMSNorm
  --swiglu: true
  --group-query-attention: true
  --num-query-groups: 2
  --disable-bias-linear: true
  --untie-embeddings-and-output-weights: true
  --deterministic-mode: true
TEST_TYPE: regular
