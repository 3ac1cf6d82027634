"""A distributed checkpoint that cannot be written, as on a full disk, or read. This holds from 0.16 to 0.21."""

import contextlib
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

from megatron_det.compat.patches import Patches

_PACKAGE = "megatron.core.dist_checkpointing"
# What rank 0 writes by itself, while the others wait in a collective. The last two are gone from 0.21.
_WRITTEN_ALONE = (
    ("serialization", None, "save_config"),
    ("strategies.common", "TorchCommonSaveStrategy", "save_common"),
    ("strategies.filesystem_async", "FileSystemWriterAsync", "finish"),
)


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """torch reports the ranks' failed writes in an exception that holds all their tracebacks."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as error:
        if error.args[0] != "write":
            raise
        causes = (f"rank {rank}: {_first_line(cause)}" for rank, (cause, _) in sorted(error.failures.items()))
        raise OSError(next(causes, "a rank could not write its part")) from None


@contextlib.contextmanager
def read_errors() -> Iterator[None]:
    """Raise an `OSError` for each way in which a missing or damaged file stops a load."""
    from megatron.core.dist_checkpointing.core import CheckpointingException
    from torch.distributed.checkpoint import CheckpointException

    try:
        yield
    except CheckpointException as error:
        raise OSError(next((_first_line(cause) for cause, _ in error.failures.values()), "")) from None
    except (CheckpointingException, pickle.UnpicklingError, EOFError, NotImplementedError) as error:
        # Megatron raises the last for a folder whose format it cannot tell.
        raise OSError(_first_line(error)) from None


@contextlib.contextmanager
def errors_at_the_end() -> Iterator[None]:
    """Take every rank through all of a synchronous save's collectives, and only then raise an `OSError`."""
    errors: list[Exception] = []

    def put_off(write: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        try:
            write(*args, **kwargs)
        except (OSError, RuntimeError) as error:  # torch.save raises either
            errors.append(error)

    with Patches() as patches, as_os_errors():
        for module, kind, name in _WRITTEN_ALONE:
            owner = sys.modules.get(f"{_PACKAGE}.{module}")
            owner = getattr(owner, kind, None) if kind else owner
            if hasattr(owner, name):
                patches.around(owner, name)(put_off)
        yield
    if errors:
        raise OSError(_first_line(errors[0]))


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")
