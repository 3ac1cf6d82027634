"""The guarantee that a record names, held against the real model, groups and environment."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megatron_det.collectives import is_fixed_order
from megatron_det.compat import stack, started
from megatron_det.compat.classes import is_a
from megatron_det.determinism import guarantee_in_force
from megatron_det.errors import DeterminismError
from megatron_det.guarantee import Guarantee
from megatron_det.invariance.shard_groups import real_group
from megatron_det.model_state import built
from megatron_det.model_state.parameters import Model, chunks_of
from megatron_det.rules.environment import check_environment
from megatron_det.rules.features import check_features
from megatron_det.rules.report import Report, Verdict
from megatron_det.rules.variables import OBSERVED, RULES
from megatron_det.text import name_ranks

_VARIABLES = (*OBSERVED, *(rule.name for rule in RULES), "NCCL_CONF_FILE")


class Claim:
    """The guarantee that is in force when it is constructed. Each check raises `DeterminismError`."""

    def __init__(self, model: Model, optimizer: Any) -> None:
        self.guarantee = guarantee_in_force()
        self._model, self._threads = model, torch.get_num_threads()
        self._variables: list[str | None] | None = None
        # megatron.training builds neither DDP nor an optimizer for a launch that only evaluates.
        self._trains = optimizer is not None or not all(
            is_a(chunk, "LanguageModule", "Float16Module") for chunk in chunks_of(model)
        )

    def check_everything(self, optimizer: Any) -> None:
        """When recording starts, and when the model changes."""
        if self.guarantee:
            modules = [module for chunk in chunks_of(self._model) for module in chunk.modules()]
            found = [*self._configs(modules, optimizer), *self._groups(modules, optimizer), *self._settings()]
            _refuse(list(dict.fromkeys(found)))

    def check_settings(self) -> None:
        """What one line of a script can change. It is cheap enough for every step."""
        if self.guarantee:
            _refuse(list(self._settings()))

    def _settings(self) -> Iterator[str]:
        flag, now = self.guarantee.flag, guarantee_in_force()
        if not now:
            yield (
                "torch.use_deterministic_algorithms was switched off, or to warn_only, while the record names "
                f"{flag}. Remove that call, or restore the setting before the step ends."
            )
        elif now < self.guarantee:
            yield f"The record names {flag}, and the guarantee is now {now.flag}. Enable one guarantee for the run."
        if torch.backends.cudnn.benchmark:
            yield (
                f"torch.backends.cudnn.benchmark was switched on after {flag}, and picks kernels by timing them. "
                "Leave it off."
            )
        if torch.get_num_threads() != self._threads and not stack.gpu_in_use():
            yield (
                f"torch.set_num_threads went from {self._threads} to {torch.get_num_threads()} during the run, and "
                "a CPU's sums follow it. Set OMP_NUM_THREADS for the whole run."
            )
        is_attached = any(vars(chunk).get("is_layout_invariant") for chunk in chunks_of(self._model))
        if self.guarantee >= Guarantee.LAYOUT and self._trains and not is_attached:
            yield (
                f"{flag} is in force, but this model is not under LayoutInvariance.attach. Attach it, or ask for "
                "--deterministic-collectives."
            )
        if (variables := list(map(os.environ.get, _VARIABLES))) != self._variables:
            self._variables = variables
            report = Report(self.guarantee, tuple(check_environment(os.environ, self.guarantee)))
            yield from report.messages(Verdict.REFUSED)
            for name, value in report.defaults.items():
                yield f"{name} was unset after {flag} had set it. Leave it at {value}."

    def _configs(self, modules: Sequence[nn.Module], optimizer: Any) -> Iterator[str]:
        if (module := built.without_the_mode(modules)) is not None:
            yield (
                f"{type(module).__name__} was built with deterministic_mode=False, and has chosen its kernels. "
                "Pass its config to enable_deterministic_mode before you build the model."
            )
        others = built.other_configs(modules, optimizer)
        for config in built.model_configs(modules):
            findings = check_features([config, *others], self.guarantee)
            yield from Report(self.guarantee, tuple(findings)).messages(Verdict.REFUSED)

    def _groups(self, modules: Sequence[nn.Module], optimizer: Any) -> Iterator[str]:
        if (
            self.guarantee < Guarantee.COLLECTIVES
            or not dist.is_initialized()
            or dist.get_backend() == "fake"
        ):
            return
        held: list[tuple[str, Any]] = list(built.summing_groups(modules, optimizer))
        if not held and dist.get_world_size() > 1 and not any(map(is_fixed_order, started.process_groups())):
            held = [("The default process group", dist.group.WORLD)]
        if native := [(place, group) for place, group in held if not is_fixed_order(real_group(group))]:
            place, group = native[0]
            yield (
                f"{place} is on {dist.get_backend(group)}, whose sums have no fixed order, so {self.guarantee.flag} "
                "does not hold. Initialise torch.distributed on det_nccl or det_gloo, or build the model on a "
                "ProcessGroupCollection's `.deterministic`."
            )


def check_ranks_claim_the_same(labels: Sequence[str]) -> None:
    if len(set(labels)) > 1:
        camps = (
            f"{label} on {name_ranks([rank for rank, each in enumerate(labels) if each == label])}"
            for label in dict.fromkeys(labels)
        )
        raise DeterminismError(f"The guarantee in force is {', and '.join(camps)}. Enable one on every rank.")


def _refuse(violations: list[str]) -> None:
    if violations:
        raise DeterminismError(violations)
