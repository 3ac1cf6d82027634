"""Taking host names, addresses, user names and paths out of text. Nothing here imports torch."""

import contextlib
import os
import pwd
import re
import socket
import sys
import tempfile
from collections.abc import Iterable, Mapping

Names = Mapping[str, str]
"""Each private word, and what stands in for it."""

HOST, USER, PATH, ADDRESS = "<host>", "<user>", "<path>", "<address>"

_HOST_VARIABLES = ("HOSTNAME", "MASTER_ADDR", "SLURMD_NODENAME")
_USER_VARIABLES = ("USER", "LOGNAME", "SUDO_USER", "SLURM_JOB_USER")
_IN_A_PATH = r"""[^\s'"`,;:()\[\]<>=]"""
_QUOTED_PATH = re.compile(r"""(?<=['"`])[~.]*/[^'"`\n]*""")
_BARE_PATH = re.compile(rf"{_IN_A_PATH}*/{_IN_A_PATH}+|{_IN_A_PATH}+/")
_SOURCE_FILE = re.compile(r"/(\w+\.(?:py|cpp|cc|cu|cuh|h|hpp))$")
_ADDRESS = re.compile(
    r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)"
    r"|(?<![\w:])(?:(?:[0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|(?:[0-9a-f]{1,4}(?::[0-9a-f]{1,4})*)?::[0-9a-f:]*[0-9a-f])\b"
    r"(?:%\w+)?",
    re.IGNORECASE,
)


def names_here(*folders: str | os.PathLike[str]) -> dict[str, str]:
    """This process's. Its folders are among them, since no pattern finds the end of a path that has spaces."""
    hosts = [socket.gethostname(), *map(os.environ.get, _HOST_VARIABLES)]
    users = [*map(os.environ.get, _USER_VARIABLES)]
    with contextlib.suppress(KeyError):  # a container's user may have no entry
        users.append(pwd.getpwuid(os.getuid()).pw_name)
    places = (*folders, ".", os.path.expanduser("~"), tempfile.gettempdir(), *sys.path)
    paths = [form(place) for place in places for form in (os.fspath, os.path.abspath, os.path.realpath)]
    return {
        **{path: PATH for path in paths if " " in path},
        **{user: USER for user in users if user},
        **{host.partition(".")[0]: HOST for host in hosts if host and not _ADDRESS.fullmatch(host)},
    }


def redact(text: str, names: Names) -> str:
    """A source file keeps its own name, and loses its folders."""
    for folder in _longest_first(name for name, kind in names.items() if kind == PATH):
        text = text.replace(folder, "/folder")
    for pattern in (_QUOTED_PATH, _BARE_PATH):
        text = pattern.sub(lambda path: file[1] if (file := _SOURCE_FILE.search(path[0])) else PATH, text)
    text = _ADDRESS.sub(ADDRESS, text)
    # A host also goes by its domain, and by its interfaces, as in node7-ib0.
    for kind, rest in ((HOST, r"(?:[.-]?\w+)*+"), (USER, "(?![a-z])")):
        if words := _longest_first(name for name in names if name and names[name] == kind):
            either = "|".join(map(re.escape, words))
            text = re.sub(rf"(?<![a-z0-9<])(?:{either})(?![a-z]){rest}", kind, text, flags=re.IGNORECASE)
    return text


def _longest_first(names: Iterable[str]) -> list[str]:
    return sorted(names, key=len, reverse=True)
