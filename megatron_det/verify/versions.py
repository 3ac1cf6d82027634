"""Launching two versions of a job under the probe, as often as a verdict needs."""

import contextlib
import dataclasses
import functools
import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError
from megatron_det.records.run import load_run
from megatron_det.rounding import errors, judgement
from megatron_det.rounding.events import Sketches
from megatron_det.rounding.order import Order, leave_facts
from megatron_det.rounding.verdict import DIFFERS, IDENTICAL, ROUNDING, Verdict
from megatron_det.runtime.commit_imports import in_the_copy
from megatron_det.text import count_of
from megatron_det.verify import launches
from megatron_det.verify.launches import LaunchFailed, Recipe

_CLEAR = 3
"""A difference of this many times the limit needs no second look."""
_FLOAT32_NOISE = 16 * errors.FLOAT32
"""Its long sums lose that much, where 16-bit kernels add in float32."""
_IN_FLOAT32 = {"bf16": False, "fp16": False, "fp8": None, "fp4": None, "fp8_param_gather": False}


@dataclasses.dataclass(frozen=True, eq=False)
class Version:
    name: str
    recipe: Recipe
    nproc: int | None = None
    commit: tuple[str, str] | None = None
    """A repository, and the copy of the commit that takes the place of its working tree."""

    def launch(self, run_dir: Path, order: Order, *, in_float32: bool = False) -> None:
        recipe, probe = self.recipe, dataclasses.asdict(order)
        flags = ["--digest-interval", "0", "--spot-check", "0"] * bool(order.folder)
        if self.commit:
            script = recipe.script if recipe.is_module else self._moved(os.path.abspath(recipe.script or ""))
            recipe = dataclasses.replace(recipe, script=script, flags=list(map(self._moved, recipe.flags)))
        with self._in_its_folder():
            layout = _IN_FLOAT32 if in_float32 else {}
            recipe.launch(run_dir, self.nproc, *flags, probe=probe, commit=self.commit, layout=layout)

    def _moved(self, word: str) -> str:
        """An argument that names a file means the commit's, if the repository has it, and else the same as before."""
        assert self.commit
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        is_a_path = os.path.isabs(value) or value.startswith(os.pardir + os.sep)
        return flag + equals + in_the_copy(os.path.abspath(value), *self.commit) if is_a_path else word

    @contextlib.contextmanager
    def _in_its_folder(self) -> Iterator[None]:
        folder = Path(in_the_copy(os.getcwd(), *self.commit) if self.commit else os.getcwd())
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(folder):
            yield


@dataclasses.dataclass(frozen=True)
class _Setting:
    dropout: bool
    in_float32: bool = False


