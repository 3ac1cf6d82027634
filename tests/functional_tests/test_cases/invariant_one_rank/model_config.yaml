# The invariant_* cases share one golden file.
ENV_VARS:
  GPUS_PER_NODE: 1
MODEL_ARGS:
  --num-layers: 4
  --hidden-size: 32
  --num-attention-heads: 4
  --seq-length: 16
  --micro-batch-size: 2
  --global-batch-size: 12
  --train-iters: 20
  --lr: 1.0e-3
  --data-path: ${CASE_PATH}/../../corpus.txt
  --hidden-dropout: 0.1
  --attention-dropout: 0.1
  --layout-invariant: true
TEST_TYPE: regular
GOLDEN_VALUES: layout_invariant
