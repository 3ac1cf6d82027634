"""Reading a command line that may be meant for another Megatron than the installed one, as far as it can be read."""

import argparse
import ast
import re
from collections.abc import Sequence
from typing import Any

from megatron_det.errors import InputError

PLACEHOLDER = "${"

_WORDS = {"true": True, "false": False, "null": None}

# The flags that a rule reads, and that Megatron stores under another name than their own.
_STORED_AS = {
    "use_nccl_ub": "nccl_ub",
    "fp8_format": "fp8",
    "fp4_format": "fp4",
    "wide_residual": "wide_residual_num_streams",
    "logits_load_dir": "logits_load_directory",
}
# Megatron's defaults from 0.16 to 0.21, where a rule would take an absent setting for something else.
DEFAULTS: dict[str, Any] = {
    "tensor_model_parallel_size": 1,
    "pipeline_model_parallel_size": 1,
    "context_parallel_size": 1,
    "expert_model_parallel_size": 1,
    "micro_batch_size": None,
    "global_batch_size": None,
    "transformer_impl": "transformer_engine",
    "gradient_accumulation_fusion": True,
    "ckpt_format": "torch_dist",
    "dist_ckpt_optim_fully_reshardable": False,
}


def by_flag(argv: Sequence[str]) -> list[list[str]]:
    """Each flag, followed by its values."""
    groups: list[list[str]] = []
    for word in argv:
        if re.match(r"--\w", word):
            groups.append(word.split("=", 1))
        elif groups:
            groups[-1].append(word)
        else:
            raise InputError(f"{word!r} stands where a flag should. Remove it.")
    return groups


def by_name(groups: Sequence[Sequence[str]]) -> dict[str, Any]:
    """The settings that flags stand for by Megatron's habits, for want of a parser that has them."""
    settings: dict[str, Any] = {}
    for flag, *words in groups:
        name = flag.removeprefix("--").replace("-", "_")
        values = [_value(word) for word in words]
        if all(isinstance(value, bool) for value in values) and name.startswith(("no_", "disable_")):
            is_set = values != [False]
            settings |= {name.partition("_")[2]: not is_set, name: is_set}  # Megatron stores some as written
        elif not (name.endswith("_size") and PLACEHOLDER in "".join(words)):
            settings[_STORED_AS.get(name, name)] = values[0] if len(values) == 1 else values or True
    return settings


def _value(word: str) -> Any:
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    return ast.literal_eval(word) if re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d*)?", word) else word


def parse(
    parser: argparse.ArgumentParser, argv: Sequence[str], notes: list[str], *, skip_unknown: bool = False
) -> argparse.Namespace:
    """`parser.parse_args`, which adds to `notes` where a flag or a choice is unknown, or a value is a placeholder."""
    actions = parser._option_string_actions
    groups = by_flag(argv)
    unknown = [group for group in groups if group[0] not in actions and not skip_unknown]
    if unknown:
        names = ", ".join(dict.fromkeys(group[0] for group in unknown))
        notes.append(f"The parser here has no {names}. Each was judged by its name alone.")
    words, other_choices = [], {}
    for flag, *values in (group for group in groups if group[0] in actions):
        action = actions[flag]
        if any(PLACEHOLDER in value for value in values) and (
            action.choices or action.type not in (None, str)
        ):
            notes.append(f"{flag} {' '.join(values)} is not set, so the flag's default was judged.")
        elif action.type in (None, str) and action.choices and not set(values) <= set(action.choices):
            notes.append(
                f"The parser here does not take {flag} {' '.join(values)}. It was judged as written."
            )
            other_choices[action.dest] = values[0] if action.nargs is None else values
        elif action.nargs is None and len(values) == 1:
            words.append(f"{flag}={values[0]}")  # the value may begin with a dash
        else:
            words += [flag, *values]

    def refuse(message: str) -> None:
        raise InputError(f"{message}. Correct the flag.")

    parser.error = refuse  # type: ignore[method-assign, assignment]
    args, extra = argparse.ArgumentParser.parse_known_args(parser, words)
    if extra:
        refuse(f"{' '.join(extra)} follows a flag that does not take it")
    vars(args).update(by_name(unknown), **other_choices)
    return args
