"""The parts of a run's set-up that a launcher needs too. Importing this does not import torch."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from megatron_det import determinism
from megatron_det.compat.cpu import portable_cpu
from megatron_det.runtime import placement
from megatron_det.runtime.settings import RunSettings


def prepare_environment(settings: RunSettings, *configs: object) -> None:
    """Refuse what breaks the guarantee, and set the defaults that the ranks will inherit."""
    if settings.guarantee:
        report = determinism.check(settings.guarantee.as_args(), *configs)
        report.raise_if_refused()
        os.environ.update(report.defaults)
    if settings.portable_cpu:
        portable_cpu.enable()


def enable_mode(settings: RunSettings, *configs: object) -> None:
    if settings.portable_cpu:
        portable_cpu.enable()
    if settings.guarantee:
        determinism.enable_deterministic_mode(settings.guarantee.as_args(), *configs)


def backend(settings: RunSettings, native: str) -> str:
    """The default group's backend. A script's or a library's sum over that group must be ordered too."""
    if not settings.fixed_order:
        return native
    from megatron_det.collectives.backends import fixed_order_backend

    return fixed_order_backend(native)


def init_process_group(settings: RunSettings, **options: Any) -> None:
    import torch.distributed as dist

    dist.init_process_group(backend(settings, placement.native_backend()), **options)


class Recording(contextlib.ExitStack):
    """The run record, the replica check and the audit of the first step, as far as `settings` ask for them.

    `seen` has the microbatches of each step, and `options` are `Recorder`'s.
    """

    def __init__(self, settings: RunSettings, model: Any, optimizer: Any, seen: Any, **options: Any) -> None:
        from megatron_det.runtime.late_recorder import LateRecorder

        super().__init__()
        self._audit = contextlib.ExitStack()
        self.recorder: LateRecorder | None = None
        with contextlib.ExitStack() as exits:
            if settings.run_dir or settings.check_replicas:
                options |= settings.recorder_options
                self.recorder = exits.enter_context(
                    LateRecorder(settings.run_dir, model, optimizer, **options)
                )
                self.recorder._microbatches = seen
            if settings.audit_kernels:
                from megatron_det.runtime.audit import audited

                exits.enter_context(self._audit).enter_context(audited())
            self.push(exits.pop_all())

    def end_without_collectives(self) -> None:
        """For a record that ends with the process, when the other ranks may be anywhere."""
        if self.recorder:
            self.callback(setattr, self.recorder._exchange, "is_left", True)

    def step(self, step: int, metrics: Mapping[str, Any], *, wait: bool = True) -> dict[str, Any]:
        """Returns the step's line, if there is one and it is waited for."""
        self._audit.close()
        if self.recorder and not wait:
            self.recorder.step_later(step, metrics)
        return self.recorder.step(step, metrics) if self.recorder and wait else {}

    def catch_up(self) -> None:
        """Wait until every step is in the record."""
        if self.recorder:
            self.recorder._catch_up()

    def evaluation(self, step: int, metrics: Mapping[str, Any], name: str = "validation") -> None:
        if self.recorder:
            self.recorder.evaluation(step, metrics, name)
