"""The checks, in their order. Every team goes through them alike."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from megatron_det.compat import stack
from megatron_det.errors import InputError
from megatron_det.kernels import manifest
from megatron_det.selftest import devices, training
from megatron_det.selftest.models import JOB, MODELS, REPLAY, RERUN, Model
from megatron_det.selftest.report import FAILED, HELD, SKIPPED, Report
from megatron_det.selftest.team import Failed, Team
from megatron_det.text import count_of
from megatron_det.verify import kernel_cases

_SUMS, _ARITHMETIC, _KERNELS = "collectives", "our arithmetic", "kernels"
_COSTS = {"cost of sums": devices.cost_of_sums, "cost of a step": devices.cost_of_steps}
_ONE_RANK = "needs two or more ranks"


def _name(model: Model, run: str) -> str:
    return f"{model.name}: {run}"


def is_selected(check: str, words: Sequence[str]) -> bool:
    return not words or any(word.lower() in check.lower() for word in words)


def names() -> list[str]:
    return [_SUMS, _ARITHMETIC, _KERNELS, *(_name(m, run) for m in MODELS for run in m.checks), *_COSTS]


class Checks:
    """Only those with one of `words` in their name run, if there are any. Checkpoints need a `shared` folder."""

    def __init__(
        self, team: Team, report: Report, folder: Path, words: Sequence[str], *, shared: bool
    ) -> None:
        self._team, self._report, self._folder, self._words, self._shared = (
            team,
            report,
            folder,
            words,
            shared,
        )
        self._lacking: dict[str, str] = {}

    def run(self) -> None:
        """Raises `InputError` if the machine breaks a rule."""
        self._survey()
        if self._is_due(_SUMS, _ONE_RANK * (self._team.size == 1)):
            with self._failing(_SUMS):
                self._report.add(_SUMS, HELD, self._team.call(devices.sums)[0])
        if self._is_due(_ARITHMETIC):
            with self._failing(_ARITHMETIC):
                self._team.call(devices.arithmetic)
                self._report.add(_ARITHMETIC, HELD, "digests and sums are right on each rank's device")
        self._models()
        if self._is_due(_KERNELS):
            with self._failing(_KERNELS):
                self._kernels()
        for name, measure in _COSTS.items():
            if self._is_due(name, _ONE_RANK * (measure is devices.cost_of_sums and self._team.size == 1)):
                self._team.dismiss()
                with self._failing(name):
                    self._report.costs += self._team.call(measure)[0]

    def _is_due(self, check: str, obstacle: str = "") -> bool:
        if reason := obstacle if is_selected(check, self._words) else "left out by --only":
            self._report.add(check, SKIPPED, reason)
        return not reason

    @contextlib.contextmanager
    def _failing(self, check: str, *, stand_ins: bool = False) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            self._report.add(check, FAILED, str(failure), stand_ins=stand_ins)

    def _survey(self) -> None:
        with self._failing("start"):
            try:
                surveys = self._team.call(devices.survey)
            except Failed as failure:
                raise InputError(failure.mistake) if failure.mistake else failure from None
            for found in surveys:
                self._report.add_platform({**found["platform"], "backend": found["backend"]})
                self._lacking |= found["lacking"]

    def _obstacle(self, model: Model, run: str) -> str:
        if model.feature in self._lacking:
            return self._lacking[model.feature]
        if run == REPLAY and self._team.size == 1:
            return _ONE_RANK
        return "the nodes do not share the folder. Give --run-dir" * (run != RERUN and not self._shared)

    def _models(self) -> None:
        """The jobs follow each other in one set of processes, and the runs that must match them in another."""
        due = {m: [r for r in m.checks if self._is_due(_name(m, r), self._obstacle(m, r))] for m in MODELS}
        for model, runs in due.items():
            try:
                if runs:
                    self._train(model, JOB, saves=runs != [RERUN])
            except Failed as failure:
                while runs:
                    name, stand_ins = _name(model, runs.pop(0)), self._stands_in(model)
                    self._report.add(name, FAILED, f"in the job, {failure}", stand_ins=stand_ins)
        self._team.dismiss()
        for model, runs in due.items():
            for run in runs:
                with self._failing(_name(model, run), stand_ins=self._stands_in(model)):
                    self._train(model, run, saves=False)
                    (steps,) = self._team.call(training.compare, model, run, self._folder, ranks=1)
                    layout = model.layout(self._team.size)
                    where = f"of {layout}, on one rank" if run == REPLAY else f"on {layout}"
                    text = f"the same bits at {steps} {where}"
                    self._report.add(_name(model, run), HELD, text, stand_ins=self._stands_in(model))

    def _stands_in(self, model: Model) -> bool:
        return model.uses_the_engine and not stack.gpu_in_use()

    def _train(self, model: Model, run: str, *, saves: bool) -> None:
        team = self._team
        if model.outlives_its_run:
            team.dismiss()
        team.call(training.train, model, run, team.size, self._folder, saves, ranks=int(run == REPLAY))
        if model.outlives_its_run:
            team.dismiss()

    def _kernels(self) -> None:
        team, cases = self._team, manifest.cases()
        team.dismiss()
        shares = team.call(devices.kernels, team.timeout, timeout=team.timeout * len(cases))
        same, skipped = 0, collections.Counter[str]()
        for rank, results in enumerate(shares):
            for result in results:
                if result["outcome"] == kernel_cases.SAME:
                    same += 1
                elif result["outcome"] == kernel_cases.SKIPPED:
                    skipped[result["detail"]] += 1
                else:
                    text = f"rank {rank}: {result['outcome']}: {result['detail']}"
                    self._report.add(f"kernel {result['id']}", FAILED, text)
        if same:
            how = "" if stack.gpu_in_use() else ", run eagerly"
            name = f"{_KERNELS}: {same} of {len(cases)} cases"
            self._report.add(name, HELD, f"every byte repeated{how}", stand_ins=bool(how))
        for reason, count in skipped.most_common():
            self._report.add(f"{_KERNELS}: {count_of(count, 'case')}", SKIPPED, reason)
