"""Our refusals name Megatron-LM's flags. These put them as another trainer's users would type them."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from megatron_det.errors import DeterminismError

_FLAG = re.compile(r"(Remove )?--([a-z][a-z0-9-]*)")


@contextlib.contextmanager
def as_fields_of(args: Any) -> Iterator[None]:
    """For a trainer whose flags are the fields of `args`, as in `--tp_comm_overlap false`."""

    def spell(remove: str, name: str) -> str | None:
        if name not in args.__dataclass_fields__:
            return None
        return f"Pass --{name} false" if remove and getattr(args, name) is True else f"{remove}--{name}"

    with _spelling(spell):
        yield


def as_fields_of_a_config(config: Any) -> contextlib.AbstractContextManager[None]:
    """For a loop that builds Megatron's configs. A trainer with flags for them keeps the flags."""
    prefix = "+actor_rollout_ref.actor.megatron.override_transformer_config." * ("verl" in sys.modules)

    def spell(remove: str, name: str) -> str | None:
        if not hasattr(config, name) or {"miles", "slime", "swift"} & sys.modules.keys():
            return None
        if remove:
            return f"Set {prefix}{name}={False if getattr(config, name) is True else None}"
        return f"{prefix}{name} ="

    return _spelling(spell)


@contextlib.contextmanager
def _spelling(spell: Callable[[str, str], str | None]) -> Iterator[None]:
    def replace(flag: re.Match[str]) -> str:
        return spell(flag[1] or "", flag[2].replace("-", "_")) or flag[0]

    try:
        yield
    except DeterminismError as error:
        raise DeterminismError(_FLAG.sub(replace, text) for text in error.violations) from None
