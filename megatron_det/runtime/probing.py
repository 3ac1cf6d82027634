"""A run's part in `compare`: its probe, and its early end. Outside a launch of `compare` the methods do nothing."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import programs
from megatron_det.model_state.parameters import global_modules
from megatron_det.rounding.order import Order
from megatron_det.rounding.probe import Probe
from megatron_det.rules.job import Job
from megatron_det.runtime import discovery
from megatron_det.runtime.request_variable import Request

_VOCABULARY = ("vocab_size", "make_vocab_size_divisible_by", "padded_vocab_size", "tokenizer_type")


class Probing:
    def __init__(self) -> None:
        self._request = Request.current()
        self._order = Order(**self._request.probe) if self._request.probe else None
        self._probe: Probe | None = None
        self._facts: dict[str, Any] = {}
        self._steps = 0

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """What to change in a trainer's settings. It pads the vocabulary by TP, which changes the model."""
        if not self._order:
            return {}
        self._facts = {"has_a_trainer": True, "vocabulary": [str(given.get(name)) for name in _VOCABULARY]}
        first = self._order.facts_of_the_first
        padded, tp = first.get("padded_vocab_size") or 0, given.get("tensor_model_parallel_size") or 1
        is_same = (
            padded and first["vocabulary"] == self._facts["vocabulary"] and first["layout"].get("tp") != tp
        )
        return {"padded_vocab_size": padded} if is_same and padded % tp == 0 else {}

    def start(self, model: Any, optimizer: Any, job: Job, resumed_from: int, patches: Patches) -> None:
        given = job.settings
        if "padded_vocab_size" in given:  # which 0.21 leaves unset, so the model says it
            sizes = (
                vars(each).get("vocab_size")
                for _, each in global_modules(model)
                if is_a(each, "LanguageModule")
            )
            self._facts["padded_vocab_size"] = given["padded_vocab_size"] or next(sizes, None)
        self._facts["is_loaded"] = bool(
            resumed_from or given.get("finetune") or given.get("pretrained_checkpoint")
        )
        self._attach(model, optimizer, patches)

    def step(self, metrics: Mapping[str, Any]) -> None:
        """After a trainer's step. It ends the launch before the trainer evaluates or saves."""
        if self._probe:
            self._probe.logged(metrics)
        self._steps += 1
        if self._order and self._steps == self._order.steps:
            raise SystemExit(0)

    def watch(self, patches: Patches) -> None:
        """For a program with no trainer that we know. Its next step begins with the forward pass after an update."""
        if not self._order:
            return
        has_begun = has_updated = False

        def after_a_step(*_: object) -> None:
            nonlocal has_updated
            has_updated = has_begun

        def before_a_call(_: nn.Module) -> None:
            nonlocal has_updated
            if has_updated and torch.is_grad_enabled():
                has_updated = False
                self.step({})

        def begin(model: Any, optimizers: Any) -> None:
            nonlocal has_begun
            has_begun = True
            self._attach(model, optimizers, patches)
            programs.before_module_calls(patches, before_a_call)

        programs.after_torch_steps(patches, after_a_step)
        discovery.before_training(begin, lambda: bool(self._facts), patches)

    def _attach(self, model: Any, optimizer: Any, patches: Patches) -> None:
        if self._order and self._order.folder and optimizer is not None:
            self._probe = Probe(
                self._order, model, optimizer, self._facts | {"uses_the_commit": self._uses_the_commit()}
            )
            self._probe.attach(patches)

    def _uses_the_commit(self) -> bool:
        copy = self._request.commit and self._request.commit[1]
        files = (
            vars(each).get("__file__") for each in list(sys.modules.values()) if hasattr(each, "__dict__")
        )
        return bool(copy) and any(str(file).startswith(f"{copy}/") for file in files)
