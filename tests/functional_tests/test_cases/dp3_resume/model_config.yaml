# Steps 11 to 20 run again from the checkpoint of step 10, with dropout and a sharded optimizer.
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
  --hidden-dropout: 0.1
  --attention-dropout: 0.1
  --use-distributed-optimizer: true
  --save: ${CHECKPOINT_SAVE_PATH}
  --load: ${CHECKPOINT_LOAD_PATH}
  --save-interval: 10
  --deterministic-collectives: true
TEST_TYPE: ckpt-resume