class Baseline:
    """The first version. Each of its launches is made once, however many versions are compared with it."""

    def __init__(self, version: Version, folder: Path, steps: int) -> None:
        self._version, self._folder, self._steps = version, folder.absolute(), steps
        self._numbers = itertools.count(1)
        self._first, self._perturbed = (
            functools.cache(self._launch_first),
            functools.cache(self._launch_perturbed),
        )
        self._as_it_is = functools.cache(self._launch_as_it_is)

    def compare(self, other: Version) -> Verdict:
        """Raises `LaunchFailed`. Another layout or kernel draws other dropout masks, so dropout is then off."""
        mine = self._version
        setting = _Setting(dropout=(other.recipe.flags, other.nproc) == (mine.recipe.flags, mine.nproc))
        first, second = self._pair(other, setting)
        has_dropout = any(first.table("dropout").values())
        streams = [[facts["random"] for facts in each.ranks] for each in (first, second)]
        if has_dropout and setting.dropout and streams[0] != streams[1]:
            first, second = self._pair(other, setting := _Setting(dropout=False))
        verdict = None
        if errors.are_equal(first, second):
            verdict = self._as_they_are(other, is_one_layout=first.fact("layout") == second.fact("layout"))
            if verdict and verdict.verdict == IDENTICAL:
                return verdict
            judged = self._judged(setting, first, second)
        else:
            judged = self._settled(other, setting, first, second)
        if verdict and judged.verdict == ROUNDING:
            judged = dataclasses.replace(judged, verdict=None, summary=verdict.summary)
        return judged.noting(
            *["Dropout was off, and only its rates were compared."] * (has_dropout > setting.dropout)
        )

    def _as_they_are(self, other: Version, *, is_one_layout: bool) -> Verdict | None:
        """Only launches with no probe show that no bit differs. None if they differ as the probe would explain."""
        paths = self._as_it_is(self._version), self._launch_as_it_is(other)
        found = launches.compare(*paths)
        if found.identical:
            steps = len(found.steps)
            return Verdict(IDENTICAL, f"no bit differs in {count_of(steps, 'step')}.", steps)
        a, b = (next(iter(load_run(path).steps.values())) for path in paths)
        if is_one_layout and any(a.get(name) != b.get(name) for name in ("lm loss", "loss")):
            return Verdict(
                None,
                "the first losses differ, but not from the same weights and without dropout. So the change is in "
                "the initial weights, in dropout or in the reported loss.",
            )
        return None

    def _settled(self, other: Version, setting: _Setting, first: Sketches, second: Sketches) -> Verdict:
        """Rounding shrinks with the precision, and a bug does not. So all but a clear difference goes to fp32."""
        coarse = self._judged(setting, first, second)
        worst = max((each.score for each in coarse.errors), default=0)
        is_clear = coarse.verdict == DIFFERS and (coarse.error is None or worst > _CLEAR)
        if is_clear or first.epsilon <= errors.FLOAT32 or not first.fact("has_a_trainer"):
            return coarse
        setting = dataclasses.replace(setting, in_float32=True)
        try:
            first, second = self._pair(other, setting)
            if max(first.epsilon, second.epsilon) > errors.FLOAT32:
                return coarse.noting(
                    "The job keeps its precision when asked for fp32, so there was no second look."
                )
            if errors.are_equal(first, second):
                return coarse.noting("In fp32 the change does nothing.")
            return judgement.settle(coarse, self._judged(setting, first, second))
        except LaunchFailed:
            return coarse.noting("The job does not run in fp32, so there was no second look.")

    def _judged(self, setting: _Setting, first: Sketches, second: Sketches) -> Verdict:
        size = max(first.epsilon, second.epsilon, _FLOAT32_NOISE)
        verdict = judgement.judge(first, second, self._perturbed(setting, size), size)
        is_coarser = size > max(first.epsilon, _FLOAT32_NOISE)
        return verdict.noting(
            *["The second version has a lower precision, whose noise was used."] * is_coarser
        )

    def _pair(self, other: Version, setting: _Setting) -> tuple[Sketches, Sketches]:
        folder, first = self._first(setting)
        return first, self._probe(other, setting, first=str(folder))[1]

    def _launch_first(self, setting: _Setting) -> tuple[Path, Sketches]:
        folder, first = self._probe(self._version, setting)
        leave_facts(folder, first.ranks[0] | {"shapes": first.table("shapes")})
        return folder, first

    def _launch_perturbed(self, setting: _Setting, size: float) -> Sketches:
        return self._probe(self._version, setting, first=str(self._first(setting)[0]), noise=size)[1]

    def _launch_as_it_is(self, version: Version) -> Path:
        version.launch(run_dir := self._next(version, {"as it is": True}), Order(steps=self._steps))
        return run_dir

    def _probe(self, version: Version, setting: _Setting, **fields: Any) -> tuple[Path, Sketches]:
        run_dir = self._next(version, {"perturbed": fields.get("noise"), "in fp32": setting.in_float32})
        order = Order(steps=self._steps, folder=f"{run_dir}-sketches", dropout=setting.dropout, **fields)
        version.launch(run_dir, order, in_float32=setting.in_float32)
        found = Sketches.load(Path(order.folder))
        if not found.steps:
            raise InputError(
                f"{version.name} made no step that could be compared. It must call a torch module, and then step "
                "a torch or Megatron optimizer that it made before."
            )
        if version.commit and not any(facts.get("uses_the_commit") for facts in found.ranks):
            raise InputError(
                f"the job imports nothing from {version.commit[0]}, so its commits make no difference. Put it on "
                "PYTHONPATH or install it as editable, or name another --repo."
            )
        return Path(order.folder), found

    def _next(self, version: Version, how: Mapping[str, Any]) -> Path:
        number = next(self._numbers)
        about = ", ".join([version.name, *(name for name, value in how.items() if value)])
        print(f"Launch {number}: {about}", file=sys.stderr, flush=True)
        return launches.claim(self._folder, [f"launch-{number}"])[0]
