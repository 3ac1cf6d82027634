"""The metadata in which a checkpoint keeps what decided its run's bits."""

import json
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError
from megatron_det.files import read_text, write_atomically
from megatron_det.guarantee import Guarantee
from megatron_det.invariance.hooks import tp_sizes
from megatron_det.invariance.reference import ReferenceLayout
from megatron_det.records import fingerprint
from megatron_det.records.arguments import storable
from megatron_det.rules import fields

FILE = "megatron_det.json"
FORMAT_VERSION = 1

OURS = ("gradient_grid", "reference_layout")
"""Our own flags that decide bits, besides the guarantee."""
_TABLES = ("settings", "platform")
_LATER_TABLES = ("derived", "script_settings")


def settings(args: object) -> dict[str, Any]:
    """Every argument that decides a bit under any guarantee, without secrets."""
    names = fields.deciding_bits(Guarantee.NONE) & vars(args).keys() - {"deterministic_mode"}
    named = {name: getattr(args, name, None) for name in (*OURS, *sorted(names))}
    if Guarantee.of(args) == Guarantee.LAYOUT:
        named |= _at_the_reference_layout(args)
    return {"guarantee": Guarantee.of(args).label, **(storable(named) or {})}


def _at_the_reference_layout(args: Any) -> dict[str, Any]:
    """The sizes whose bits the launch has, in place of those on which it runs."""
    layout = (
        ReferenceLayout.parse(text)
        if (text := getattr(args, "reference_layout", None))
        else ReferenceLayout()
    )
    found: dict[str, Any] = {"expert_model_parallel_size": layout.ep or 1}
    if (layout.tp or 0) > args.tensor_model_parallel_size and layout.tp:
        found |= tp_sizes.sizes_at(args, layout.tp, args.reference_sequence_parallel)
        if size := getattr(args, "padded_vocab_size", None):
            found["padded_vocab_size"] = tp_sizes.padded(size, args.make_vocab_size_divisible_by * layout.tp)
    return found


def write(directory: Path, args: object, **more: Any) -> None:
    metadata = {
        "format_version": FORMAT_VERSION,
        "settings": settings(args),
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


def adopt_grid(metadata: dict[str, Any] | None, args: Any) -> None:
    """A layout-invariant run goes on with its checkpoint's grid and reference layout, unless it is given others."""
    if not metadata or Guarantee.of(args) != Guarantee.LAYOUT:
        return
    if args.reference_layout in (None, "current"):
        args.reference_layout = metadata["settings"].get("reference_layout") or args.reference_layout
    if args.gradient_grid is None:
        args.gradient_grid = metadata["settings"].get("gradient_grid")
