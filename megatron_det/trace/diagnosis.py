"""Comparing two runs' traces."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from megatron_det.guarantee import Guarantee
from megatron_det.records.compare import Comparison, line_differences
from megatron_det.records.metrics import AUX_STATE, FINAL_DIGESTS, is_evaluation
from megatron_det.records.steps import describe_steps
from megatron_det.text import name_ranks
from megatron_det.trace import spread
from megatron_det.trace.format import Vocabulary
from megatron_det.trace.matching import Columns, Match, Side, match
from megatron_det.trace.operator_search import with_operator
from megatron_det.trace.origin import Context, Origin, explain
from megatron_det.trace.reader import LaunchTrace, RankTrace, RunTrace
from megatron_det.trace.search import first_differences


class Diagnosis:
    """Reads both traces step by step, up to the origin. Memory is that of one step."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison, vocabulary = comparison, Vocabulary()
        self._a, self._b = RunTrace(comparison.a, vocabulary), RunTrace(comparison.b, vocabulary)
        self._columns = Columns(vocabulary.labels)
        self.notes = list(dict.fromkeys(self._a.notes + self._b.notes))
        self._same_layout: dict[tuple[LaunchTrace, LaunchTrace], bool | None] = {}
        self.steps = [step for step in comparison.steps if self._is_comparable(step)]
        """The steps that both runs traced."""
        self.origin = self._find_origin()

        first = comparison.first
        if first and first.metric in FINAL_DIGESTS:  # it comes after every step
            first = None
        if not self.steps and not self._same_layout and not self.notes:
            self.notes.append("The runs traced no step in common. Give both the same --trace-steps.")
        elif first and is_evaluation(first.metric) and not (self.origin and self.origin.step <= first.step):
            self.notes.append(
                f"Nothing differs before {first.metric} at step {first.step}, so the difference begins in the "
                "evaluation: check its data, its order and its random numbers."
            )
        elif (
            first
            and self.steps
            and first.step not in self.steps
            and not (self.origin and self.origin.step < first.step)
        ):
            self.notes.append(
                f"The records first differ at step {first.step}, which was not traced. Rerun both with "
                f"--trace-steps {first.step}."
            )
        elif first and self.steps and (not self.origin or self.origin.step > first.step):
            source = (
                "what a trace does not hold: a buffer, a module's _extra_state, a step counter or the loss scale"
                if first.metric == AUX_STATE
                else "outside the model: the loss function, the sum of a metric over ranks, or a rank that was "
                "not traced"
            )
            self.notes.append(
                f"No traced tensor differs at step {first.step}, so {first.metric} takes its difference from "
                f"{source}."
            )

    def spread(self, max_rows: int = 200, max_columns: int = 200) -> spread.Spread:
        origin = (self.origin.module, self.origin.step) if self.origin else None
        matches = self._matches(skip_equal=False)
        return spread.measure(matches, self.steps, self._columns, origin, max_rows, max_columns)

    def to_json(self) -> dict[str, Any]:
        first, last = (self.steps[0], self.steps[-1]) if self.steps else (None, None)
        return {"steps": {"first": first, "last": last, "count": len(self.steps)}, "notes": self.notes}

    def lines(self) -> list[str]:
        if self.origin:
            return [*self.origin.lines(), *self.notes]
        return [f"The traces agree over {describe_steps(self.steps)}."] * bool(self.steps) + self.notes

    def _is_comparable(self, step: int) -> bool:
        if step not in self._a.steps or step not in self._b.steps:
            return False
        launches = self._a.steps[step], self._b.steps[step]
        if launches not in self._same_layout:
            self._same_layout[launches] = self._relate(*launches, step)
        return self._same_layout[launches] is not None and all(self._files(step))

    def _relate(self, a: LaunchTrace, b: LaunchTrace, step: int) -> bool | None:
        """Whether the launches have one layout. None if their tensors do not correspond."""
        launches = [trace.run.launch_at(step) for trace in (self._a, self._b)]
        if _is_on_cpu(launches[0]) != _is_on_cpu(launches[1]):
            self.notes.append("One run is on a CPU and one on a GPU, so the traces were not compared.")
            return None
        places = [{file.rank: file.place for file in launch.files if file.frames} for launch in (a, b)]
        common = places[0].keys() & places[1].keys()
        if a.size == b.size and common and all(places[0][rank] == places[1][rank] for rank in common):
            if alone := places[0].keys() ^ places[1].keys():
                self.notes.append(f"Not compared: the trace of {name_ranks(alone)}, which only one run has.")
            return True
        every = [place for each in places for place in each.values()]
        if not all(every):
            note = (
                "The runs traced other ranks, or had another number of them, so the traces were not compared."
            )
        elif len({tuple(place[axis][1] for axis in ("tp", "cp", "ep")) for place in every}) > 1:
            note = "The runs have other TP, CP or EP sizes, so their tensors do not correspond and were not compared."
        else:
            if any(launch.get("guarantee") != Guarantee.LAYOUT.label for launch in launches):
                self.notes.append("The layouts differ. Only --layout-invariant promises the same bits then.")
            return False
        self.notes.append(note)
        return None

    def _files(self, step: int) -> list[list[RankTrace]]:
        launches = self._a.steps[step], self._b.steps[step]
        files = [[file for file in launch.files if step in file.frames] for launch in launches]
        if not self._same_layout[launches]:
            return files
        common = {file.rank for file in files[0]} & {file.rank for file in files[1]}
        return [[file for file in each if file.rank in common] for each in files]

    def _matches(self, *, skip_equal: bool) -> Iterator[Match]:
        for step in self.steps:
            launches, files = (self._a.steps[step], self._b.steps[step]), self._files(step)
            same_layout = bool(self._same_layout[launches])
            a, b = (Side(each, [file.events(step) for file in each], self._columns) for each in files)
            fields = ("bounds", "label", "microbatch", "digest")
            if (
                skip_equal
                and same_layout
                and all(np.array_equal(getattr(a, f), getattr(b, f)) for f in fields)
            ):
                continue
            complete = all(len(each) == launch.size for each, launch in zip(files, launches, strict=True))
            yield match(step, a, b, same_layout=same_layout, complete=complete)

    def _find_origin(self) -> Origin | None:
        runs = self._comparison.a, self._comparison.b
        for found in self._matches(skip_equal=True):
            if findings := first_differences(found):
                step, launch = found.step, runs[1].launch_at(found.step)
                context = Context(
                    ranks=max(trace.steps[step].size for trace in (self._a, self._b)),
                    follows_an_equal_step=step - 1 in self.steps,
                    metrics=[
                        each.metric for each in line_differences(step, *(run.steps[step] for run in runs))
                    ],
                    guarantee=str(launch.get("guarantee")),
                    on_cpu=_is_on_cpu(launch),
                )
                return with_operator(explain(found, findings, context), found, findings[0])
        return None


def _is_on_cpu(launch: dict[str, Any]) -> bool:
    return (launch.get("platform") or {}).get("device") == "cpu"
