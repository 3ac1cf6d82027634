"""Reading text as people save it, and writing it so that a crash leaves no half file."""

import contextlib
import errno
import fcntl
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from megatron_det.errors import InputError


def read_text(path: str | os.PathLike[str], *, limit: int | None = None) -> str:
    """The file's text with "\\n" line ends, from UTF-8, -16 or -32. `limit` is in bytes."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            too_large = limit is not None and size > limit
            data = b"" if too_large else file.read(-1 if limit is None or size else limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if limit is not None and (too_large or len(data) > limit):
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


def read_lines(path: str | os.PathLike[str], *, longest: int) -> Iterator[str]:
    """The lines of what `read_text` gives, one at a time. `longest` is in characters."""
    try:
        with open(path, "rb") as file, io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])) as text:
            while line := text.readline(longest + 1):
                if len(line) > longest:
                    raise InputError(
                        f"{path} has a line of over {longest:,} characters. Check that it is the right file."
                    )
                yield line
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text ({error.reason}). Save it as UTF-8.") from None


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """Replace the file with `text`, or leave it as it was."""
    with replacing(path) as file:
        file.write(text.encode())


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` if the block ends well."""
    target = Path(path)
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb") as file:
                yield file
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
