#!/bin/bash
# A launch script. It names no folder for the record, since each launch finds one in MEGATRON_DET_RUN_DIR.
#
# megatron-det verify -- bash examples/launch.sh
set -e
export GLOO_SOCKET_IFNAME=lo
torchrun --nproc-per-node "${RANKS:-3}" --master-addr 127.0.0.1 --master-port "${PORT:-29500}" \
    -m megatron_det run "$(dirname "$0")/unmodified.py" --deterministic-collectives "$@"
