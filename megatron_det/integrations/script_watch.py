"""A script that goes round `megatron.training`'s hooks must not look as if it had been checked and recorded."""

import atexit
import contextlib
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError
from megatron_det.integrations.settings import RunSettings
from megatron_det.records.run import HEADER

_FIX = "In a trainer of your own, call enable_deterministic_mode and use Recorder."


class ScriptWatch:
    """Ends such a script at its first optimizer step, or else with status 2 when it exits."""

    def __init__(self, settings: RunSettings, patches: Patches) -> None:
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        self.is_checked = self.is_recorded = self.has_groups = False
        self._script, self._run_dir = sys.argv[0], settings.run_dir and Path(settings.run_dir).absolute()
        self._wants_steps = bool(settings.run_dir or settings.check_replicas or settings.audit_kernels)
        self._wants_help = bool({"-h", "--help"} & set(sys.argv[1:]))
        self._until_checked = Patches()
        patches.on_undo(self._until_checked.undo)
        if self._wants_steps or settings.guarantee:
            self._until_checked.keep(register_optimizer_step_pre_hook(self._before_a_step))
            atexit.register(self._at_exit)
            patches.on_undo(lambda: atexit.unregister(self._at_exit))

    def checked(self) -> None:
        self.is_checked = True
        self._until_checked.undo()

    def verify(self) -> None:
        """Raise if the script, which has ended, left out something that the flags ask for."""
        atexit.unregister(self._at_exit)
        if self._wants_help:
            return
        if not self.is_checked:
            raise DeterminismError(
                f"{self._script} never gave its settings to megatron.training, so they were not checked and "
                f"nothing was recorded. {_FIX}"
            )
        if self._wants_steps and not self.is_recorded:
            raise DeterminismError(
                f"{self._script} never reached megatron.training's train or evaluation, so nothing was recorded. {_FIX}"
            )

    def _before_a_step(self, *_: Any) -> None:
        self.verify()

    def _at_exit(self) -> None:
        # A data loader's worker imports the script again. So does each rank that the script itself spawns,
        # and then this process has only started them.
        is_bystander = multiprocessing.parent_process() is not None or (
            not self._run_dir or (self._run_dir / HEADER).exists()
        )
        if hasattr(sys, "last_value") or (is_bystander and not self.has_groups):
            return
        try:
            self.verify()
        except DeterminismError as error:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
                print(f"megatron-det: {error}", file=sys.stderr, flush=True)
            os._exit(2)  # an exception here would leave the status at 0
