"""The metadata in which a checkpoint keeps what decided its run's bits, and what a resume makes of it."""

import json
import warnings
from pathlib import Path
from typing import Any

from megatron_det.errors import DeterminismWarning, InputError
from megatron_det.files import read_text, write_atomically
from megatron_det.guarantee import Guarantee
from megatron_det.records import fingerprint

FILE = "megatron_det.json"
FORMAT_VERSION = 1

_ALWAYS = (
    *("tensor_model_parallel_size", "context_parallel_size", "expert_model_parallel_size"),
    *("micro_batch_size", "global_batch_size", "seq_length", "seed", "bf16", "gradient_grid"),
)
_LAYOUT = (
    *("data_parallel_size", "pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size"),
    "use_distributed_optimizer",
)
_BUCKETS = ("overlap_grad_reduce", "ddp_bucket_size")


def _settings(args: object) -> dict[str, Any]:
    named = {name: getattr(args, name, None) for name in _ALWAYS + _LAYOUT + _BUCKETS}
    return {"guarantee": Guarantee.of(args).label, **named}


def write(directory: Path, args: object, **more: Any) -> None:
    metadata = {
        "format_version": FORMAT_VERSION,
        "settings": _settings(args),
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
        version, _, _ = metadata["format_version"], dict(metadata["settings"]), dict(metadata["platform"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{directory / FILE} is corrupt. Resume from an earlier checkpoint.") from None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{directory / FILE} has format version {version!r}. Upgrade megatron_det to read it."
        )
    return metadata


def adopt_grid(metadata: dict[str, Any] | None, args: Any) -> None:
    """A layout-invariant run goes on with its checkpoint's grid, unless it is given another."""
    if metadata and Guarantee.of(args) == Guarantee.LAYOUT and args.gradient_grid is None:
        args.gradient_grid = metadata["settings"].get("gradient_grid")


def warn_if_bits_change(metadata: dict[str, Any], args: object) -> None:
    guarantee, then, now = Guarantee.of(args), metadata["settings"], _settings(args)
    names = ["guarantee", *_ALWAYS]
    if guarantee < Guarantee.LAYOUT:
        names += _LAYOUT
        # Buckets set a native sum's order, and the shards over which the gradient norm is taken.
        if guarantee < Guarantee.COLLECTIVES or now["use_distributed_optimizer"]:
            names += _BUCKETS
    changes = [
        f"{name} was {then.get(name)} and is {now[name]}" for name in names if then.get(name) != now[name]
    ]
    changes += fingerprint.changes(metadata["platform"], fingerprint.take())
    if changes:
        warnings.warn(
            f"The bits will change from those of the run that saved this checkpoint: {'; '.join(changes)}.",
            DeterminismWarning,
            stacklevel=2,
        )
