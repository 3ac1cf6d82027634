"""Recording the evaluations of a script built on `megatron.training`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.runtime.setup import Recording

_Call = Callable[[], Any]


class ScriptEvaluations:
    """Keeps the record open past `train`, because `pretrain` evaluates once more after it.

    `start(model, optimizer, args)` begins a recording. `pretrain` and the two below it are hooks around the functions
    of those names.
    """

    def __init__(self, start: Callable[[Any, Any, Any], Recording]) -> None:
        self.recording: Recording | None = None
        self._start = start
        self._job: contextlib.ExitStack | None = None
        self._results: list[dict[str, Any]] = []

    def install(self, patches: Patches) -> None:
        for name in ("pretrain", "evaluate_and_print_results", "evaluate"):
            scripts.hook(patches, name, getattr(self, name))

    @contextlib.contextmanager
    def training(self, model: Any, optimizer: Any, args: Any) -> Iterator[None]:
        """Record until `pretrain` ends, or until this block does in a script that calls `train` itself."""
        with contextlib.ExitStack() as block:
            self._open(self._job or block, model, optimizer, args)
            yield

    def pretrain(self, call: _Call, given: dict[str, Any]) -> Any:
        with contextlib.ExitStack() as self._job:
            self._job.callback(setattr, self, "_job", None)
            return call()

    def evaluate_and_print_results(self, call: _Call, given: dict[str, Any]) -> Any:
        if self.recording is None and self._job:  # as with --skip-train
            self._open(self._job, given["model"], None, scripts.parsed_arguments())
        self._results.clear()
        result = call()
        if self.recording is not None:
            step, prefix = given["iteration"], str(given["prefix"])
            interval = scripts.parsed_arguments().eval_interval
            # Told from the arguments, so that a launch that only evaluates gives the same names.
            is_second = "validation set" in prefix and step and interval and step % interval == 0
            for index, losses in enumerate(self._results):
                suffix = f" (set {index})" * (len(self._results) > 1) + " (final)" * bool(is_second)
                named = {name + suffix: value for name, value in losses.items()}
                self.recording.evaluation(step, named, "test" if "test set" in prefix else "validation")
        return result

    def evaluate(self, call: _Call, given: dict[str, Any]) -> Any:
        result = call()
        self._results.append(result[0] or {})  # None when --exit-duration-in-mins cut it short
        return result

    def _open(self, exits: contextlib.ExitStack, model: Any, optimizer: Any, args: Any) -> None:
        if self.recording is None:
            self.recording = exits.enter_context(self._start(model, optimizer, args))
            exits.callback(setattr, self, "recording", None)
