"""Running a case and judging it against its golden values."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError
from megatron_det.golden import platforms
from megatron_det.golden.case_file import Case, opted_out_by
from megatron_det.golden.compare import GoldenComparison, compare_golden
from megatron_det.golden.sources import is_loss, to_record
from megatron_det.golden.values import Metrics, load_golden, write_golden
from megatron_det.records.metrics import DIGESTS, is_measurement
from megatron_det.records.steps import describe_steps
from megatron_det.runtime import outputs
from megatron_det.text import printable
from megatron_det.verify.cases.training import Plan, Trained, TrainingFailed
from megatron_det.verify.launcher import Launcher

FAILED, REFUSED, NO_GOLDENS, UPDATED, UNCHANGED = "failed", "refused", "no-goldens", "updated", "unchanged"


@dataclasses.dataclass
class Outcome:
    """What happened to a case. `verdict` is one of the above, or the precision at which it matched."""

    case: str
    verdict: str = FAILED
    platform: str | None = None
    ranks: int | None = None
    comparisons: list[GoldenComparison] = dataclasses.field(default_factory=list)
    lines: list[str] = dataclasses.field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.verdict not in (FAILED, REFUSED)

    def require(self, comparison: GoldenComparison) -> bool:
        self.comparisons.append(comparison)
        quiet = comparison.holds and not any(result.differences for result in comparison.results)
        compared = ", ".join(result.metric for result in comparison.results)
        steps = describe_steps(sorted({step for result in comparison.results for step in result.steps}))
        brief = [comparison.verdict, f"Compared {compared} over {steps}.", *comparison.notes]
        lines = brief if quiet else str(comparison).splitlines()
        self.lines += [lines[0][0].upper() + lines[0][1:], *lines[1:]]
        return comparison.holds

    def to_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in ("case", "passed", "verdict", "platform", "ranks")}
        return {**fields, "comparisons": [one.to_json() for one in self.comparisons], "report": self.lines}

    def __str__(self) -> str:
        where = f" ({self.ranks} rank{'s' * (self.ranks != 1)}, {self.platform})" if self.platform else ""
        verdict = self.verdict if self.passed else self.verdict.upper()
        lines = [f"{self.case}: {verdict}{where}", *(f"  {line}" for line in self.lines)]
        return printable(lines)


class Runner(contextlib.ExitStack):
    """Runs cases one after another. Use it in a `with` block, which ends the processes that it keeps.

    `golden` is a folder of golden values, or one file, which then counts as this platform's.
    """

    def __init__(
        self,
        *,
        script: str | None = None,
        golden: str | os.PathLike[str] | None = None,
        nproc: int | None = None,
    ) -> None:
        if script is not None and not os.path.isfile(script):
            raise InputError(f"There is no script {script}. Check the path.")
        self._script = script and os.path.abspath(script)
        self._golden = None if golden is None else Path(golden)
        self._nproc = nproc
        super().__init__()
        self._launcher = self.enter_context(contextlib.closing(Launcher()))
        # Cases that share a golden file must agree even where it is absent, or being rewritten.
        self._first_to_run: dict[Path, tuple[Path, Metrics]] = {}

    def golden_place(self, case: Case) -> Path:
        """The folder with a file for each platform, or the one file."""
        root = self._golden or platforms.default_root(case.folder)
        return root if _is_one_file(root) else root / case.golden_name

    def check_sharing(self, cases: Iterable[Case]) -> None:
        """Refuse cases that would share golden values by accident, and overwrite each other's."""
        users: dict[Path, Case] = {}
        for case in cases:
            other = users.setdefault(self.golden_place(case), case)
            if other.golden_name != case.golden_name or (other is not case and other.name == case.name):
                raise InputError(
                    f"{other.folder} and {case.folder} would share {self.golden_place(case)}. "
                    "Run one at a time, or give --golden a folder and each case a name of its own."
                )

    def run(self, case: Case, *, update: bool = False, require_goldens: bool = False) -> Outcome:
        """The launches' folder is kept, and named, if the case fails."""
        outcome = Outcome(case.name, lines=list(case.notes))
        folder = Path(tempfile.mkdtemp(prefix="megatron-det-"))
        keep = False
        try:
            outcome.verdict = self._judge(case, folder, outcome, update, require_goldens)
            keep = not outcome.passed
        except (InputError, TrainingFailed) as error:
            keep = isinstance(error, TrainingFailed)
            outcome.verdict = FAILED if keep else REFUSED
            outcome.lines += str(error).splitlines()
        finally:
            if keep:
                outcome.lines.append(f"The records and logs are in {folder}.")
            else:
                shutil.rmtree(folder, ignore_errors=True)
        return outcome

    def _judge(self, case: Case, folder: Path, outcome: Outcome, update: bool, require_goldens: bool) -> str:
        first = Plan.of(case, folder / "first", self._nproc)
        resumed = (
            Plan.of(case, folder / "resumed", self._nproc, resuming=first) if case.resumed_args else None
        )
        if self._script is None:
            for plan in filter(None, (first, resumed)):
                plan.check_for_built_in_trainer()
        place = self.golden_place(case)
        if update and _is_one_file(place):
            outputs.check_file("--golden", place, [case.path, *filter(None, [self._script]), *first.flags])
        if place.is_file() and not update:
            load_golden(place)  # refuse before training
        opt_out = opted_out_by(first.environment)
        if opt_out:
            outcome.lines.append(f"It opts out of bit-exactness with {opt_out}.")

        def agree(expected: Metrics, actual: Metrics, *, whole: bool = True) -> bool:
            digests = [name for name in DIGESTS if name in expected.series]
            names = case.metrics and [*case.metrics, *digests]
            return outcome.require(
                compare_golden(expected, actual, metrics=names, approximate=bool(opt_out), whole=whole)
            )

        trained = first.train(self._launcher, self._script)
        actual = trained.metrics
        outcome.platform, outcome.ranks = trained.platform, first.ranks
        if not opt_out and trained.guarantee in (None, "none"):
            outcome.lines.append("It runs without --deterministic-mode, so nothing guarantees its bits.")
        if absent := [
            name for name in case.metrics or () if name not in actual.series and not is_measurement(name)
        ]:
            outcome.lines.append(f"METRICS has {', '.join(absent)}, which the run did not log.")
            return FAILED
        if resumed:
            half = max(step for series in actual.series.values() for step in series.values) // 2
            first.rewind(half)
            second_half = resumed.train(self._launcher, self._script).metrics
            if second_half != _after(half, second_half):
                outcome.lines.append(
                    f"The second launch started again, and did not resume after step {half}."
                )
                return FAILED
            if not agree(_after(half, actual), second_half):
                return FAILED

        path = place if _is_one_file(place) else place / f"{trained.platform}.json"
        if path.exists() and not update:
            if agree(load_golden(path), actual, whole=require_goldens):
                return outcome.comparisons[-1].precision
            if any(result.unrecorded for result in outcome.comparisons[-1].results):
                outcome.lines.append(
                    "--require-goldens needs values for the whole run. Record them with --update."
                )
            return FAILED
        if not update:
            outcome.lines.append(f"There are no golden values for this platform: {path} does not exist.")
            if require_goldens:
                outcome.lines.append("Record them with --update.")
                return FAILED
        if not agree(
            actual,
            Plan.of(case, folder / "second", self._nproc)
            .train(self._launcher, self._script, again=True)
            .metrics,
        ):
            return FAILED
        owner, shared = self._first_to_run.setdefault(path, (case.folder, actual))
        if owner != case.folder and not agree(
            dataclasses.replace(shared, source=owner.name), actual, whole=require_goldens
        ):
            return FAILED
        if not update:
            return _near_another_platform(place, case, trained, outcome)
        return _rewrite(path, actual, outcome, approximate=bool(opt_out))


