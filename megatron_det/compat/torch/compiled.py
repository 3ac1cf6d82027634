"""What `torch.compile` has compiled in this process. torch 2 keeps this in private modules."""

from types import CodeType

import torch
from torch._dynamo import convert_frame, utils

from megatron_det.compat.patches import Patches


def is_compiled(function: object) -> bool:
    """`torch.compiler.disable` leaves the same mark as `torch.compile`, and one more."""
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(
        function, "_torchdynamo_disable", False
    )


def start_afresh() -> None:
    """Forget every compilation, so that none is shaped by an earlier call's sizes."""
    torch.compiler.reset()
    utils.counters.clear()


def graph_count() -> int:
    return utils.counters["stats"]["unique_graphs"]


def code_objects() -> list[CodeType]:
    """Of the functions that were given to the compiler, on any thread."""
    return [code for reference in convert_frame.input_codes.seen if (code := reference()) is not None]


def deterministic_on_every_thread(patches: Patches) -> None:
    """`use_deterministic_algorithms` tells Inductor on its own thread only, and autograd's compiles the backward."""
    from torch._inductor import config

    patches.set(vars(config)["_config"]["deterministic"], "default", True)
