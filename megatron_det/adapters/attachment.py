"""`attach`: a run, with every adapter, for as long as the user's program lasts."""

import argparse
import atexit
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from megatron_det import determinism
from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.cpu import startup
from megatron_det.errors import DeterminismError, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.records import writer
from megatron_det.records.run import HEADER
from megatron_det.runtime import guard, request, setup
from megatron_det.runtime.endings import refuse_at_exit
from megatron_det.runtime.flags import split_flags
from megatron_det.runtime.settings import RunSettings

if TYPE_CHECKING:
    from megatron_det.runtime.run import Run

_attached: "_Attachment | None" = None


def attach(*flags: str) -> None:
    """Do for this process what `megatron-det run` does. Call it before importing Megatron.

    Our flags are taken out of `sys.argv`. `flags` adds more, for a worker that has no command line.
    """
    global _attached
    if _attached is None:
        given = [*flags, *sys.argv[1:]]
        own, sys.argv[1:] = split_flags(given)
        ours = request.with_ours(given)
        request.say_if_moved(own.run_dir, ours.run_dir)
        _attached = _Attachment(ours)
    elif Guarantee.of(split_flags(flags)[0]) > _attached.run.settings.guarantee:
        raise DeterminismError(
            f"This process is already attached with less than {flags}. Pass them to `run` too."
        )


def detach() -> None:
    """Finish the record, and undo `attach`'s hooks. The end of the process does so too, unless it is killed."""
    _end(None)


def _end(error: BaseException | None) -> None:
    global _attached
    attached, _attached = _attached, None
    if attached is not None:
        with attached.patches:
            attached.finish(error)


def current() -> tuple["Run", Patches]:
    """For an adapter of your own: the run of this process, and the patches that `detach` undoes. It attaches."""
    attach()
    assert _attached is not None
    return _attached.run, _attached.patches


def data_parallel_ranks(group: Any) -> tuple[list[int], int]:
    """For a loop that splits its own batches: the ranks whose shares this one takes, and how many there are in all.

    They are this rank and the size of its data-parallel `group`, except in a replay of a reference layout. Give a
    schedule the microbatches of each in turn, and as many for each. Every rank calls it, after any load.
    """
    return (_attached and _attached.loop.data_parallel_ranks()) or ([group.rank()], group.size())


def attach_for_run() -> Callable[[BaseException], None]:
    """For the command `run`. Returns what to call if the program fails."""
    attach()
    attached = _attached
    assert attached is not None
    attached.is_under_run = attached.program.stops_when_asked = True
    return lambda error: attached.finish(error) if attached is _attached else None


def _attach_a_worker(flags: argparse.Namespace) -> None:
    """Ray may end a worker in any way, and with its weights on the host, so the driver ends the record."""
    global _attached
    if _attached is None:
        _attached = _Attachment(flags)
        _attached.run.may_end_unannounced = True
        atexit.unregister(_attached._at_exit)


class _Attachment:
    """Which trainer the program is on shows only when it runs, so every adapter is installed."""

    def __init__(self, flags: argparse.Namespace) -> None:
        settings, self.patches = RunSettings.of(flags), Patches()
        self._script, self._pid = sys.argv[0], os.getpid()
        self._run_dir = settings.run_dir and Path(settings.run_dir).absolute()
        self._wants_help = bool({"-h", "--help"} & set(sys.argv[1:]))
        self._exit: SystemExit | None = None
        self.is_under_run = self.has_failed = False
        self._launches_before: int | None = None
        guard.install_if_requested()
        self.patches.on_undo(determinism.save_mode())
        setup.enable_mode(settings)
        startup.prepare()

        from megatron_det.adapters import bridge, megatron_training, pytorch, ray_actors, schedules, swift
        from megatron_det.runtime.loop import Loop
        from megatron_det.runtime.program import Program
        from megatron_det.runtime.run import Run

        self.program = Program(settings)
        self.run = Run(flags, self.program)
        pytorch.install(self.run, self.program, self.patches)
        if scripts.exists():
            megatron_training.install(self.run, self.patches)
        bridge.install(self.run, self.patches)
        self.loop = Loop(self.run, self.program)
        schedules.install(self.loop, self.patches)
        swift.install(self.loop, self.patches)
        for_workers = argparse.Namespace(**vars(flags) | {"run_dir": self._run_dir and str(self._run_dir)})
        ray_actors.install(functools.partial(_attach_a_worker, for_workers), self._drive, self.patches)
        self.patches.set(sys, "exit", functools.partial(self._note_the_status, sys.exit))
        atexit.register(self._at_exit)
        self.patches.on_undo(lambda: atexit.unregister(self._at_exit))

    def finish(self, error: BaseException | None) -> None:
        if self._wants_help or self.has_failed or self._is_a_fork():
            return
        self.has_failed = error is not None
        self.run.close(error)
        if self._launches_before is not None and not self.program.has_begun:
            if not self._run_dir:
                return
            if writer.launches_in(self._run_dir) > self._launches_before:
                writer.end_for_the_ranks(self._run_dir, type(error).__name__ if error else None)
                return
        self.program.close(error)
        if self.run.settings.wants_steps and not (error or self.program.has_recorded):
            raise InputError(
                f"{self._script} ended with no step recorded. A step is one of a trainer that we know, or of a torch "
                "or Megatron optimizer in this process, with a loss or a digest. If the program starts its own "
                "workers, call megatron_det.attach() in each. If it has no optimizer, use megatron_det.Recorder."
            )

    def _drive(self) -> None:
        """This process has connected to Ray, whose workers may be the ranks."""
        if self._launches_before is None:
            self._launches_before = writer.launches_in(self._run_dir) if self._run_dir else 0

    def _is_a_fork(self) -> bool:
        """One that has begun a record of its own is a rank."""
        return os.getpid() != self._pid and not self.program.records_here

    def _note_the_status(self, leave: Any, status: Any = None, /) -> NoReturn:
        """An exit handler is not told the status."""
        self._exit = SystemExit(status) if status else None
        raise leave(status)

    def _at_exit(self) -> None:
        # A data loader's worker imports the script again. So does each rank that the script itself spawns,
        # and then this process has only started them.
        is_bystander = multiprocessing.parent_process() is not None or (
            not self._run_dir or (self._run_dir / HEADER).exists()
        )
        is_bystander &= self._launches_before is None
        if is_bystander and not (self.is_under_run or self.program.has_groups or self.program.has_recorded):
            return
        self.program.is_exiting = True
        try:
            _end(None if self.is_under_run else getattr(sys, "last_value", self._exit))
        except InputError as error:
            refuse_at_exit(error)
