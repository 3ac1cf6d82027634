"""Getting torch and Megatron ready to run on this machine."""

import functools
from typing import TYPE_CHECKING

from megatron_det.compat import probes
from megatron_det.errors import InputError

if TYPE_CHECKING:
    import torch


@functools.cache
def gpu_in_use() -> bool:
    """Whether this process can see a CUDA or ROCm device. It does not initialise one."""
    import torch

    return torch.cuda.device_count() > 0


def uses_stand_ins() -> bool:
    """Whether Transformer Engine runs here over torch versions of its kernels."""
    return not gpu_in_use() and probes.engine_suits_the_stand_ins()


def refuse_a_hidden_engine() -> None:
    """For a job that asks for Transformer Engine. Without a GPU, a version that has no stand-ins is hidden."""
    if (version := probes.transformer_engine_version()) and not gpu_in_use() and not uses_stand_ins():
        raise InputError(
            f"--transformer-impl transformer_engine: version {version} needs a GPU. "
            "Install the `te-cpu` extra, whose version runs without one, or pass --transformer-impl local."
        )


def device() -> "torch.device":
    """Where this rank computes."""
    import torch

    return torch.device("cuda", torch.cuda.current_device()) if gpu_in_use() else torch.device("cpu")
