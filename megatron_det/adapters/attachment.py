"""`run` and `attach`: our guarantees and run record in a process whose program is the user's."""

import argparse
import atexit
import functools
import multiprocessing
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from megatron_det import determinism
from megatron_det.adapters.megatron_training import MegatronTraining
from megatron_det.compat import stack
from megatron_det.compat.megatron import bridge_config, scripts
from megatron_det.compat.patches import Patches
from megatron_det.cpu import startup
from megatron_det.errors import DeterminismError, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.launch.programs import refuse_at_exit
from megatron_det.records.run import HEADER
from megatron_det.runtime import guard, outputs, placement, request, setup
from megatron_det.runtime.flags import split_flags
from megatron_det.runtime.settings import RunSettings

if TYPE_CHECKING:
    from megatron_det.runtime.program import Program

_attached: "_Attachment | None" = None


def attach(*flags: str) -> None:
    """Do for this process what `megatron-det run` does. Call it before importing Megatron.

    Our flags are taken out of `sys.argv`. `flags` adds more, for a worker that has no command line.
    """
    global _attached
    if _attached is None:
        given = [*flags, *sys.argv[1:]]
        own, sys.argv[1:] = split_flags(given)
        ours = _with_the_request(given)
        request.say_if_moved(own.run_dir, ours.run_dir)
        _attached = _Attachment(ours)
    elif Guarantee.of(split_flags(flags)[0]) > _attached.settings.guarantee:
        raise DeterminismError(
            f"This process is already attached with less than {flags}. Pass them to `run` too."
        )


def detach() -> None:
    """Finish the record, and undo `attach`'s hooks. The end of the process does so too, unless it is killed."""
    _end(None)


def program() -> "Program":
    if _attached is None:
        raise InputError("This process has detached. Make a new callback, or attach again, before it trains.")
    return _attached.program


def _end(error: BaseException | None) -> None:
    global _attached
    attached, _attached = _attached, None
    if attached is not None:
        with attached.patches:
            attached.finish(error)


def _with_the_request(argv: Sequence[str]) -> argparse.Namespace:
    own = argv[: argv.index("--")] if "--" in argv else argv
    return split_flags([*own, *request.flags()])[0]


class _Attachment:
    """Whether the program is on `megatron.training` shows only when it runs, so both kinds are watched."""

    def __init__(self, flags: argparse.Namespace) -> None:
        from megatron_det.compat.torch import programs
        from megatron_det.runtime.program import Program

        settings, self.patches = RunSettings.of(flags), Patches()
        self._settings, self._script, self._has_groups = settings, sys.argv[0], False
        self._run_dir = settings.run_dir and Path(settings.run_dir).absolute()
        self._wants_help = bool({"-h", "--help"} & set(sys.argv[1:]))
        self._exit: SystemExit | None = None
        self._pid = os.getpid()
        self.is_under_run = self.has_failed = False
        guard.install_if_requested()
        setup.enable_mode(settings)
        _load_megatron(self.patches)
        self.program = Program(settings, self.patches)
        self._training = MegatronTraining(flags, self.program, self.patches) if scripts.exists() else None
        programs.choose_backend(self.patches, "init_process_group", self._default_backend, self._groups_exist)
        if settings.fixed_order:
            programs.choose_backend(self.patches, "new_group", self._backend_of_a_subgroup)
        bridge_config.when_set(self.patches, _take_a_bridge_config)
        self.patches.set(request, "attached", settings)
        self.patches.set(sys, "exit", functools.partial(self._note_the_status, sys.exit))
        atexit.register(self._at_exit)
        self.patches.on_undo(lambda: atexit.unregister(self._at_exit))

    @property
    def settings(self) -> RunSettings:
        return self._training.settings if self._training else self._settings

    def finish(self, error: BaseException | None) -> None:
        if self._wants_help or self.has_failed or self._is_a_fork():
            return
        self.has_failed = error is not None
        self.program.close(error)
        if self._settings.wants_steps and not (error or self.program.has_recorded):
            raise InputError(
                f"{self._script} ended with no step recorded. A step is one of megatron.training, or of a torch "
                "or Megatron optimizer in this process, with a loss or a digest. If the program starts its own "
                "workers, call megatron_det.attach() in each. If it has no optimizer, use megatron_det.Recorder."
            )

    def _is_a_fork(self) -> bool:
        """One that has begun a record of its own is a rank."""
        return os.getpid() != self._pid and not self.program.records_here

    def _default_backend(self, asked: str | None) -> str | None:
        self.program.before_groups()
        return self._backend(asked)

    def _backend(self, asked: str | None) -> str | None:
        if asked not in (None, "nccl", "gloo"):
            if self.settings.fixed_order and asked not in ("det_nccl", "det_gloo", "fake"):
                raise DeterminismError(
                    f"The script asks for the backend {asked!r}, whose sums {self.settings.guarantee.flag} cannot "
                    "order. Have it ask for nccl or gloo."
                )
            return asked
        return setup.backend(self.settings, "gloo" if asked == "gloo" or _cannot_use_nccl() else "nccl")

    def _backend_of_a_subgroup(self, asked: str | None) -> str | None:
        """Those that megatron.training names a backend for only move data."""
        return asked if asked is None or self.program.is_on_megatron_training else self._backend(asked)

    def _groups_exist(self) -> None:
        self._has_groups = True
        self.program.after_groups()
        if self.settings.guarantee:
            determinism.check_ranks_agree()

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
        if is_bystander and not (self.is_under_run or self._has_groups or self.program.has_recorded):
            return
        self.program.is_exiting = True
        try:
            _end(None if self.is_under_run else getattr(sys, "last_value", self._exit))
        except InputError as error:
            refuse_at_exit(error)


def _take_a_bridge_config(config: Any) -> None:
    scripts.set_up_logging()
    outputs.redirect_a_bridge_config(config)


def _load_megatron(patches: Patches) -> None:
    startup.prepare()
    if scripts.exists():
        scripts.load(patches)


def _cannot_use_nccl() -> bool:
    """Under another launcher each rank may see only its own GPU, so the script's choice stands there."""
    return not stack.gpu_in_use() or (placement.started_by_us() and placement.native_backend() == "gloo")