def _is_one_file(path: Path) -> bool:
    return path.is_file() or (path.suffix == ".json" and not path.is_dir())


def _after(step: int, metrics: Metrics) -> Metrics:
    series = {
        name: dataclasses.replace(one, values={at: value for at, value in one.values.items() if at > step})
        for name, one in metrics.series.items()
    }
    return dataclasses.replace(metrics, series=series)


def _rewrite(path: Path, actual: Metrics, outcome: Outcome, *, approximate: bool) -> str:
    names = [
        name for name in actual.series if not is_measurement(name) and not (approximate and name in DIGESTS)
    ]
    series = to_record(actual, names)
    try:
        if path.exists():
            old = load_golden(path)
            if repr(sorted(old.series.items())) == repr(sorted(series.items())):  # right for NaN and -0.0
                return UNCHANGED
            moved = compare_golden(old, actual)
            outcome.lines += ["What moved:", *(f"  {result}" for result in moved.results), *moved.notes]
    except InputError as error:
        outcome.lines.append(f"The old values were unusable: {error}")
    write_golden(path, series)
    outcome.lines.append(f"Wrote {path}.")
    return UPDATED


def _near_another_platform(place: Path, case: Case, trained: Trained, outcome: Outcome) -> str:
    if (nearest := platforms.nearest(place, trained.platform)) is None:
        outcome.lines.append("No other platform has any, so only repeatability was checked.")
        if beside := min(case.folder.glob("golden_values*.json"), default=None):
            outcome.lines.append(f"To compare with a file beside the case, pass --golden {beside}.")
    else:
        # Another device draws other dropout masks, so a single step's gradient need not be near.
        golden = load_golden(nearest)
        steady = {name: one for name, one in golden.series.items() if is_loss(name) or name == "params-norm"}
        ours = {name: one for name, one in trained.metrics.series.items() if name in steady}
        outcome.lines.append(
            f"The nearest set is another platform's. Its {' and '.join(steady)} were compared."
        )
        sides = dataclasses.replace(golden, series=steady), dataclasses.replace(trained.metrics, series=ours)
        if not outcome.require(compare_golden(*sides, approximate=True)):
            return FAILED
    outcome.lines.append(
        "This does not show that no bit has changed. Record this platform's values with --update."
    )
    return NO_GOLDENS
