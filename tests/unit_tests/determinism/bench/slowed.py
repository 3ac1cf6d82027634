"""`megatron-det`, with a regression planted in layout invariance. Each step notes the state of its process."""

import json
import os
import sys
import time
from pathlib import Path

import torch

from megatron_det.cli import main
from megatron_det.guarantee import Guarantee
from megatron_det.trainer.trainer import Trainer

params_norm = Trainer._params_norm


def slow_params_norm(trainer):
    state = {
        "deterministic kernels": torch.are_deterministic_algorithms_enabled(),
        "variables": "CUBLAS_WORKSPACE_CONFIG" in os.environ,
        "fixed order": torch.distributed.get_backend(trainer.groups.dp).startswith("det_"),
    }
    if trainer.groups.dp.rank() == 0:
        Path(f"{Guarantee.of(trainer.args).label}.json").write_text(json.dumps(state))
    if trainer.run.invariance:
        time.sleep(1)
    return params_norm(trainer)


Trainer._params_norm = slow_params_norm

if __name__ == "__main__":
    sys.exit(main())
