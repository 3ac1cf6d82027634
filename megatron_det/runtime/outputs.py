"""Keeping outputs off what a user has: a command's output file, and all that a launch of `verify` or `test` writes."""

import argparse
import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_det.checkpoints import save_folder
from megatron_det.errors import InputError
from megatron_det.records import run
from megatron_det.rules.job import Job
from megatron_det.runtime.request_variable import Request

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
    "tensor_inspect_log_dir": "tensor-inspect",
}

# The files of a run record, of a trace, of TensorBoard and of a checkpoint folder.
_PART_OF_A_RUN = re.compile(
    "|".join(map(re.escape, (run.HEADER, run.STEPS, save_folder.TRACKER, "latest_train_state.pt")))
    + r"|superseded-\d+\.jsonl|rank-\d+\.bin|.*tfevents.*|(\.save)?\.lock"
)


def check_file(flag: str, path: str | Path, inputs: Iterable[str | Path]) -> None:
    """Refuse an output file that would land on one of `inputs`, on a part of any run, or on what is no file."""
    names = os.path.basename(path), os.path.basename(os.path.realpath(path))
    files = [part for each in inputs for part in _parts(Path(each)) if os.path.exists(part)]
    if (
        not names[0]
        or (os.path.exists(path) and not os.path.isfile(path))
        or Path(path).parent == Path("/dev")
    ):
        problem = "is a folder or a device"
    elif any(map(_PART_OF_A_RUN.fullmatch, names)):
        problem = "names a part of a run"
    elif os.path.exists(path) and save_folder.is_part_of_a_checkpoint(path):
        problem = "is a part of a checkpoint"
    elif os.path.exists(path) and any(os.path.samefile(path, file) for file in files):
        problem = "is an input of this command"
    else:
        return
    raise InputError(f"cannot write {flag} {path}: it {problem}. Name another file.")


def _parts(path: Path) -> list[Path]:
    if not os.path.isdir(path):
        return [path]
    return [part for part in path.glob("*") if _PART_OF_A_RUN.fullmatch(part.name)]


def place(prefix: str | Path, argument: str) -> str:
    """Where a launch with that prefix writes what `argument` names."""
    return f"{os.path.abspath(prefix)}-{NAMES[argument]}"


def redirect(args: Any) -> None:
    """Change parsed arguments as the request asks. The run still starts from the checkpoint that it would have."""
    if not (prefix := Request.current().prefix):
        return
    changed = {
        name: path
        for name in NAMES
        if (path := getattr(args, name, None))
        and not any(map(Path(os.path.abspath(path)).is_relative_to, (prefix, place(prefix, name))))
    }
    if not getattr(args, "record_memory_history", False):
        changed.pop("memory_snapshot_path", None)  # it has a default
    if not changed:
        return
    _keep_the_start(args, changed, prefix)
    vars(args).update({name: place(prefix, name) for name in changed})
    if os.environ.get("RANK", "0") == "0":
        flags = ", ".join(f"--{name.replace('_', '-')} {path}" for name, path in changed.items())
        print(f"This launch keeps no {flags}. It writes to {prefix}-* instead.", file=sys.stderr, flush=True)


def moved(argument: str, path: str) -> str:
    """Where this launch writes what the job would write to `path`."""
    redirect(asked := argparse.Namespace(**{argument: path}))
    return str(getattr(asked, argument))


def _keep_the_start(args: Any, changed: dict[str, str], prefix: str) -> None:
    """Some outputs are also read, when a job resumes."""
    if not getattr(args, "load", None):
        return
    step = getattr(args, "ckpt_step", None)
    found = save_folder.of_a_job(Job.of(vars(args)), args.load)
    frequent = changed.get("non_persistent_global_ckpt_dir")
    if found and not step and frequent and found[0].parent == Path(frequent):
        args.load = frequent
    elif not found and not step and save_folder.is_same(args.load, changed.get("save")):
        save_folder.refuse_to_overwrite(args.load, None)
        args.load = None  # the first launch of a job that resumes itself
    if found and "dataloader_save" in changed and os.environ.get("RANK", "0") == "0":
        name = save_folder.step_folder("", step).name if step else found[0].name
        if (states := Path(changed["dataloader_save"], name)).is_dir():
            shutil.copytree(states, Path(place(prefix, "dataloader_save"), name), dirs_exist_ok=True)
