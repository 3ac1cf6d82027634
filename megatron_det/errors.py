"""The errors that a user can cause. The command line prints them without a traceback and exits 2."""

from collections.abc import Iterable


class InputError(ValueError):
    """A file, folder or argument cannot be used. The message names the cause and the fix."""


def other_format(path: object, version: object, ours: int) -> InputError:
    return InputError(
        f"{path} has format_version {version!r}, and this megatron-det reads {ours}. Upgrade megatron-det."
    )


class DeterminismError(InputError):
    """The requested guarantee does not hold. `violations` has one entry for each reason."""

    def __init__(self, violations: str | Iterable[str]) -> None:
        self.violations = (violations,) if isinstance(violations, str) else tuple(violations)
        super().__init__(self.violations)

    def __str__(self) -> str:
        if len(self.violations) == 1:
            return self.violations[0]
        listed = "".join(f"\n  - {violation}" for violation in self.violations)
        return f"{len(self.violations)} settings break determinism:{listed}"


class ReplicaDriftError(RuntimeError):
    """Replicas no longer hold the same bits. Every rank raises it; the command line exits 1."""


class SpotCheckError(ReplicaDriftError):
    """A rank computes otherwise than its replicas, or than itself."""


class SpotCheckUnfinished(RuntimeError):
    """A rank died, stalled or failed during a spot check."""


class DeterminismWarning(UserWarning):
    """The run goes on, but something may weaken the guarantee or does not do what it seems to."""
