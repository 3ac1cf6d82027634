"""The run record of a Megatron-Bridge job. Importing this module imports Bridge."""

from typing import Any

from megatron.bridge.training.callbacks import Callback

from megatron_det.adapters import attachment
from megatron_det.runtime.recorder import Recorder


class BridgeCallback(Callback):
    """For Bridge's `callbacks`. It records Bridge's own step numbers, losses and evaluations.

    It attaches with `flags`, unless `run` or `attach` has, so construct it before Bridge builds anything.
    Bridge evaluates after its last event of training, so the record ends with `detach` or with the process.
    """

    def __init__(self, *flags: str) -> None:
        attachment.attach(*flags)
        self._recorder: Recorder | None = None

    def on_train_start(self, context: Any) -> None:
        step = context.state.train_state.step
        self._recorder = attachment.program().hand_over(context.model, context.optimizer, resumed_from=step)

    def on_train_step_end(self, context: Any) -> None:
        if self._recorder:  # Bridge counts the step after this event
            metrics = {**context.loss_dict, "grad-norm": context.grad_norm}
            self._recorder.step(context.state.train_state.step + 1, metrics)

    def on_eval_end(self, context: Any) -> None:
        self._evaluation(context, "validation")

    def on_test_end(self, context: Any) -> None:
        self._evaluation(context, "test")

    def _evaluation(self, context: Any, name: str) -> None:
        if self._recorder:
            self._recorder.evaluation(context.state.train_state.step, context.total_loss_dict or {}, name)
