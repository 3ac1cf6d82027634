# Four experts over two ranks, with an auxiliary loss.
ENV_VARS:
  GPUS_PER_NODE: 2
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
  --num-experts: 4
  --expert-model-parallel-size: 2
  --moe-token-dispatcher-type: alltoall
  --moe-aux-loss-coeff: 0.01
  --disable-bias-linear: true
  --deterministic-collectives: true
TEST_TYPE: regular
