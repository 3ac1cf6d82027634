"""The three guarantees, and the flags that ask for them."""

import argparse
import enum


class Guarantee(enum.IntEnum):
    """What stays bit-identical. Each level includes those below it."""

    NONE = 0
    MODE = 1
    COLLECTIVES = 2
    LAYOUT = 3

    @property
    def label(self) -> str:
        """The name in records and messages: the flag without its dashes, or "none"."""
        return _FLAGS[self][0][0].removeprefix("--") if self else "none"

    @property
    def flag(self) -> str:
        return f"--{self.label}"

    @property
    def attribute(self) -> str:
        """The attribute of a Namespace or config that asks for this level."""
        return self.label.replace("-", "_")

    def as_args(self) -> argparse.Namespace:
        """The flags of this level, and of those that it implies."""
        return argparse.Namespace(**{level.attribute: self >= level for level in _FLAGS})

    @classmethod
    def of(cls, args: object) -> "Guarantee":
        """The strongest level that `args` asks for. It may lack any of the attributes."""
        floor = cls.COLLECTIVES if getattr(args, "debug_deterministic_collective", False) else cls.NONE
        floor = cls.LAYOUT if getattr(args, "reference_layout", None) else floor
        return max([floor, *(level for level in _FLAGS if getattr(args, level.attribute, False))])


_FLAGS = {
    Guarantee.MODE: (
        ("--deterministic-mode",),
        "the same bits on reruns and resume, on the same layout and platform",
    ),
    Guarantee.COLLECTIVES: (
        ("--deterministic-collectives", "--debug-deterministic-collective"),
        "also across node placement, NCCL algorithm, bucket size and overlap",
    ),
    Guarantee.LAYOUT: (
        ("--layout-invariant",),
        "also across data-, pipeline- and expert-parallel size and optimizer sharding",
    ),
}


def add_determinism_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags of the three guarantees to `parser`, skipping those that it has."""
    group = parser.add_argument_group("determinism (each flag implies those above it)")
    for level, (spellings, text) in _FLAGS.items():
        missing = [flag for flag in spellings if flag not in parser._option_string_actions]
        if missing:
            group.add_argument(*missing, dest=level.attribute, action="store_true", help=text)
    return parser
