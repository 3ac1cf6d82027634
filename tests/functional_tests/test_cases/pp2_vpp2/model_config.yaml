# An interleaved pipeline with tied embeddings.
ENV_VARS:
  GPUS_PER_NODE: 2
MODEL_ARGS:
  --num-layers: 4
  --hidden-size: 32
  --num-attention-heads: 4
  --seq-length: 16
  --micro-batch-size: 2
  --global-batch-size: 4
  --train-iters: 20
  --lr: 1.0e-3
  --data-path: ${CASE_PATH}/../../corpus.txt
  --pipeline-model-parallel-size: 2
  --num-layers-per-virtual-pipeline-stage: 1
  --deterministic-collectives: true
TEST_TYPE: regular
