"""Reading YAML with every scalar left as the text that was typed, within limits.

YAML's own types would turn the flag values `010`, `1_000`, `no` and `1:30` into something else.
"""

from pathlib import Path
from typing import Any

import yaml

from megatron_det.errors import InputError
from megatron_det.files import read_text

MAX_BYTES = 2**20
MAX_DEPTH = 16
MAX_VALUES = 20_000  # with every alias expanded


def load(path: Path) -> tuple[Any, list[str]]:
    """The document as dicts, lists, strings and None, and a note for each key that a later one overrides."""
    loader = _Loader(path)
    try:
        documents = [loader.get_data() for _ in iter(loader.check_data, False)]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(f"{path} is not valid YAML{where}: {problem}. Correct it.") from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise InputError(f"{path} holds {len(documents)} YAML documents. Give each a folder of its own.")
    return (documents[0] if documents else None), loader.notes


class _Loader(yaml.composer.Composer, yaml.CSafeLoader):  # type: ignore[misc]
    """libyaml's parser under PyYAML's composer, since libyaml's own cannot be stopped at a limit."""

    def __init__(self, path: Path) -> None:
        yaml.CSafeLoader.__init__(self, read_text(path, limit=MAX_BYTES))
        yaml.composer.Composer.__init__(self)
        self.path, self.depth, self.values, self.characters = path, 0, 0, 0
        self.sizes: dict[Any, tuple[int, int]] = {}  # each complete node's values and characters
        self.notes: list[str] = []

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        values, characters = self.values, self.characters
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor's name be used again
        self._require(self.depth <= MAX_DEPTH, event, f"it nests deeper than the limit of {MAX_DEPTH}")
        self.depth += 1
        node: Any = super().compose_node(parent, index)
        self.depth -= 1
        size = 1, len(getattr(event, "value", ""))
        if isinstance(event, yaml.AliasEvent):
            self._require(
                node in self.sizes, event, f"the alias *{event.anchor} has no complete anchor before it"
            )
            size = self.sizes[node]
        self.values, self.characters = self.values + size[0], self.characters + size[1]
        self.sizes[node] = self.values - values, self.characters - characters
        problem = f"with its aliases expanded, it is over the limit of {MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB"
        self._require(self.values <= MAX_VALUES and self.characters <= MAX_BYTES, event, problem)
        kind = node.tag.removeprefix("tag:yaml.org,2002:")
        if kind in ("int", "float", "bool", "timestamp", "value") or (kind == "merge" and index is not None):
            node.tag = self.DEFAULT_SCALAR_TAG
        else:
            self._require(
                kind in ("str", "null", "seq", "map", "merge"), event, f"the tag {node.tag} is not supported"
            )
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, own = super().compose_mapping_node(anchor), dict[str, Any]()
        for key, child in node.value:
            self._require(key.id == "scalar" and not key.tag.endswith(":null"), key, "this key is not a name")
            value = self.construct_object(child, deep=True)
            if key.value != "<<" and own.get(key.value, value) != value:
                self.notes.append(f"{key.value} is given twice with different values. The later one counts.")
            own[key.value] = value
        return node

    def _require(self, holds: bool, where: Any, problem: str) -> None:
        if not holds:
            raise InputError(f"{self.path}, line {where.start_mark.line + 1}: {problem}. Simplify the file.")
