"""The files from which NCCL and RCCL take the variables that the environment does not set."""

import os
import pwd
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from megatron_det.errors import InputError
from megatron_det.files import read_text
from megatron_det.rules.report import Finding, Verdict

SYSTEM_FOLDER = Path("/etc")

_SHELL_STYLE = re.compile(r"\s*(?:export\s+)?([NR]CCL_\w+)\s*")
_LIMIT = 2**20


class Entry(NamedTuple):
    """`as_written` is False where a byte-order mark or a line end would make NCCL misread the line."""

    value: str
    path: Path
    as_written: bool


def conf_paths(env: Mapping[str, str], *, rocm: bool) -> list[Path]:
    """The files in NCCL's order: the first to set a variable wins."""
    name = "rccl.conf" if rocm else "nccl.conf"
    if env.get("NCCL_CONF_FILE"):
        return [Path(env["NCCL_CONF_FILE"]), SYSTEM_FOLDER / name]
    # RCCL, and NCCL up to 2.29, look in the account's home folder. Later NCCL looks in $HOME. Both are checked.
    homes = [home for home in (env.get("HOME"), account_home()) if home is not None]
    paths = [Path(f"{home}/.{name}") for home in (reversed(homes) if rocm else homes)]
    return [*dict.fromkeys(paths), SYSTEM_FOLDER / name]


def account_home() -> str | None:
    try:
        return pwd.getpwuid(os.getuid()).pw_dir
    except KeyError:  # A container may run under a user id that has no account.
        return None


def read_conf(env: Mapping[str, str], *, rocm: bool) -> tuple[dict[str, Entry], list[Finding]]:
    """The variables that the files set, and a warning for each file or line that NCCL skips."""
    entries: dict[str, Entry] = {}
    skipped = []
    for path in conf_paths(env, rocm=rocm):
        try:
            with open(path, "rb") as file:
                data = file.read(_LIMIT + 1)
        except OSError as error:
            if env.get("NCCL_CONF_FILE") and path == Path(env["NCCL_CONF_FILE"]):
                text = f"NCCL skips a file that it cannot read ({error.strerror}). Check the path."
                skipped.append(Finding("NCCL_CONF_FILE", str(path), "environment", Verdict.WARNING, text))
            continue
        raw_lines = set(data.split(b"\n"))
        for number, line in enumerate(_lines(path, data), start=1):
            key, equals, value = line.partition("=")
            if not equals or not (match := _SHELL_STYLE.fullmatch(key)):
                continue
            if match[1] == key:
                first = entries.setdefault(key, Entry(value, path, line.encode() in raw_lines))
                if first.value != value and first.path != path and path.parent != SYSTEM_FOLDER:
                    text = f"{first.path} sets {first.value}, and NCCL's version decides which is read. Keep one."
                    skipped.append(Finding(key, value, f"{path}:{number}", Verdict.WARNING, text))
            else:
                text = f"NCCL skips this line. Write {match[1]}={value.strip()}, with no spaces or `export`."
                skipped.append(Finding(match[1], value.strip(), f"{path}:{number}", Verdict.WARNING, text))
    return entries, skipped


def _lines(path: Path, data: bytes) -> list[str]:
    try:
        return read_text(path, limit=_LIMIT).split("\n")
    except InputError:
        if len(data) > _LIMIT:
            raise
        # NCCL reads bytes, so a comment in a legacy encoding does no harm.
        return re.split(r"\r\n?|\n", data.decode("latin-1"))
