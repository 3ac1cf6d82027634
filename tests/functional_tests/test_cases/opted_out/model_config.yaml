# No guarantee, and the backend's own summation order: compared approximately.
ENV_VARS:
  GPUS_PER_NODE: 3
  NON_DETERMINSTIC_RESULTS: 1
MODEL_ARGS:
  --num-layers: 2
  --hidden-size: 32
  --num-attention-heads: 4
  --seq-length: 16
  --micro-batch-size: 2
  --global-batch-size: 6
  --train-iters: 20
  --lr: 1.0e-3
  --data-path: ${CASE_PATH}/../../corpus.txt
METRICS:
  - lm loss
  - params-norm
TEST_TYPE: regular
