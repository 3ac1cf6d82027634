"""A run's spot checks. Without `--spot-check` the methods do nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_det.checkpoints import metadata_file
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.model_state import step_points
from megatron_det.rules.job import Job
from megatron_det.runtime import discovery
from megatron_det.runtime.settings import RunSettings
from megatron_det.spot_checks.checker import Checker

_PASSED = "spot_check_passed"


class SpotChecking:
    def __init__(self) -> None:
        self._checker: Checker | None = None

    def start(
        self, settings: RunSettings, model: Any, optimizer: Any, job: Job, done: int, patches: Patches
    ) -> None:
        if settings.spot_check and optimizer is not None:
            saves = [job.settings["save_interval"]] if job.save and job.settings.get("save_interval") else []
            checker = self._begin(settings, model, optimizer, saves, done, patches)
            if done and (loaded := metadata_file.to_resume(job, done)) and loaded[1].get(_PASSED):
                checker.passed_checkpoint = done
            checker.meet()

    def watch(self, settings: RunSettings, has_a_trainer: Callable[[], bool], patches: Patches) -> None:
        """For a program with no trainer that we know. A step ends with that of its last optimizer."""

        def begin(model: Any, optimizers: list[Any]) -> None:
            checker = self._begin(settings, model, optimizers, [], 0, patches)
            step_points.around_update(optimizers[-1], lambda: None, checker.after_step, patches)

        if settings.spot_check:
            discovery.before_training(begin, has_a_trainer, patches)

    def step(self, step: int) -> None:
        if self._checker:
            self._checker.after_step(step)

    def before_saving(self) -> dict[str, Any]:
        """What the checkpoint notes."""
        return {_PASSED: self._checker.before_saving()} if self._checker else {}

    def saved(self, step: int, noted: dict[str, Any]) -> None:
        if self._checker and noted[_PASSED]:
            self._checker.passed_checkpoint = step

    def _begin(
        self, settings: RunSettings, model: Any, optimizer: Any, saves: list[int], done: int, patches: Patches
    ) -> Checker:
        if not settings.guarantee:
            raise InputError(
                "--spot-check compares bits, which only deterministic kernels repeat. Add --deterministic-mode."
            )
        folder = Path(settings.run_dir or "").absolute()
        checker = Checker(model, optimizer, [settings.spot_check, *saves], folder, done, patches)
        patches.set(self, "_checker", checker)
        return checker
