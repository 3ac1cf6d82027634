"""Where torch or Megatron go by a backend's name, and so miss ours. For every version."""

import datetime
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError


def accept_monitored_barrier(patches: Patches, is_ours: Callable[[Any], bool]) -> None:
    """Up to 2.13, torch allows it only on a backend named gloo, and then only on one that takes CPU tensors."""

    @patches.around(dist, "monitored_barrier")
    @patches.around(distributed_c10d, "monitored_barrier")
    def monitored_barrier(
        original: Any, group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> None:
        if not is_ours(group):
            return original(group, timeout, wait_all_ranks)
        if isinstance(timeout, float):
            timeout = datetime.timedelta(seconds=timeout)
        if timeout is not None:
            distributed_c10d._check_valid_timeout(timeout)
        group = group or distributed_c10d._get_default_group()
        return group.monitored_barrier(timeout, wait_all_ranks)


def replace_megatrons_native_groups(patches: Patches, is_ours: Callable[[Any], bool]) -> None:
    """Under a fixed-order default group, give Megatron that backend where it names nccl, and refuse ucc.

    It names one for `pipeline_model_parallel_comm_backend` and between the modules of a multimodal model, and
    sums floats over those groups. Its gloo groups only move checkpoint data.
    """
    signature = inspect.signature(distributed_c10d.new_group)

    @patches.around(dist, "new_group")
    @patches.around(distributed_c10d, "new_group")  # torch's helpers, such as `new_subgroups`, call this one
    def new_group(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        asked = str(call.arguments.get("backend")).lower()
        if asked not in ("nccl", "ucc") or not is_ours(None) or not _called_by_megatron():
            return original(*args, **kwargs)
        if asked == "ucc":
            raise DeterminismError(
                f"Megatron asks for a ucc group beside {dist.get_backend()}, and its sums would have no "
                "fixed order. Remove --pipeline-model-parallel-comm-backend."
            )
        call.arguments["backend"] = dist.get_backend()
        return original(*call.args, **call.kwargs)


def _called_by_megatron() -> bool:
    frame: Any = sys._getframe(3)  # above `new_group` and its patch
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("megatron.")
