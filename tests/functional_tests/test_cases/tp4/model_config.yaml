# Tensor parallelism over four ranks.
ENV_VARS:
  GPUS_PER_NODE: 4
MODEL_ARGS:
  --num-layers: 2
  --hidden-size: 32
  --num-attention-heads: 4
  --seq-length: 16
  --micro-batch-size: 2
  --global-batch-size: 2
  --train-iters: 20
  --lr: 1.0e-3
  --data-path: ${CASE_PATH}/../../corpus.txt
  --tensor-model-parallel-size: 4
  --deterministic-collectives: true
TEST_TYPE: regular
