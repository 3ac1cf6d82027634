"""A folder's files as they were at an earlier revision in git."""

import subprocess
from pathlib import Path

from megatron_det.errors import InputError

DEFAULT_BASE = "origin/HEAD"


class NoBase(Exception):
    """There is nothing to compare with, through no mistake of the user's. The message says why."""


class Base:
    """The point where the checkout at `root` left `revision`, or else the remote's default branch."""

    def __init__(self, root: Path, revision: str | None) -> None:
        self.root = root
        if not self._git("ls-files", "--", "."):
            if revision:
                raise InputError(f"--base {revision}: {root} is not in a git repository. Leave --base out.")
            raise NoBase("this is not a git checkout")
        name = revision or DEFAULT_BASE
        if commit := self._git("merge-base", "--end-of-options", "HEAD", name):
            self.commit = commit.strip()
        elif (self._git("rev-parse", "--is-shallow-repository") or "").strip() == "true":
            raise NoBase(f"this shallow clone does not reach {name}; `git fetch --unshallow` would")
        elif revision:
            raise InputError(f"--base {revision}: git finds no common ancestor with HEAD. Check the name.")
        else:
            raise NoBase(f"there is no {DEFAULT_BASE}; pass --base REVISION")

    def _git(self, *args: str) -> str | None:
        try:
            done = subprocess.run(["git", "-C", str(self.root), *args], capture_output=True, check=False)
        except OSError:
            return None
        return None if done.returncode else done.stdout.decode("utf-8-sig", errors="replace")

    def changed(self) -> set[str]:
        """The files under the root that it had, and that differ now."""
        listed = self._git(
            "diff", "--name-only", "--relative", "--no-renames", "--diff-filter=a", "-z", self.commit
        )
        return set((listed or "").split("\0")) - {""}

    def text(self, source: str) -> str | None:
        """None for a file that it did not have."""
        return self._git("show", f"{self.commit}:./{source}")
