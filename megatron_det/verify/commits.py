"""Reading a git repository's commits. Nothing here writes to its working tree, its index or its refs."""

import dataclasses
import os
import subprocess
from pathlib import Path

from megatron_det.errors import InputError


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    # A hook's variables would name another repository, or the user's index.
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    env |= {"GIT_OPTIONAL_LOCKS": "0"} | ({"GIT_INDEX_FILE": str(index)} if index else {})
    own = ["-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false", "-c", "core.hooksPath=/dev/null"]
    command = ["git", "-C", str(folder), *own * bool(index), *arguments]
    try:
        ended = subprocess.run(command, env=env, capture_output=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise InputError(f"--base needs git: {error.strerror}. Install it.") from None
    if ended.returncode:
        raise InputError(f"git {arguments[0]} failed in {folder}: {os.fsdecode(ended.stderr).strip()}")
    return os.fsdecode(ended.stdout)


@dataclasses.dataclass(frozen=True)
class Repository:
    root: Path

    @classmethod
    def holding(cls, folder: Path) -> "Repository":
        try:
            return cls(Path(_git(folder, "rev-parse", "--show-toplevel").removesuffix("\n")).resolve())
        except InputError as error:
            raise InputError(f"{error}\nName the repository of the change with --repo DIR.") from None

    def commit(self, revision: str) -> str:
        try:
            return _git(
                self.root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}"
            ).strip()
        except InputError:
            raise InputError(
                f"{self.root} has no commit {revision!r}. Check the name, and in a shallow clone fetch it."
            ) from None

    def subject(self, commit: str) -> str:
        return _git(self.root, "log", "-1", "--no-show-signature", "--format=%h %s", commit).strip()

    def commits_after(self, commit: str) -> list[str]:
        """Up to HEAD, oldest first. A merge stands for its branch."""
        if _git(self.root, "rev-list", "-1", f"HEAD..{commit}"):
            raise InputError(
                "--bisect needs a --base from which HEAD descends. Give that of `git merge-base BASE HEAD`."
            )
        return _git(self.root, "rev-list", "--first-parent", "--reverse", f"{commit}..HEAD").split()

    def has_changes(self) -> bool:
        return bool(_git(self.root, "status", "--porcelain", "--untracked-files=no"))

    def copy(self, commit: str, to: Path) -> None:
        """With its submodules, and with links to what git does not track, such as data and compiled extensions."""
        to.mkdir(parents=True, exist_ok=True)
        index = to.with_name(f"{to.name}.index")
        _git(self.root, "read-tree", commit, index=index)
        _git(self.root, "checkout-index", "--all", f"--prefix={to}/", index=index)
        index.unlink()
        for entry in _git(self.root, "ls-tree", "-r", "-z", commit).split("\0")[:-1]:
            about, _, path = entry.partition("\t")
            _, kind, its = about.split()
            if kind == "commit" and (self.root / path / ".git").exists():
                Repository(self.root / path).copy(its, to / path)
        for path in _git(self.root, "ls-files", "--others", "--directory", "-z").split("\0")[:-1]:
            link = to / path
            if "__pycache__" not in link.parts and link.parent.is_dir() and not os.path.lexists(link):
                link.symlink_to(self.root / path)
