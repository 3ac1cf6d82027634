"""A functional case: a folder with a `model_config.yaml`."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError

FILE = "model_config.yaml"
REGULAR, RESUME = "regular", "ckpt-resume"
# The first is Megatron-LM's spelling.
OPT_OUTS = ("NON_DETERMINSTIC_RESULTS", "NON_DETERMINISTIC_RESULTS", "NVTE_ALLOW_NONDETERMINISTIC_ALGO")
RANKS = "GPUS_PER_NODE"
DEFAULT_RANKS = 8  # Megatron-LM's, with which its golden values were recorded

_KEYS = (
    *("ENV_VARS", "MODEL_ARGS", "MODEL_ARGS_2", "BASE_MODEL_ARGS", "METRICS", "GOLDEN_VALUES"),
    *("TEST_TYPE", "MODE", "TEST_EVALUATION", "LAUNCHER"),
)
# What may be given. The first is the default.
_CHOICES = {"MODE": ("pretraining",), "TEST_TYPE": (REGULAR, RESUME), "TEST_EVALUATION": ("pass",)}
# Variables that steer Megatron-LM's own test scripts.
_WITHOUT_EFFECT = ("SKIP_PYTEST", "ENABLE_LIGHTWEIGHT_MODE", "N_REPEAT", "N_REPEATS")
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_REFERENCE = re.compile(rf"\$(?:(\$)|({_NAME})|\{{({_NAME})\}}|(\{{[^}}]{{0,80}}\}}?))")

Arguments = dict[str, list[str]]
"""Each flag, with the words that follow it."""


@dataclasses.dataclass(frozen=True)
class Case:
    folder: Path
    environment: dict[str, str]
    model_args: dict[str, Any]
    resumed_args: dict[str, Any] | None
    """Those of the second launch, in a ckpt-resume case."""
    metrics: tuple[str, ...] | None
    golden_name: str
    """The folder of its golden values. Cases that name the same one must give the same bits."""
    notes: tuple[str, ...]
    file: str = FILE

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def path(self) -> Path:
        return self.folder / self.file

    def count_ranks(self, text: str) -> int:
        if not re.fullmatch(r"[1-9][0-9]{0,3}", text):
            raise InputError(f"{self.path}: {RANKS} is {text!r}. Give the number of ranks.")
        return int(text)

    def expand(
        self, variables: Mapping[str, str], *, resumed: bool = False, placeholders: bool = False
    ) -> tuple[dict[str, str], Arguments]:
        """`ENV_VARS` and the flags, with each `${VAR}` filled in. No value passes through a shell.

        With `placeholders`, one that cannot be filled in stays as `${VAR}`.
        """
        known, unset = dict(variables), dict[str, None]()

        def lookup(match: re.Match[str]) -> str:
            name = match[2] or match[3]
            if placeholders and not match[1] and name not in known:
                return f"${{{name}}}" if name else match[0]
            if match[4]:
                raise InputError(f"{self.path}: ${match[4]} is shell syntax. Write ${{NAME}}, or $$ for a $.")
            if name and name not in known:
                unset[name] = None
            return match[1] or known.get(name, "")

        environment = {}
        for name, text in self.environment.items():
            known[name] = environment[name] = _REFERENCE.sub(lookup, text)
        arguments = {}
        for flag, value in ((self.resumed_args if resumed else None) or self.model_args).items():
            if isinstance(value, list):
                arguments[flag] = [_REFERENCE.sub(lookup, word) for word in value]
            elif value.lower() == "true":
                arguments[flag] = []
            elif value.lower() != "false":
                text = _REFERENCE.sub(lookup, value)
                bracketed = re.fullmatch(r"\[[^]]+\]", value)
                several = bracketed or re.fullmatch(r"[0-9]+( +[0-9]+)+", value)
                arguments[flag] = (text[1:-1] if bracketed else text).split() if several else [text]
        if unset:
            raise InputError(
                f"{self.path} uses {', '.join(f'${{{name}}}' for name in unset)}, which is not set. "
                "Export it, or set it under ENV_VARS."
            )
        return environment, arguments


def opted_out_by(environment: Mapping[str, str]) -> str | None:
    """The variable, among a case's own, that asks for an approximate comparison."""
    return next((name for name in OPT_OUTS if environment.get(name, "").lower() in ("1", "true")), None)


