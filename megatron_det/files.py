"""Reading text as people save it, and writing it so that a crash leaves no half file."""

import errno
import fcntl
import json
import os
from pathlib import Path
from typing import IO

from megatron_det.errors import InputError


def read_text(path: str | os.PathLike[str], *, limit: int | None = None) -> str:
    """The file's text with "\\n" line ends, from UTF-8, -16 or -32. `limit` is in bytes."""
    try:
        with open(path, "rb") as file:
            data = file.read(-1 if limit is None else limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if limit is not None and len(data) > limit:
        raise InputError(
            f"{path} is over the limit of {limit / 2**20:g} MiB. Check that it is the right file."
        )
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 or UTF-16 text (byte {error.start}: {error.reason}). Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Replace the file with `text`, or leave it as it was."""
    target = Path(path)
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose a writable path.") from None


def lock(file: IO[bytes]) -> bool:
    """Lock a file until it is closed. False if another process has it.

    A POSIX lock ends with its process, however that ends, and data-loader workers do not inherit it.
    """
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)  # any other: the file system has no locks
    return True
