"""A run's arguments as JSON that is safe to share, and which of them make it another run."""

import argparse
import dataclasses
import enum
import math
import numbers
import os
import re
import types
from collections.abc import Mapping
from typing import Any

from megatron_det.records.fingerprint import differences

REDACTED = "<redacted>"
_MAX_DEPTH = 6

_SECRET = (
    r"(?:(?:api|access|secret|private)?keys?|token|secrets?|passw(?:or)?d|credentials?|auth|authorization)"
)
_SECRET_NAME = re.compile(rf"(?:^|[^a-z]){_SECRET}(?:$|[^a-z])")
_SECRET_IN_TEXT = re.compile(
    rf"(?i)((?<![a-z])(?:{_SECRET}|sig|signature)=|(?<!\S)--(?:[\w-]*[-_])?{_SECRET}\s+(?!-))[^\s&;]+"
)
_URL_LOGIN = re.compile(r"(?<=://)[^/\s]+@")

# Where a launch runs, reads, writes, logs and stops.
_INCIDENTAL = re.compile(
    r"(local_)?rank|master_(addr|port)|nproc|json|run_dir|save|load|checkpoint|ckpt_step|iteration|curr_iteration"
    r"|(save|digest|eval)_interval|(exit|log|trace|wandb|tensorboard|one_logger|profile|consumed)(_.*)?"
    r"|.*_(timeout|timeout_minutes|dir|so_far)|capture|check_replicas|spot_check|audit_kernels|offload_to_host"
    r"|(comet|mlflow|fully_parallel)_.*|path_to_cache"
)
# What a job may also change when it resumes from its checkpoint.
_RESUMABLE = re.compile(
    r"train_(iters|samples)|.*world_size|.*parallel_size|.*virtual_.*|use_distributed_optimizer"
    r"|micro_batch_size|eval_micro_batch_size|gradient_grid|sequence_parallel|recompute_.*|dist_ckpt_.*|align_.*"
    r"|overlap_.*|ddp_.*|do_(train|valid|test)|skipped_train_samples|.*_num_(weight|sequence)_shards|padded_vocab_size"
)


def storable(arguments: Any) -> dict[str, Any] | None:
    """A mapping, Namespace or config object as JSON values, without its secrets."""
    if arguments is None:
        return None
    return _convert(arguments if isinstance(arguments, Mapping) else vars(arguments), 0)


def conflicts(then: Mapping[str, Any], now: Mapping[str, Any], *, resuming: bool) -> list[str]:
    """A phrase for each difference that makes these the arguments of two runs, not two launches of one."""
    return [
        f"{name} is {old!r} there and {new!r} here"
        for name, (old, new) in differences(then, now).items()
        if not is_incidental(name) and not (resuming and _RESUMABLE.fullmatch(name.replace("-", "_")))
    ]


def is_incidental(name: str) -> bool:
    return bool(_INCIDENTAL.fullmatch(name.replace("-", "_")))


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _convert(value: Any, depth: int, secret: bool = False) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, str | os.PathLike):
        text = _URL_LOGIN.sub(f"{REDACTED}@", os.fsdecode(value))
        return REDACTED if secret and text else _SECRET_IN_TEXT.sub(rf"\1{REDACTED}", text)
    kind = type(value)
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
        return str(value)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return f"{value.__module__}.{value.__name__}"
    if depth < _MAX_DEPTH:
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        elif isinstance(value, argparse.Namespace | types.SimpleNamespace):
            value = vars(value)
        if isinstance(value, Mapping):
            return {
                str(name): _convert(item, depth + 1, secret or _is_secret(str(name)))
                for name, item in value.items()
            }
        if isinstance(value, set | frozenset):
            return sorted((_convert(item, depth + 1, secret) for item in value), key=repr)
        if isinstance(value, list | tuple):
            # In a command line, a secret follows its flag.
            return [
                _convert(item, depth + 1, secret or _is_secret_flag(before))
                for before, item in zip([None, *value], value, strict=False)
            ]
    # Never repr: it can hold an address, which differs in every run, or a secret.
    return f"<{kind.__module__}.{kind.__qualname__}>"


def _is_secret_flag(item: object) -> bool:
    return isinstance(item, str) and item.startswith("-") and "=" not in item and _is_secret(item)
