"""The metadata in which a checkpoint keeps what decided its run's bits."""

import json
from pathlib import Path
from typing import Any

from megatron_det.checkpoints import save_folder
from megatron_det.errors import InputError
from megatron_det.files import read_text, write_atomically
from megatron_det.guarantee import Guarantee
from megatron_det.invariance.hooks import tp_sizes
from megatron_det.invariance.reference import ReferenceLayout
from megatron_det.records import fingerprint
from megatron_det.records.arguments import storable
from megatron_det.rules import fields
from megatron_det.rules.job import Job

FILE = "megatron_det.json"
FORMAT_VERSION = 1

OURS = ("gradient_grid", "reference_layout")
"""Our own flags that decide bits, besides the guarantee."""
DOMAIN = "hybrid_ep_domain"
"""The ranks of one NVLink domain, which fix the order in which HybridEP adds. Only such a job has it."""
_TABLES = ("settings", "platform")
_LATER_TABLES = ("derived", "script_settings")


def settings(job: Job) -> dict[str, Any]:
    """Every setting that decides a bit under any guarantee, without secrets."""
    names = (fields.deciding_bits(Guarantee.NONE) | {DOMAIN}) & job.settings.keys() - {"deterministic_mode"}
    named = {name: job.settings.get(name) for name in (*OURS, *sorted(names))}
    if job.guarantee == Guarantee.LAYOUT:
        named |= _at_the_reference_layout(job)
    return {"guarantee": job.guarantee.label, **(storable(named) or {})}


def _at_the_reference_layout(job: Job) -> dict[str, Any]:
    """The sizes whose bits the launch has, in place of those on which it runs."""
    layout = ReferenceLayout.parse(job.reference_layout or None)
    found: dict[str, Any] = {"expert_model_parallel_size": layout.ep or 1}
    if layout.tp and layout.tp > job.tensor_model_parallel_size:
        found |= tp_sizes.sizes_at(job.config, layout.tp, bool(job.reference_sequence_parallel))
        if size := job.padded_vocab_size:
            found["padded_vocab_size"] = tp_sizes.padded(size, job.make_vocab_size_divisible_by * layout.tp)
    return found


def write(directory: Path, job: Job, **more: Any) -> None:
    metadata = {
        "format_version": FORMAT_VERSION,
        "settings": settings(job),
        "platform": fingerprint.take(),
        **more,
    }
    write_atomically(directory / FILE, json.dumps(metadata, indent=1) + "\n")


def read(directory: Path) -> dict[str, Any] | None:
    """The checkpoint's metadata, or None if it was saved without us."""
    if not (directory / FILE).exists():
        return None
    try:
        metadata = json.loads(read_text(directory / FILE))
        version = metadata["format_version"]
        metadata = {name: {} for name in _LATER_TABLES} | metadata
        if not all(isinstance(metadata[name], dict) for name in _TABLES + _LATER_TABLES):
            raise TypeError
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{directory / FILE} is corrupt. Resume from an earlier checkpoint.") from None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{directory / FILE} has format version {version!r}. Upgrade megatron_det to read it."
        )
    return metadata


def to_resume(job: Job, step: int | None = None) -> tuple[Path, dict[str, Any]] | None:
    """The checkpoint that the job goes on from, and our metadata, if it has both."""
    folders = [] if job.finetune else save_folder.of_a_job(job, job.load, step or job.ckpt_step)
    folders = [Path(job.checkpoint)] if job.checkpoint else folders
    return (folders[0], then) if folders and (then := read(folders[0])) else None


def to_adopt(job: Job) -> dict[str, Any]:
    """A layout-invariant run goes on with its checkpoint's grid and reference layout, unless it is given others."""
    source = to_resume(job) if job.guarantee == Guarantee.LAYOUT else None
    then = source[1]["settings"] if source else {}
    return {
        name: then[name]
        for name in OURS
        if then.get(name) is not None and getattr(job, name) in (None, "current")
    }
