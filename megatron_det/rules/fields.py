"""Which of Megatron's fields decide bits under a guarantee, and which we have never examined."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megatron_det.guarantee import Guarantee
from megatron_det.rules import field_names
from megatron_det.rules.report import Finding, Verdict

NEUTRAL = frozenset(field_names.NEUTRAL.split())
ARITHMETIC = frozenset(field_names.ARITHMETIC.split())
SHARDING = frozenset(field_names.SHARDING.split())
LAYOUT = frozenset(field_names.LAYOUT.split())
BUCKETS = frozenset(field_names.BUCKETS.split())
KNOWN = NEUTRAL | ARITHMETIC | SHARDING | LAYOUT | BUCKETS

UNEXAMINED = "megatron_det has not examined this setting, which may not repeat. Run `megatron-det verify`."
_CONFIG_CLASSES = {"ModelParallelConfig", "DistributedDataParallelConfig", "OptimizerConfig"}


def deciding_bits(guarantee: Guarantee, *, distributed_optimizer: bool = True) -> frozenset[str]:
    """The fields of which a change can change the bits under `guarantee`."""
    if guarantee >= Guarantee.LAYOUT:
        return ARITHMETIC | SHARDING
    # Buckets set a native sum's order, and the shards over which the gradient norm is taken.
    if guarantee >= Guarantee.COLLECTIVES and not distributed_optimizer:
        return ARITHMETIC | SHARDING | LAYOUT
    return KNOWN - NEUTRAL


def check_fields(configs: Sequence[object], parser_defaults: Mapping[str, object]) -> list[Finding]:
    """One warning for each field of Megatron's that we do not know and that is not at its default.

    A script's own arguments, and the fields that a user's subclass adds, are not Megatron's.
    """
    found: dict[str, Finding] = {}
    for config in configs:
        is_dataclass = dataclasses.is_dataclass(config)
        source = type(config).__name__ if is_dataclass else "arguments"
        for name, default in _config_defaults(config) if is_dataclass else parser_defaults.items():
            if name not in KNOWN and not _same(value := getattr(config, name, default), default):
                found.setdefault(name, Finding(name, str(value), source, Verdict.WARNING, UNEXAMINED))
    return list(found.values())


def _config_defaults(config: object) -> Iterator[tuple[str, object]]:
    classes: list[Any] = [cls for cls in type(config).__mro__ if cls.__module__.startswith("megatron.core.")]
    if any(cls.__name__ in _CONFIG_CLASSES for cls in classes):
        for field in dataclasses.fields(classes[0]):
            factory = field.default_factory
            yield field.name, field.default if factory is dataclasses.MISSING else factory()


def _same(value: object, default: object) -> bool:
    return value is default or (value == default) is True  # An array's answer is no bool.
