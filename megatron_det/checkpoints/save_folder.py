"""A folder of checkpoints, laid out as Megatron-LM lays it out. Nothing here imports torch."""

import contextlib
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from megatron_det.errors import InputError
from megatron_det.files import lock, read_text
from megatron_det.rules.job import Job

TRACKER = "latest_checkpointed_iteration.txt"
_LOCK = ".save.lock"
# What a distributed checkpoint may hold before its last rank has written.
_WRITTEN_FIRST = re.compile(r".*\.(distcp|tmp)|common\.pt|megatron_det\.json")
_STEP_FOLDER = re.compile(r"iter_([0-9]+)")


def step_folder(root: str | Path, step: int) -> Path:
    return Path(root) / f"iter_{step:07d}"


def latest(root: str | Path) -> Path | None:
    tracker = Path(root) / TRACKER
    if not os.path.exists(tracker):
        return None
    text = read_text(tracker).strip()
    if text == "release":
        return Path(root) / text
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise InputError(
            f"{tracker} is corrupt: it should hold a step number. Write the last good step into it."
        )
    return step_folder(root, int(text))


def is_same(one: str | None, other: str | None) -> bool:
    return bool(one and other and os.path.realpath(one) == os.path.realpath(other))


def root_of(path: str | None) -> str | None:
    """The built-in trainer and Megatron-Bridge also take one step's folder to load."""
    is_a_step = path and _STEP_FOLDER.fullmatch(Path(path).name) and not os.path.exists(Path(path) / TRACKER)
    return str(Path(path).parent) if path and is_a_step else path


def non_persistent_root(job: Job, root: str | None) -> str | None:
    """Where the job puts the global non-persistent checkpoints that go with `root`."""
    if job.non_persistent_ckpt_type != "global":
        return None
    return job.non_persistent_global_ckpt_dir or (root and os.path.join(root, "non_persistent"))


def of_a_job(job: Job, root: str | None, step: int | None = None) -> list[Path]:
    """Where the job puts the checkpoints of `step`, or the latest, with the one that it loads first.

    Its non-persistent checkpoints have a root of their own, and win a tie.
    """
    if root and root_of(root) != root:
        return [Path(root)]
    roots = [each for each in (non_persistent_root(job, root), root) if each]
    folders = [step_folder(each, step) if step else latest(each) for each in roots]
    found = [folder for folder in folders if folder and folder.is_dir()]
    return sorted(found, key=lambda folder: "" if folder.name == "release" else folder.name, reverse=True)


def step_of(folder: Path) -> int:
    """0 for a `release` checkpoint."""
    found = _STEP_FOLDER.fullmatch(folder.name)
    return int(found[1]) if found else 0


def whole_checkpoints(root: str | Path) -> list[Path]:
    """All that `root` holds, earliest first, but for what a save that was cut short has left."""
    if not os.path.isdir(root := Path(root)):
        return []
    last = latest(root)

    def is_whole(folder: Path) -> bool:
        if folder == last:
            return True
        if _marker(root, step_of(folder)).exists():
            return False
        return folder.is_file() or not all(_WRITTEN_FIRST.fullmatch(part.name) for part in folder.glob("*"))

    found = (folder for folder in root.glob("*") if folder == last or _STEP_FOLDER.fullmatch(folder.name))
    return sorted(filter(is_whole, found), key=step_of)


def refuse_to_overwrite(root: str, start: int | None, flag: str = "--save") -> None:
    """A run may save only to a folder with no checkpoint, or to the one whose last checkpoint it goes on from.

    `start` is the step that it loaded from there, or None.
    """
    if os.path.exists(root) and not os.path.isdir(root):
        raise InputError(f"{flag} {root} is a file. Give a folder.")
    if not (found := whole_checkpoints(root)) or (start is not None and step_of(found[-1]) <= start):
        return
    fix = "Pass the same folder as --load to go on from there"
    if found[-1] != latest(root):
        fix = f"To go on from there, write {step_of(found[-1])} into its {TRACKER} and --load it"
    elif start is not None:
        fix = f"This run starts after step {start}. Go on from the last one"
    raise InputError(
        f"{flag} {root} holds checkpoints up to {found[-1].name}, which this run would overwrite. "
        f"{fix}, or save elsewhere."
    )


