"""Where a run writes, and sending all of it elsewhere for a launch of `verify` or `test`."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from megatron_det.integrations import checkpoint_folder

VARIABLE = "MEGATRON_DET_OUTPUT_PREFIX"
"""Where it is set, the run writes only to PREFIX-NAME, and under PREFIX."""

# Megatron-LM's arguments that name an output, and the NAME of each. Caches are shared, and are not among them.
NAMES = {
    "save": "checkpoints",
    "non_persistent_global_ckpt_dir": "non-persistent",
    "non_persistent_local_ckpt_dir": "local-checkpoints",
    "ckpt_convert_save": "converted",
    "dataloader_save": "dataloader",
    "tensorboard_dir": "tensorboard",
    "wandb_save_dir": "wandb",
    "config_logger_dir": "configs",
    "save_config_filepath": "config.yaml",
    "dump_param_to_param_group_map": "param-groups",
    "memory_snapshot_path": "snapshot.pickle",
    "flight_recorder_dump_path": "flight-recorder",
    "result_rejected_tracker_filename": "rejected.txt",
    "moe_routing_trace_path": "routing",
    "triton_autotune_record_path": "autotune.json",
    "logits_save_dir": "logits",
    "logits_save_directory": "logits",
    "rl_profile_dir": "rl-profile",
    "rl_rollout_bank_dir": "rollouts",
}


def place(prefix: str | Path, argument: str) -> str:
    """Where a launch with that prefix writes what `argument` names."""
    return f"{os.path.abspath(prefix)}-{NAMES[argument]}"


def environment(prefix: Path) -> dict[str, str]:
    """The variables that redirect a launch."""
    return {VARIABLE: os.path.abspath(prefix), "WANDB_MODE": "offline"}


def redirect(args: Any) -> None:
    """Change parsed arguments as `VARIABLE` asks. The run still starts from the checkpoint that it would have."""
    if not (prefix := os.environ.get(VARIABLE)):
        return
    moved = {
        name: path
        for name in NAMES
        if (path := getattr(args, name, None))
        and os.path.abspath(path) != place(prefix, name)
        and not Path(os.path.abspath(path)).is_relative_to(prefix)
    }
    if not getattr(args, "record_memory_history", False):
        moved.pop("memory_snapshot_path", None)  # it has a default
    if not moved:
        return
    _keep_the_start(args, moved, prefix)
    vars(args).update({name: place(prefix, name) for name in moved})
    if os.environ.get("RANK", "0") == "0":
        flags = ", ".join(f"--{name.replace('_', '-')} {path}" for name, path in moved.items())
        print(f"This launch keeps no {flags}. It writes to {prefix}-* instead.", file=sys.stderr, flush=True)


def _keep_the_start(args: Any, moved: dict[str, str], prefix: str) -> None:
    """Some outputs are also read, when a job resumes."""
    if not args.load:
        return
    step = getattr(args, "ckpt_step", None)
    found = checkpoint_folder.of_a_script(args, args.load)
    frequent = moved.get("non_persistent_global_ckpt_dir")
    if found and not step and frequent and found[0].parent == Path(frequent):
        args.load = frequent
    elif not found and not step and checkpoint_folder.is_same(args.load, moved.get("save")):
        checkpoint_folder.refuse_to_overwrite(args.load, None)
        args.load = None  # the first launch of a job that resumes itself
    if found and "dataloader_save" in moved and os.environ.get("RANK", "0") == "0":
        name = checkpoint_folder.step_folder("", step).name if step else found[0].name
        if (states := Path(moved["dataloader_save"], name)).is_dir():
            shutil.copytree(states, Path(place(prefix, "dataloader_save"), name), dirs_exist_ok=True)
