"""The run record of any PyTorch program: each optimizer step is a step."""

import contextlib
import os
import weakref
from typing import Any

import torch
from torch import nn

from megatron_det.compat.megatron.optimizers import inner_optimizer, unchained
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.offloading import offloader
from megatron_det.records.exchange import Exchange
from megatron_det.records.mailbox import Mailbox, StoreExchange
from megatron_det.runtime import discovery, recorder
from megatron_det.runtime.claim import Claim
from megatron_det.runtime.program_recorder import ProgramRecorder
from megatron_det.runtime.request_variable import Request
from megatron_det.runtime.settings import RunSettings


class Program:
    """Watches the process until a trainer that we know, or a `Recorder` of the program's own, takes over.

    Nothing says that its ranks step together, so they report through a `Mailbox`, and never by a collective.
    Only --check-replicas has them wait for each other.
    """

    def __init__(self, settings: RunSettings) -> None:
        self.has_a_trainer = self.has_groups = self.is_loading = self.stops_when_asked = self.is_exiting = (
            False
        )
        self._settings, self._request, self._step = settings, Request.current(), 0
        self._made: list[weakref.ref[Any]] = []
        self._model: list[nn.Module] = []
        self._optimizers: list[Any] = []
        self._loss: torch.Tensor | None = None
        self._recorder: recorder.Recorder | None = None
        self._uneven: ProgramRecorder | None = None
        self._mailbox: Mailbox | None = None
        self._pid: int | None = None
        self._exits = contextlib.ExitStack()
        self._is_taken_over = self._has_a_value = False
        self.hooks, self.until_traced = Patches(), Patches()
        """The adapter's, for as long as each is needed."""
        self.hooks.on_undo(self.until_traced.undo)

    @property
    def has_recorded(self) -> bool:
        if self._mailbox and self._mailbox.rank:  # rank 0 knows what the job has recorded
            return True
        return self._is_taken_over or self._has_a_value or bool(self._uneven and self._uneven.has_a_value)

    @property
    def has_begun(self) -> bool:
        """Whether a step has been made, or something else records."""
        return self._is_taken_over or bool(self._step)

    @property
    def optimizers(self) -> list[Any]:
        """torch's, oldest first."""
        return [each for reference in self._made if (each := reference()) is not None]

    @property
    def records_here(self) -> bool:
        """Whether this process has begun the record, and not one that it was forked from."""
        return self._pid == os.getpid()

    def before_groups(self) -> None:
        """A store that is kept would hand a later default group the addresses of an earlier one."""
        if self._pid is None:
            self._mailbox = None

    def after_groups(self) -> None:
        self.has_groups = True
        if self._settings.wants_steps and self._pid is None:
            self._mailbox = Mailbox()

    def stand_down(self) -> None:
        """Something else records from here on."""
        self._is_taken_over = True
        self.hooks.undo()
        self._pid = os.getpid()
        if self._uneven:
            self._uneven.release()
            self._uneven = None
        if self._recorder:
            self._recorder._release()
            self._recorder = None

    def close(self, error: BaseException | None) -> None:
        """The program has ended, with `error` or well."""
        if self._mailbox:
            self._mailbox.is_exiting = self.is_exiting
        if self._recorder and self._recorder._is_open:
            self._recorder._exchange.is_left = True  # another rank may have failed, and be anywhere
            self._exits.__exit__(
                type(error) if error else None, error, error.__traceback__ if error else None
            )
        elif self._is_uneven and not self._is_taken_over:
            self._the_uneven().close(self.mailbox(), error)
        elif self._mailbox and self._settings.check_replicas and not (error or self._is_taken_over):
            self._mailbox.gather(None)  # a rank that has made a step finds that this one has ended
        if not error:
            self._refuse_what_needs_a_trainer()

    def on_an_optimizer(self, optimizer: Any) -> None:
        self._made.append(weakref.ref(optimizer))

    def on_a_loss(self, loss: torch.Tensor) -> None:
        self._loss = loss

    def on_a_module(self, module: Any) -> None:
        """Before the module's layers read the flag to choose their kernels."""
        if not self.has_a_trainer and hasattr(module.config, "deterministic_mode"):
            module.config.deterministic_mode = True

    def _refuse_what_needs_a_trainer(self) -> None:
        if self.has_a_trainer or self._is_taken_over:
            return
        if self._settings.guarantee == Guarantee.LAYOUT:
            raise DeterminismError(
                "--layout-invariant must split the batch and seed the layers, which it can do only for "
                "a loop on Megatron's schedules. Ask for --deterministic-collectives, or use "
                "megatron_det.LayoutInvariance and start the script without `run`."
            )
        if self._settings.offload_to_host:
            raise InputError(offloader.TOO_LATE)
        if self._settings.job_dir:
            raise InputError(
                "--job-dir needs a loop on Megatron's schedules. Drop it, and use `megatron-det diff`."
            )
        if self._settings.audit_kernels:
            raise InputError(
                "--audit-kernels needs a loop on Megatron's schedules. Drop it, and use "
                "`megatron-det kernels check PATH`."
            )
        if any((size or 1) > 1 for size in self._request.layout.values()):
            raise InputError(
                "--layouts sets the TP, PP and EP sizes through megatron.training or Megatron-Bridge, which this "
                "program does not use. Launch it on each layout yourself, and compare with `megatron-det diff`."
            )
        if self._request.save_at:
            raise InputError(
                "--resume-at saves and loads through megatron.training or Megatron-Bridge, which this program does "
                "not use. Resume it yourself, with a megatron_det.Recorder, and compare the records with "
                "`megatron-det diff`."
            )

    def on_a_recorder(self, entering: recorder.Recorder) -> None:
        if entering is self._recorder:
            return
        self._refuse_what_needs_a_trainer()
        if self._settings.wants_steps and self._step:
            raise InputError(
                "The program enters a Recorder after an optimizer step, and that step has already begun a "
                "record. Enter the Recorder before the first step."
            )
        self.stand_down()

    def _find(self) -> None:
        """In place, where the recorder notices it."""
        self._model[:], self._optimizers[:] = discovery.find(self.optimizers)

    @property
    def _is_uneven(self) -> bool:
        return bool(self._settings.run_dir) and not self._settings.check_replicas

    def mailbox(self) -> Mailbox:
        self._mailbox = self._mailbox or Mailbox()
        return self._mailbox

    def _the_uneven(self) -> ProgramRecorder:
        self._uneven = self._uneven or ProgramRecorder(self._settings, self._model, self._optimizers)
        return self._uneven

    def _the_recorder(self) -> recorder.Recorder:
        settings = self._settings
        self._recorder = self._recorder or recorder.Recorder(
            settings.run_dir, self._model, self._optimizers, resumed_from=0, **settings.recorder_options
        )
        return self._recorder

    def before_a_call(self, module: nn.Module) -> None:
        if not (self._made and torch.is_grad_enabled()) or self._recorder or self._uneven:
            return
        if any(each.requires_grad for each in module.parameters()):
            self.until_traced.undo()
            self._find()
            if self._is_uneven:
                self._the_uneven().trace_early(Exchange().rank)
            else:
                self._the_recorder()._trace_early()

    def after_a_step(self, optimizer: Any, result: Any) -> None:
        if self.is_loading or self._pid not in (None, os.getpid()):
            return
        self._refuse_what_needs_a_trainer()
        known = [each for link in unchained(self._optimizers) for each in (link, inner_optimizer(link))]
        if not self._step or all(optimizer is not each for each in known):
            if isinstance(optimizer, torch.optim.Optimizer) and all(r() is not optimizer for r in self._made):
                self._made.append(weakref.ref(optimizer))  # a copy, or one that is older than `attach`
            self._find()
        if not self._step:
            self._begin()
        self._step += 1
        loss, self._loss = self._loss, None
        metrics = {"loss": loss, "grad-norm": result[1] if isinstance(result, tuple) else None}  # Megatron's
        if self._is_uneven:
            self._the_uneven().step(self.mailbox(), self._step, metrics)
        elif self._recorder:
            self._has_a_value |= bool(self._recorder.step(self._step, metrics)) or not self._settings.run_dir
        else:
            self._has_a_value = True  # there is no record to leave empty
        if self.stops_when_asked and self._step == self._request.last_step:
            raise SystemExit(0)

    def _begin(self) -> None:
        self.until_traced.undo()
        self._pid = os.getpid()
        if self._settings.check_replicas:
            made, mailbox = self._the_recorder(), self.mailbox()
            made._groups, made._mailbox = StoreExchange(mailbox), mailbox
            self._exits.enter_context(made)
        elif not self._is_uneven:
            Claim(self._model, self._optimizers).check_everything(self._optimizers)