@contextlib.contextmanager
def held(root: str, flag: str = "--save") -> Iterator[None]:
    """Make the folder, prove that it can be written, and keep other jobs out of it. One rank does this."""
    with contextlib.ExitStack() as exits:
        try:
            os.makedirs(root, exist_ok=True)
            if not lock(exits.enter_context(open(Path(root) / _LOCK, "ab"))):
                raise InputError(
                    f"{flag} {root}: another job is saving there now. Wait for it to end, or save elsewhere."
                )
            with tempfile.TemporaryFile(dir=root, buffering=0) as probe:
                probe.write(b"0")
        except OSError as error:
            raise InputError(
                f"{flag} {root} cannot be written: {error.strerror}. Give a writable folder with free space."
            ) from None
        yield


def begin_save(root: str | Path, step: int) -> None:
    """Until `end_save`, the step's folder is no checkpoint, and a later launch may write it again."""
    _marker(root, step).touch()


def end_save(root: str | Path, step: int) -> None:
    _marker(root, step).unlink(missing_ok=True)


def _marker(root: str | Path, step: int) -> Path:
    return Path(root) / f".saving-{step}"


def is_part_of_a_checkpoint(path: str | Path) -> bool:
    return any(folder in whole_checkpoints(folder.parent) for folder in _step_folders_around(path))


def _step_folders_around(path: str | Path) -> list[Path]:
    """The folders with a checkpoint's name that `path` is, or lies in."""
    real = Path(os.path.realpath(path))
    return [folder for folder in (real, *real.parents) if _STEP_FOLDER.fullmatch(folder.name)]


def refuse_outputs_in_checkpoints(job: Job) -> None:
    """A step's folder belongs to its checkpoint. A save replaces it, and Megatron may remove it."""
    roots = {Path(os.path.realpath(root)) for root in (job.save, job.load) if root}
    for name in ("save", "run_dir", "tensorboard_dir"):
        for folder in _step_folders_around(given) if (given := getattr(job, name)) else ():
            if folder.parent in roots or is_same(str(folder), job.load):
                raise InputError(
                    f"--{name.replace('_', '-')} {given} is inside the checkpoint {folder}. Give another folder."
                )
    frequent = non_persistent_root(job, job.save) if job.save else None
    for name in ("save", "load", "pretrained_checkpoint") if frequent else ():
        given = getattr(job, name)
        if given and frequent and Path(os.path.realpath(given)).is_relative_to(os.path.realpath(frequent)):
            raise InputError(
                f"--non-persistent-global-ckpt-dir {frequent} holds --{name.replace('_', '-')} {given}, and "
                "Megatron removes all but the last checkpoint under it. Give it a folder of its own."
            )


def to_load(job: Job) -> Path | None:
    """The checkpoint that the job resumes from, or None. Refuses settings that would lose a checkpoint."""
    refuse_outputs_in_checkpoints(job)
    found = None
    if job.load and job.ckpt_step:
        found = step_folder(job.load, job.ckpt_step)
    elif job.load:
        found = Path(job.load) if _STEP_FOLDER.fullmatch(Path(job.load).name) else latest(job.load)
    same = is_same(job.load, job.save)
    if job.save:
        goes_on = found is not None and is_same(str(found.parent), job.save)
        refuse_to_overwrite(job.save, step_of(found) if found and goes_on else None)
    if not job.load or (found is None and same):
        return None  # or the first launch of a job that resumes itself
    if found is None or not os.path.isdir(found):
        raise InputError(
            f"--load: there is no checkpoint at {found or job.load}. Check the path, or drop --load."
        )
    return found


def checksum(path: Path) -> str:
    size = crc = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return f"{size}:{crc:08x}"