def find_cases(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The folders of the cases that `paths` name: each is a case, its file, or a folder of cases."""
    found: list[Path] = []
    for given in paths:
        path = Path(os.path.abspath(given))
        files = [path] if path.name == FILE and os.path.isfile(path) else []
        if os.path.isdir(path):
            files = sorted(path.rglob(FILE))
        if not files:
            raise InputError(f"There is no {FILE} at or under {given}. Name a case, or a folder of cases.")
        found += [file.parent for file in files]
    return list(dict.fromkeys(found))


def _load(path: Path) -> tuple[dict[str, Any], list[str]]:
    try:
        from megatron_det.golden import plain_yaml
    except ImportError:
        raise InputError(f"Reading {path} needs PyYAML. Run `pip install pyyaml`.") from None
    document, notes = plain_yaml.load(path)
    if not document or not isinstance(document, dict):
        state = "is not a mapping" if document else "is empty"
        raise InputError(f"{path} {state}. A case needs MODEL_ARGS.")
    return document, notes


def load_training(path: Path) -> Case | str:
    """A case's first launch, whatever else the file asks of a test runner, or else why it has none."""
    document, notes = _load(path)
    if (mode := document.get("MODE", "pretraining")) != "pretraining":
        return f"has MODE {mode}, and is not a training config."
    given = document.get("MODEL_ARGS", "absent")
    if not given or (isinstance(given, dict) and not any(key.startswith("-") for key in given)):
        return "has no flags under MODEL_ARGS."
    try:
        environment, model_args = _environment(document.get("ENV_VARS") or {}), _flags(document, "MODEL_ARGS")
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None
    if others := [key for key in document if re.fullmatch(r"MODEL_ARGS_\d+|BEFORE_SCRIPT", key)]:
        notes.append(f"{', '.join(others)} was not judged.")
    return Case(path.parent, environment, model_args, None, None, path.parent.name, tuple(notes), path.name)


def load_case(folder: str | os.PathLike[str]) -> Case:
    folder = Path(os.path.abspath(folder))
    path = folder / FILE
    document, notes = _load(path)
    if problems := _unsupported(document):
        raise InputError(f"{path}: {' '.join(problems)}")
    try:
        environment = _environment(document.get("ENV_VARS") or {})
        model_args = _flags(document, "MODEL_ARGS")
        resumed_args = None
        if document.get("TEST_TYPE") == RESUME:
            resumed_args = _flags(document, "MODEL_ARGS_2") if "MODEL_ARGS_2" in document else model_args
        metrics = document.get("METRICS")
        if metrics is not None and not (metrics and _is_words(metrics)):
            raise ValueError("METRICS is not a list of names. List them, or drop the key to compare them all")
        golden_name = document.get("GOLDEN_VALUES") or folder.name
        if "GOLDEN_VALUES" in document and not (
            isinstance(golden_name, str) and re.fullmatch(r"\w[\w.+-]{0,200}", golden_name)
        ):
            raise ValueError("GOLDEN_VALUES is not a plain name. Name a folder under the golden values")
    except ValueError as error:
        raise InputError(f"{path}: {error}.") from None
    if document.get("LAUNCHER") not in (None, "torchrun"):
        notes.append("LAUNCHER has no effect: torch's own launcher starts the ranks.")
    if idle := [name for name in _WITHOUT_EFFECT if name in environment]:
        notes.append(f"{', '.join(idle)} has no effect: a case runs in full, and is compared.")
    return Case(
        folder, environment, model_args, resumed_args, metrics and tuple(metrics), golden_name, tuple(notes)
    )


def _unsupported(document: dict[str, Any]) -> list[str]:
    problems = []
    for key, choices in _CHOICES.items():
        if (value := document.get(key, choices[0])) not in choices:
            given = repr(value) if isinstance(value, str) else "without a single value"
            problems.append(f"{key} {given} is not supported. Use {' or '.join(choices)}.")
    scripts = [key for key in document if key in ("BEFORE_SCRIPT", "AFTER_SCRIPT")]
    if scripts:
        problems.append(
            f"{' and '.join(scripts)} would need a shell, which no case gets. Run it in your CI job."
        )
    if unknown := [key for key in document if key not in (*_KEYS, *scripts)]:
        problems.append(f"Unsupported key: {', '.join(unknown)}. A case may have {', '.join(_KEYS)}.")
    if "MODEL_ARGS_2" in document and document.get("TEST_TYPE", REGULAR) == REGULAR:
        problems.append(f"MODEL_ARGS_2 is for the second launch of TEST_TYPE {RESUME}. Drop it.")
    return problems


def _is_words(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(word, str) and "\0" not in word for word in value)


def _environment(given: object) -> dict[str, str]:
    if not isinstance(given, dict):
        raise ValueError("ENV_VARS is not a mapping. Write `NAME: value` on each line")
    for name, value in given.items():
        if not re.fullmatch(_NAME, name) or not _is_words([value]):
            raise ValueError(
                f"ENV_VARS has {name!r}, which is not a variable with one value. Write `NAME: value`"
            )
        if name in OPT_OUTS and "$" not in value and value.lower() not in ("0", "1", "true", "false"):
            raise ValueError(f"{name} is {value!r}. Write 1 to compare approximately, or 0")
    return given


def _flags(document: dict[str, Any], key: str) -> dict[str, Any]:
    given = document.get(key)
    if not given or not isinstance(given, dict):
        raise ValueError(
            f"it has no {key}, so there is nothing to train. Write `--flag: value` lines under it"
        )
    for flag, value in given.items():
        if not re.fullmatch(r"--\w[\w.-]*", flag):
            raise ValueError(f"{key} has {flag!r}, which is not a flag. Write `--flag: value`")
        if not _is_words(value if isinstance(value, list) else [value]):
            raise ValueError(f"{flag} has no value or list of values. Write `{flag}: true` for a bare flag")
        if flag in ("--run-dir", "--nproc"):
            raise ValueError(
                f"{flag} is the runner's to give. Drop it, and set the ranks with {RANKS} in ENV_VARS"
            )
    return given
