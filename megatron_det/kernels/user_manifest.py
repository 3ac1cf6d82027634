"""A user's own manifest: a TOML file, so that reading it runs nothing. docs/ci.md has the format."""

import difflib
import os
import posixpath
import tomllib
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError, other_format
from megatron_det.files import read_text
from megatron_det.kernels.entry import Entry

FORMAT_VERSION = 1
DEFAULT_NAME = "kernels.toml"
#: The `source` of a C++ operator, whose name is `namespace::operator`.
OPERATORS = "torch.ops"

_TEXTS = ("source", "family", "test", "hardware", "refused", "exempt", "note")


def find(paths: list[Path]) -> Path | None:
    """The nearest default manifest, in the folder that holds all of `paths` or above it."""
    start = Path(os.path.commonpath([path.absolute() for path in paths]))
    return next(
        (file for folder in (start, *start.parents) if (file := folder / DEFAULT_NAME).is_file()), None
    )


def read(path: str | os.PathLike[str]) -> list[Entry]:
    """Its entries. Their paths are relative to the manifest's folder."""
    try:
        document = tomllib.loads(read_text(path, limit=2**24))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    if str(version := document.pop("format_version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise other_format(path, version, FORMAT_VERSION)
    rows = document.pop("kernel", [])
    if document or not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        found = ", ".join(document) or "[kernel]"
        raise InputError(f"{path} has {found}. Start each entry with [[kernel]].")
    entries: dict[tuple[str, str], Entry] = {}
    for number, row in enumerate(rows, 1):
        where = f"{path}, entry {number}"
        for entry in _entries(row, where):
            if entries.setdefault((entry.source, entry.name), entry) is not entry:
                raise InputError(f"{where}: {entry.name} in {entry.source} is already registered. Keep one.")
    return list(entries.values())


def _entries(row: dict[str, Any], where: str) -> list[Entry]:
    for key, value in row.items():
        if key not in (*_TEXTS, "names"):
            close = difflib.get_close_matches(key, (*_TEXTS, "names"), n=1) or (*_TEXTS, "names")
            raise InputError(f"{where}: there is no key {key!r}. Use {', '.join(close)}.")
        if key != "names" and not isinstance(value, str):
            raise InputError(f"{where}: {key} is {value!r}. Give it as text in quotes.")
    names = [row["names"]] if isinstance(row.get("names"), str) else row.get("names")
    if not row.get("source") or not names or not isinstance(names, list) or {*map(type, names)} != {str}:
        raise InputError(f'{where} needs source = "FILE" and names = ["KERNEL"].')
    fields = {"family": "user", **{key: row[key].strip() for key in _TEXTS if key in row}}
    if fields.get("refused") and fields.get("exempt"):
        raise InputError(f"{where} is both refused and exempt. Keep one.")
    fields["source"] = posixpath.normpath(fields["source"].replace("\\", "/"))
    fields["test"] = fields.get("test", "").replace("\\", "/")
    return [Entry(name=name.strip(), **fields) for name in names]  # type: ignore[arg-type]
