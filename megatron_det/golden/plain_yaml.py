"""Reading YAML with every scalar left as the text that was typed, within limits.

YAML's own types would turn the flag values `010`, `1_000`, `no` and `1:30` into something else.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError
from megatron_det.files import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 20_000  # with every alias expanded

_NULLS = ("", "~", "null", "Null", "NULL")


def load(path: Path) -> tuple[Any, list[str]]:
    """The document as dicts, lists, strings and None, and a note for each key that a later one overrides."""
    try:
        import yaml
    except ImportError:
        raise InputError(f"Reading {path} needs PyYAML. Run `pip install pyyaml`.") from None
    text = read_text(path, limit=MAX_BYTES)
    reader = _Reader(path, yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    try:
        documents = [
            reader.node(next(reader.events), 0)
            for event in reader.events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{path} is not valid YAML{where}: {problem}. Correct it.") from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise InputError(f"{path} holds {len(documents)} YAML documents. Give each a folder of its own.")
    return (documents[0] if documents else None), reader.notes


class _Reader:
    def __init__(self, path: Path, events: Iterator[Any]) -> None:
        self.path, self.events = path, events
        self.notes: list[str] = []
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._values = self._characters = 0

    def node(self, event: Any, depth: int) -> Any:
        import yaml

        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"the alias *{event.anchor} has no complete anchor before it")
            value, values, characters = self._anchors[event.anchor]
            self._count(event, values, characters)
            return value
        if depth > MAX_DEPTH:
            raise self._error(event, f"it nests deeper than the limit of {MAX_DEPTH}")
        if event.tag and not event.tag.endswith((":str", ":int", ":float", ":bool", ":map", ":seq")):
            raise self._error(event, f"the tag {event.tag} is not supported")
        values, characters = self._values, self._characters
        self._count(event, 1, len(getattr(event, "value", "")))
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in _NULLS else event.value
        else:
            children = []
            while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
                children.append(self.node(child, depth + 1))
            value = children if isinstance(event, yaml.SequenceStartEvent) else self._mapping(event, children)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - values, self._characters - characters
        return value

    def _mapping(self, event: Any, children: list[Any]) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, str):
                raise self._error(event, "a key of this mapping is not a name")
            if key == "<<":
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        raise self._error(event, "`<<` merges something that is not a mapping")
                    inherited |= {name: part for name, part in base.items() if name not in inherited}
                continue
            if own.get(key, value) != value:
                self.notes.append(f"{key} is given twice with different values. The later one counts.")
            own[key] = value
        return inherited | own

    def _count(self, event: Any, values: int, characters: int) -> None:
        self._values += values
        self._characters += characters
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            limit = f"{MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB"
            raise self._error(event, f"with its aliases expanded, it is over the limit of {limit}")

    def _error(self, event: Any, problem: str) -> InputError:
        return InputError(f"{self.path}, line {event.start_mark.line + 1}: {problem}. Simplify the file.")
