# bf16 with a sharded optimizer, several buckets and both overlaps.
ENV_VARS:
  GPUS_PER_NODE: 3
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
  --bf16: true
  --use-distributed-optimizer: true
  --overlap-grad-reduce: true
  --overlap-param-gather: true
  --ddp-bucket-size: 10000
  --deterministic-collectives: true
TEST_TYPE: regular
