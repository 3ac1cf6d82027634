"""The metadata in which a checkpoint keeps what decided its run's bits."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_det.checkpoints import save_folder
from megatron_det.errors import InputError
from megatron_det.files import read_text, write_atomically
from megatron_det.guarantee import Guarantee
from megatron_det.invariance import launches
from megatron_det.invariance.hooks import tp_sizes
from megatron_det.invariance.reference import CURRENT, Launch, ReferenceLayout
from megatron_det.records import fingerprint
from megatron_det.records.arguments import storable
from megatron_det.rules import fields
from megatron_det.rules.job import Job
from megatron_det.text import count_of

FILE = "megatron_det.json"
FORMAT_VERSION = 1

OURS = ("gradient_grid", "reference_layout")
"""Our own flags that decide bits, besides the guarantee."""
DOMAIN = "hybrid_ep_domain"
"""The ranks of one NVLink domain, which fix the order in which HybridEP adds. Only such a job has it."""
_IN_FULL = "pad_to_max_length"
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
    whole, launch = layout.sizes(Launch.of(job)), Launch.of(job)
    if (whole.tp, whole.cp, whole.etp) != (launch.tp, launch.cp, launch.etp):
        is_below = whole.tp > launch.tp
        split = bool(job.reference_sequence_parallel) if is_below else job.sequence_parallel
        etp = whole.etp if job.num_experts or is_below else job.expert_tensor_parallel_size or whole.tp
        found |= tp_sizes.sizes_at(
            job.config, whole.tp, split, cp=whole.cp, ep=whole.ep, expt_tp=etp, levels=layout.levels
        )
        if is_below and (size := job.padded_vocab_size):
            found["padded_vocab_size"] = tp_sizes.padded(size, job.make_vocab_size_divisible_by * whole.tp)
    return found


def write(directory: Path, job: Job, /, **more: Any) -> None:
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
    then = _settings_to_resume(job)
    found = {
        name: then[name]
        for name in OURS
        if then.get(name) is not None and getattr(job, name) in (None, "current")
    }
    if text := found.get("reference_layout"):
        stored, launch = ReferenceLayout.parse(text), Launch.of(job)
        spelled_out = _spelled_out(stored, then)
        is_unclear = launch.tp < (stored.tp or 0) and launch.etp != launch.tp
        if is_unclear or stored.sizes(launch) != spelled_out.sizes(launch):
            found["reference_layout"] = str(spelled_out)
    return found


def to_fit(job: Job) -> tuple[dict[str, Any], str]:
    """Changes to the sizes of a job that goes on with ranks that cannot have them, and a line that says so."""
    then = _settings_to_resume(job)
    if not (then and job.global_batch_size and job.micro_batch_size):
        return {}, ""
    layout = ReferenceLayout.parse(None if job.reference_layout == CURRENT else job.reference_layout)
    if job.reference_layout in (None, CURRENT):
        layout = _spelled_out(ReferenceLayout.parse(then.get("reference_layout")), then)
    if not (choice := launches.choose(job, layout)):
        return {}, ""
    return choice.changes(
        job, layout
    ), f"The job goes on with {count_of(job.world_size, 'rank')}, at {choice}."


def to_pad(job: Job) -> dict[str, Any]:
    """Megatron-Bridge pads fine-tuning batches in full on a pipeline, and the job's may be gone."""
    source = to_resume(job)
    return {_IN_FULL: True} if source and source[1]["script_settings"].get(_IN_FULL) else {}


def _settings_to_resume(job: Job) -> dict[str, Any]:
    source = to_resume(job) if job.guarantee == Guarantee.LAYOUT else None
    return source[1]["settings"] if source else {}


def _spelled_out(layout: ReferenceLayout, then: dict[str, Any]) -> ReferenceLayout:
    """With the CP and expert TP sizes that the job had, which earlier versions' `current` left out."""
    cp, etp = (
        then.get("context_parallel_size"),
        then.get("num_experts") and then.get("expert_tensor_parallel_size"),
    )
    if layout.dp and layout.tp and layout.ep and not layout.cp and isinstance(cp, int) and cp > 1:
        levels = tuple(then.get("hierarchical_context_parallel_sizes") or ())
        layout = dataclasses.replace(layout, cp=cp, levels=levels if len(levels) > 1 else ())
    return dataclasses.replace(layout, etp=etp) if layout.tp and isinstance(etp, int) and etp else layout


def comparable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without what is said twice, or says nothing about the bits of a layout-invariant run."""
    found = dict(settings)
    if text := found.get("reference_layout"):
        kept = dataclasses.replace(ReferenceLayout.parse(text), cp=None, etp=None, levels=())
        found["reference_layout"] = str(kept) or None
    if found.get("guarantee") == Guarantee.LAYOUT.label:
        found |= {
            name: text.replace("|", "")
            for name in launches.PATTERNS
            if isinstance(text := found.get(name), str)
        }
        if not found.get("num_experts"):
            found = {name: value for name, value in found.items() if not name.startswith("expert_tensor_")}
    return found
