"""A folder of checkpoints, laid out as Megatron-LM lays it out. Nothing here imports torch."""

import argparse
import os
import re
import zlib
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError
from megatron_det.files import read_text

TRACKER = "latest_checkpointed_iteration.txt"


def step_folder(root: str | Path, step: int) -> Path:
    return Path(root) / f"iter_{step:07d}"


def latest(root: str | Path) -> Path | None:
    tracker = Path(root) / TRACKER
    if not tracker.exists():
        return None
    text = read_text(tracker).strip()
    if text == "release":
        return Path(root) / text
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(
            f"{tracker} is corrupt: it should hold a step number. Write the last good step into it."
        )
    return step_folder(root, int(text))


def of_a_script(args: Any, root: str | None, step: int | None = None) -> list[Path]:
    """Where Megatron-LM's `args` put the checkpoints of `step`, or the latest, with the one that it loads first.

    Its non-persistent checkpoints have a root of their own, and win a tie.
    """
    roots = [root] if root else []
    if getattr(args, "non_persistent_ckpt_type", None) == "global":
        other = args.non_persistent_global_ckpt_dir or (root and os.path.join(root, "non_persistent"))
        roots[:0] = [other] if other else []
    folders = [step_folder(each, step) if step else latest(each) for each in roots]
    found = [folder for folder in folders if folder and folder.is_dir()]
    return sorted(found, key=lambda folder: "" if folder.name == "release" else folder.name, reverse=True)


def to_load(args: argparse.Namespace) -> Path | None:
    """The checkpoint that `args` resume from, or None. Refuses settings that would lose a checkpoint."""
    same = bool(args.load and args.save) and os.path.realpath(args.load) == os.path.realpath(args.save)
    if args.save:
        if Path(args.save).exists() and not Path(args.save).is_dir():
            raise InputError(f"--save {args.save} is a file. Give a folder.")
        last = latest(args.save)
        if last and not (same and (not args.ckpt_step or step_folder(args.save, args.ckpt_step) == last)):
            raise InputError(
                f"--save {args.save} holds checkpoints up to {last.name}, which this run would overwrite. "
                "Pass the same folder as --load to go on from there, or save elsewhere."
            )
    if not args.load:
        return None
    if args.ckpt_step:
        found: Path | None = step_folder(args.load, args.ckpt_step)
    else:
        found = Path(args.load) if re.fullmatch(r"iter_\d+", Path(args.load).name) else latest(args.load)
    if found is None and same:
        return None  # the first launch of a job that resumes itself
    if found is None or not found.is_dir():
        raise InputError(
            f"--load: there is no checkpoint at {found or args.load}. Check the path, or drop --load."
        )
    return found


def checksum(path: Path) -> str:
    size = crc = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return f"{size}:{crc:08x}"
