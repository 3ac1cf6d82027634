"""Megatron's distributed checkpoints, in the form that any layout can load."""

import contextlib
import copy
import importlib
import queue
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_det.checkpoints import failed_saves
from megatron_det.compat.patches import Patches

RESHARDABLE = {
    "distrib_optim_sharding_type": "fully_reshardable",
    "chained_optim_avoid_prefix": True,
    "singleton_local_shards": False,
}

# Where master weights are kept: by the distributed optimizer, by the plain one in bf16, and in fp32.
_MASTER_PREFIXES = ("optimizer.state.param.", "optimizer.state.fp32_param.", "")


def save(state: dict[str, Any], directory: Path) -> None:
    """A failed write is an `OSError`, at least on the rank that made it, and leaves no rank waiting."""
    from megatron.core import dist_checkpointing

    with Patches() as patches:
        save_without_a_server(patches)
        with failed_saves.errors_at_the_end():
            dist_checkpointing.save(state, str(directory), content_metadata=RESHARDABLE)


def save_without_a_server(patches: Patches) -> None:
    """For one queue, each rank spawns a process that imports the script again. A synchronous save needs none."""
    with contextlib.suppress(ImportError):  # 0.21 has no such writer
        writer = importlib.import_module("megatron.core.dist_checkpointing.strategies.filesystem_async")
        for name in vars(writer).keys() & {"get_write_results_queue", "_get_write_results_queue"}:
            patches.set(writer, name, queue.Queue)


def sharding_of(directory: Path) -> str:
    """ "torch" for Megatron's old format, and otherwise how the distributed optimizer's state is laid out."""
    from megatron.core import dist_checkpointing

    if not dist_checkpointing.check_is_distributed_checkpoint(str(directory)):
        return "torch"
    metadata = RESHARDABLE | (dist_checkpointing.load_content_metadata(str(directory)) or {})
    return str(metadata["distrib_optim_sharding_type"])


def _dicts(tree: Any) -> Iterator[dict[Any, Any]]:
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for branch in list(tree.values() if isinstance(tree, dict) else tree):
            yield from _dicts(branch)


def _arrangement(optimizer_state: Any) -> tuple[bool, list[list[bool]]]:
    """Whether it is distributed, and which groups of each chained optimizer hold experts. At EP=1 none does."""
    parts = list(_dicts(optimizer_state))
    groups = [part["param_groups"] for part in parts if "param_groups" in part]
    return (
        any("param_state_sharding_type" in part for part in parts),
        [[bool(group.get("is_expert_parallel")) for group in each] for each in groups],
    )


def saved_arguments(directory: Path) -> dict[str, Any]:
    """Those that Megatron keeps in a distributed checkpoint."""
    from megatron.core import dist_checkpointing

    args = dist_checkpointing.load_common_state_dict(str(directory)).get("args")
    return vars(args) if args else {}


def load_optimizer_state(wanted: Any, directory: Path | str) -> Any:
    """Fill an optimizer's `sharded_state_dict(is_loading=True)`, however the one that saved was arranged.

    Distributed or not, and with the experts apart or not, it keeps its tensors in model space. But the kinds name
    the master weights and count steps differently.
    """
    import torch
    from megatron.core import dist_checkpointing, optimizer
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
    from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase

    stored = dist_checkpointing.load_tensors_metadata(str(directory))
    masters = next(prefix for prefix in _MASTER_PREFIXES if any(key.startswith(prefix) for key in stored))
    shards = {id(leaf): leaf for leaf in nested_values(wanted) if isinstance(leaf, ShardedBase)}
    for shard in shards.values():
        if prefix := next(prefix for prefix in _MASTER_PREFIXES if shard.key.startswith(prefix)):
            shard.key = masters + shard.key.removeprefix(prefix)
    loaded = dist_checkpointing.load(
        {"shards": dict(shards)}, str(directory), validate_access_integrity=False
    )

    def filled(leaf: Any) -> Any:
        if isinstance(leaf, LocalNonpersistentObject):
            return leaf.unwrap()
        return loaded["shards"][id(leaf)] if isinstance(leaf, ShardedBase) else leaf

    state = dict_list_map_outplace(filled, wanted)
    saved = list(_dicts(loaded["optimizer"]))
    steps = [
        float(part[key]) for key in ("common_step", "step") for part in saved if part.get(key) is not None
    ]
    scalers = [part["grad_scaler"] for part in saved if part.get("grad_scaler")]
    for part in _dicts(state):
        if scalers and "grad_scaler" in part:
            part["grad_scaler"] = copy.deepcopy(scalers[0])
        if steps and "param_groups" in part:
            if "state" in part and optimizer.USING_PYTORCH_OPTIMIZER:
                part["state"]["common_step"] = torch.tensor(max(steps))
            else:
                for group in part["param_groups"]:
                    group["step"] = int(max(steps))
    return state


def load_any_optimizer(patches: Patches) -> None:
    """Let a script resume at another EP size, and with the distributed optimizer switched on or off."""
    from megatron.core import dist_checkpointing

    @patches.around(dist_checkpointing, "load_content_metadata")
    def metadata(read_metadata: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**RESHARDABLE, **(read_metadata(*args, **kwargs) or {})}

    @patches.around(dist_checkpointing, "load")
    def load_across(load: Any, wanted: dict[str, Any], directory: Any, *args: Any, **kwargs: Any) -> Any:
        saved = (
            dist_checkpointing.load_common_state_dict(directory).get("optimizer")
            if "optimizer" in wanted
            else None
        )
        if saved is None or _arrangement(saved) == _arrangement(wanted["optimizer"]):
            return load(wanted, directory, *args, **kwargs)
        optimizer_state = load_optimizer_state(wanted.pop("optimizer"), directory)
        return {**load(wanted, directory, *args, **kwargs), "optimizer": optimizer_state}
