"""Loading quantised weights with the scales that they were saved with."""

from collections.abc import Callable
from typing import Any

import torch

from megatron_det.compat.patches import Patches


def requantise_on_load(patches: Patches) -> None:
    """Before 0.21, a load quantises the saved weights a second time, where a step quantises the main weights."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    if hasattr(DistributedOptimizer, "quantize_and_sync_model_params_from_main_params"):
        return

    def then_quantise(load: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
        load(self, *args, **kwargs)
        if self.ddp_config.fp8_param_gather or getattr(self.ddp_config, "fp4_param_gather", False):
            _quantise(self)

    for form in ("dp_zero", "dp_reshardable", "fully_reshardable", "fs_model_space"):
        patches.around(DistributedOptimizer, f"load_parameter_state_from_{form}")(then_quantise)


@torch.no_grad()
def _quantise(optimizer: Any) -> None:
    """As at the end of a step."""
    if optimizer.config.reuse_grad_buf_for_mxfp8_param_ag:
        optimizer._copy_main_params_to_param_buffer()
    else:
        optimizer._copy_main_params_to_model_params()
    for chunk in optimizer.model_chunks:
        chunk.start_param_sync(force_sync=True)
