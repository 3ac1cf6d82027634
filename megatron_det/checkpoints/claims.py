"""Keeping a job from saving over what a user has, or where another job is saving."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from megatron_det.checkpoints import failed_saves, save_folder
from megatron_det.checkpoints.every_rank import failure, on_rank_zero
from megatron_det.errors import InputError
from megatron_det.rules.job import Job

_NON_PERSISTENT = "--non-persistent-global-ckpt-dir"


class Claims(contextlib.ExitStack):
    """The folders that a job saves to, locked until this closes. Every rank makes each call."""

    def __init__(self) -> None:
        super().__init__()
        # Only rank 0 fills these, with real paths.
        self._held: set[str] = set()
        self._checked: set[str] = set()
        self._saved: set[Path] = set()

    def hold(self, job: Job) -> None:
        """Before anything is loaded."""
        self._for_each_root(job, self._hold)

    def check(self, job: Job, start: int) -> None:
        """Once it is known after which step the job starts."""
        self._for_each_root(job, lambda root, flag: self._check(job, start, root, flag))

    @contextlib.contextmanager
    def saving(self, job: Job, start: int, step: int, *, non_persistent: bool) -> Iterator[bool]:
        """Around a save. It yields whether to make it."""
        root = save_folder.non_persistent_root(job, job.save) if non_persistent else job.save
        if not (root and _is_local(root)):
            yield True
            return
        what = f"cannot save step {step} to {root}, where the earlier checkpoints are still whole"
        flag = _NON_PERSISTENT if non_persistent else "--save"
        if not on_rank_zero(lambda: self._begin(job, start, step, root, flag), what):
            yield False
            return
        try:
            with failed_saves.as_os_errors():
                yield True
        except OSError as error:
            raise InputError(failure(what, error)) from None
        on_rank_zero(lambda: save_folder.end_save(root, step), what)

    def _for_each_root(self, job: Job, work: Callable[[str, str], None]) -> None:
        if job.save and not job.skip_train:
            save_folder.refuse_outputs_in_checkpoints(job)
            roots = {job.save: "--save", save_folder.non_persistent_root(job, job.save): _NON_PERSISTENT}
            for root, flag in roots.items():
                if root and _is_local(root):
                    on_rank_zero(lambda: work(root, flag), f"{flag} {root}")  # noqa: B023

    def _hold(self, root: str, flag: str) -> None:
        if os.path.realpath(root) not in self._held:
            self.enter_context(save_folder.held(root, flag))
            self._held.add(os.path.realpath(root))

    def _check(self, job: Job, start: int, root: str, flag: str) -> None:
        if os.path.realpath(root) not in self._checked:
            read = [save_folder.root_of(job.load), save_folder.non_persistent_root(job, job.load)]
            goes_on = (job.load or job.pretrained_checkpoint) and any(
                save_folder.is_same(root, each) for each in read
            )
            save_folder.refuse_to_overwrite(root, start if goes_on else None, flag)
            self._checked.add(os.path.realpath(root))

    def _begin(self, job: Job, start: int, step: int, root: str, flag: str) -> bool:
        """Megatron would write over the checkpoint that it has just loaded, in place."""
        self._hold(root, flag)
        self._check(job, start, root, flag)
        folder = save_folder.step_folder(root, step)
        if folder not in self._saved and folder in save_folder.whole_checkpoints(root):
            if step > start:
                raise InputError(f"{folder} has appeared since this job began, and is kept. Save elsewhere.")
            print(f"{folder} is kept as it is, and is not saved again.", file=sys.stderr, flush=True)
            return False
        save_folder.begin_save(root, step)
        self._saved.add(folder)
        return True


def _is_local(root: str) -> bool:
    """Megatron also saves to object storage, which has no locks."""
    return "://" not in str(root)
