#!/usr/bin/env bash
# Usage: .ci/trainers.sh VENV [OTHER_VENV]
# Installs Megatron-Bridge, ms-swift, Hugging Face's Trainer and Ray into VENV, for a machine without a GPU.
# If OTHER_VENV exists, VENV uses its packages where they suit, which saves installing torch again.
set -euo pipefail
python=$1/bin/python
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
install() { "$python" -m pip install --quiet --constraint "$(dirname "$0")/trainers.txt" "$@"; }

if [ $# -gt 1 ] && [ -x "$2/bin/python" ]; then
    "$2/bin/python" -c 'import importlib.metadata as m; print(m.distribution("torch").locate_file(""))' \
        >"$site/borrowed.pth" || rm "$site/borrowed.pth"
fi

# The te-cpu extra, without its megatron-core 0.21. Then what Bridge imports to train, and the other trainers.
install torch megatron-core transformer-engine triton pydantic onnx onnxscript nvdlfw-inspect importlib-metadata \
    transformers peft datasets accelerate diffusers torchvision nvidia-modelopt megatron-energon \
    omegaconf hydra-core rich six wandb defusedxml nvidia-ml-py ray emerging-optimizers \
    trl addict binpacking dacite json-repair matplotlib modelscope scipy sentencepiece tiktoken
# Bridge declares packages that need CUDA to build, and ms-swift those of its web page and servers.
install --no-deps megatron-bridge ms-swift mcore-bridge
# This wheel is tagged for glibc 2.39, so pip does not offer it on Debian 12. Training runs with it all the same.
install --no-deps --only-binary=:all: --platform manylinux_2_39_x86_64 --target "$site" nvidia-resiliency-ext
