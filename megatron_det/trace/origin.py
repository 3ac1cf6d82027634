"""Saying what a first difference means: whose work it was, what kind of cause that is, and what to try."""

import dataclasses
import re
from typing import Any

import numpy as np

from megatron_det.guarantee import Guarantee
from megatron_det.trace.format import GENERATORS, Kind, Label
from megatron_det.trace.matching import UNPAIRED, Match, Side
from megatron_det.trace.search import Finding, Route

_TITLES = {
    "data": "different data",
    "weights": "different weights or optimizer state",
    "random": "different random numbers",
    "kernel": "a kernel",
    "collective": "a collective",
    "optimizer": "the optimizer",
    "control-flow": "different control flow",
    "untraced": "something that was not traced",
}
_ADVICE = {
    "data": "Check the sampler's seed, the data loader's workers, and the sample count that a checkpoint restores.",
    "weights": "Check the seed of initialisation, and that both runs load the same checkpoint, with its optimizer.",
    "random": "Seed every generator on every rank, restore each rank's own on resume, and draw from them nowhere else.",
    "kernel": "Repeat the module alone with megatron_det.testing.assert_replays. If it repeats there, and only "
    "this rank ever differs, suspect the device.",
    "collective": "Pass --deterministic-collectives: a native sum's order follows bucket size, overlap and topology.",
    "optimizer": "Compare the learning rate, loss scale and step count, and try the optimizer's unfused form.",
    "control-flow": "Look for a branch on time, memory, an unseeded generator or the order of a set, or for another "
    "model or number of microbatches.",
    "untraced": "Trace every rank. Then check the code around the model.",
}
_PHASES = {
    Kind.START: "weights",
    Kind.DATA: "data",
    Kind.LOCAL_GRADIENT: "gradient",
    Kind.REDUCED_GRADIENT: "collective",
    Kind.END: "optimizer",
}
_ENTRY = (Kind.CALL, Kind.DATA, Kind.INPUT)
_OUTSIDE_CALLS = (Kind.HOOKED_GRADIENT, Kind.LOCAL_GRADIENT)
_BACKWARD = re.compile("back|bwd|grad", re.IGNORECASE)
_LISTED = 3


@dataclasses.dataclass(frozen=True)
class Origin:
    """The earliest event whose inputs were equal and whose outputs were not."""

    step: int
    rank: int
    """In the second run."""
    module: str
    """The global name. The whole model's is empty."""
    phase: str
    microbatch: int | None
    cause: str
    summary: str
    evidence: list[str]
    advice: list[str]
    kernels: list[dict[str, str]] = dataclasses.field(default_factory=list)
    """The manifest's entries for the operator, or until that is known, for the module."""
    operator: str | None = None
    """For a kernel outside torch's dispatcher, the function that called it."""
    location: str | None = None
    apart: dict[str, Any] | None = None
    """How far apart the operator's outputs are."""
    target: str | None = None
    """The value for --trace-operators and --capture. None if the cause is not inside a module's call."""

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def lines(self) -> list[str]:
        microbatch = "" if self.microbatch is None else f", microbatch {self.microbatch}"
        operator = f"  Operator: {self.operator}{f', at {self.location}' if self.location else ''}"
        return [
            f"Origin: step {self.step}, rank {self.rank}, {_name(self.module)}, {self.phase}{microbatch}.",
            f"  Cause: {_TITLES[self.cause]}. {self.summary}",
            *([operator] if self.operator else []),
            *(f"  {line}" for line in self.evidence),
            *(f"  Try: {line}" for line in self.advice),
        ]

    def __str__(self) -> str:
        return "\n".join(self.lines())


@dataclasses.dataclass(frozen=True)
class Context:
    """What the run records say about the step."""

    ranks: int
    follows_an_equal_step: bool
    metrics: list[str]
    """Those that differ."""
    guarantee: str
    on_cpu: bool

    def has(self, level: Guarantee) -> bool:
        return any(each.label == self.guarantee and each >= level for each in Guarantee)


@dataclasses.dataclass(frozen=True)
class _Reading:
    module: str
    cause: str
    summary: str
    advice: str = ""
    """In place of the cause's usual advice."""
    phase: str = ""
    """In place of the event's own."""


def explain(found: Match, findings: list[Finding], context: Context) -> Origin:
    first, label = findings[0], findings[0].label
    if label.kind in (Kind.START, Kind.LOCAL_GRADIENT, Kind.REDUCED_GRADIENT, Kind.END):
        reading = _read_state(label, found, context)
    elif first.route.arrived:
        reading = _read_arrival(first, found, context)
    elif label.kind >= Kind.LOSS_GRADIENT:
        reading = _read_backward(first, found)
    else:
        reading = _read_forward(first, found)

    evidence, advice, kernels = [], [reading.advice or _ADVICE[reading.cause]], []
    if label.recomputed and label.kind < Kind.LOSS_GRADIENT:
        evidence.append("This was the recomputation during backward. The first forward pass was equal.")
    if first.route == Route.CONTRIBUTED and first.collective:
        evidence.append(f"It differed before it entered {_collective(first.collective)}.")
    if arrivals := [each for each in findings[1:] if each.route.arrived and len(each.place) > 1]:
        by = (
            _collective(c)
            if (c := arrivals[0].collective) and arrivals[0].route == Route.COLLECTIVE
            else "a pipeline send"
        )
        evidence.append(f"Rank {arrivals[0].rank} received a difference through {by}.")
    if len(findings) > 1:
        evidence.append(
            f"By the end of the step, {len(findings)} of {len(found.b.files)} traced ranks differ."
        )
    if not found.complete:
        evidence.append("Not every rank was traced, so it may have begun on another.")
    if reading.cause == "kernel":
        if not context.has(Guarantee.MODE):
            advice.insert(0, "Pass --deterministic-mode.")
        same_place = [
            each.rank for each in findings[1:] if each.place == first.place and each.route == Route.LOCAL
        ]
        if same_place and len(first.place) > 1:
            evidence.append(f"Rank {same_place[0]} first differs at the same point.")
            if not context.has(Guarantee.COLLECTIVES):
                advice.insert(
                    0, "If this module communicates, rerun with --deterministic-collectives to see inside."
                )
        kernels = _manifest_entries(reading.module, first, context)
        evidence += [
            f"In the manifest for this class: {k['id']}, {k['status']}. {k['remark']}".strip()
            for k in kernels[:_LISTED]
        ]

    phase = _PHASES.get(Kind(label.kind), "backward" if label.kind >= Kind.LOSS_GRADIENT else "forward")
    where = (
        found.step,
        first.rank,
        reading.module,
        reading.phase or phase,
        first.side.global_microbatch(first.index),
    )
    is_in_a_call = reading.cause in ("kernel", "random") and label.kind not in _OUTSIDE_CALLS
    target = f"{found.step}:{reading.module}" if is_in_a_call else None
    return Origin(*where, reading.cause, reading.summary, evidence, advice, kernels, target=target)


def _read_state(label: Label, found: Match, context: Context) -> _Reading:
    module, name = label.module, ".".join(filter(None, (label.module, label.item)))
    if label.kind == Kind.START and context.follows_an_equal_step:
        advice = (
            "Check what runs between steps, such as evaluation and callbacks. Otherwise suspect the memory."
        )
        return _Reading(module, "weights", f"{name} changed between this step and the one before.", advice)
    if label.kind == Kind.START:
        return _Reading(module, "weights", f"{name} differs before the step computes anything.")
    if label.kind == Kind.LOCAL_GRADIENT:
        advice = "Check what writes to main_grad besides DDP's own hook. Otherwise suspect the device."
        return _Reading(
            module, "kernel", f"Each microbatch's gradient of {name} is equal; their sum is not.", advice
        )
    if label.kind == Kind.REDUCED_GRADIENT:
        summary = f"The gradient of {name} is equal on every traced rank before the reduction, and not after."
        if context.ranks > 1:
            return _across_ranks(module, summary, found, context)
        summary = f"The gradient of {name} is equal after backward, and not when the optimizer reads it."
        return _Reading(module, "untraced", summary, "Check gradient clipping and scaling.", "gradient")
    if "grad-norm" in context.metrics and context.ranks > 1 and found.complete:
        return _Reading(
            module,
            "collective",
            f"The gradients are equal, but their norm is not, so clipping gave {name} another update.",
            "The norm is summed over shards. Keep the bucket size and sharding fixed, or pass --layout-invariant.",
            "collective",
        )
    return _Reading(module, "optimizer", f"{name} differs after an update from equal weights and gradients.")


def _across_ranks(module: str, summary: str, found: Match, context: Context) -> _Reading:
    if not found.complete:
        return _Reading(module, "untraced", summary, "Rerun without --trace-ranks.", "collective")
    advice = (
        "The order of sums is fixed, so check hooks on the communication, and then the links and devices."
    )
    return _Reading(module, "collective", summary, advice * context.has(Guarantee.COLLECTIVES), "collective")


def _read_arrival(first: Finding, found: Match, context: Context) -> _Reading:
    """Nothing differs on any traced rank before it arrives here."""
    label = first.label
    if first.route == Route.COLLECTIVE and first.collective:
        summary = (
            f"The result of {_collective(first.collective)} differs, from equal inputs on every traced rank."
        )
        module = (
            _caller(label.module, first.side)
            if label.kind in (Kind.INPUT, Kind.OUTPUT_GRADIENT)
            else label.module
        )
        return _across_ranks(module, summary, found, context)
    summary = "It received other bits than any traced stage sent."
    reading = _across_ranks(label.module, summary, found, context)
    advice = "Check that the schedule waits for each transfer before it reuses the buffer, and then the link."
    return dataclasses.replace(reading, advice=advice) if found.complete else reading


def _read_forward(first: Finding, found: Match) -> _Reading:
    label, side = first.label, first.side
    if label.kind == Kind.CALL:
        run = "first" if side is found.a else "second"
        return _Reading(label.module, "control-flow", f"Only the {run} run calls {_name(label.module)} here.")
    if label.kind == Kind.DATA:
        return _Reading(label.module, "data", f"The argument {label.item} of {_name(label.module)} differs.")
    if label.kind == Kind.INPUT:
        module = _caller(label.module, side)
        summary = f"Its own code, between its submodules, passes {label.module} another {label.item}."
    else:
        module, kind = label.module, label.type.rpartition(".")[2]
        summary = f"{kind} got equal inputs and weights, and its {label.item} differs."

    events = (found.a, int(side.partner[first.index])), (side, first.index)
    before = [(each, _previous_moment(each, index)) for each, index in events]
    checksums, earlier = ([int(each.random[index]) for each, index in pair] for pair in (events, before))
    drawn = (checksums[0] ^ earlier[0]) | (checksums[1] ^ earlier[1])
    for slot, generator in enumerate(GENERATORS):
        if (drawn >> 16 * slot) & 0xFFFF and ((checksums[0] ^ checksums[1]) >> 16 * slot) & 0xFFFF:
            return _Reading(module, "random", f"{summary} It drew from {generator}, whose state differs.")
    drops = all(each.digest[i] != each.digest[j] for (each, i), (_, j) in zip(events, before, strict=True))
    if (
        label.kind == Kind.OUTPUT
        and "dropout" in label.type.rpartition(".")[2].lower()
        and drops
        and not drawn
    ):
        return _Reading(module, "random", f"{summary} It draws from a generator of its own.")
    return _Reading(module, "kernel", summary)


def _previous_moment(side: Side, index: int) -> int:
    """The last forward event before this entry to, or exit from, a module."""
    label, start = side.label_of(index), side.span(side.file_number(index)).start
    for earlier in range(index - 1, start - 1, -1):
        other = side.label_of(earlier)
        same_moment = other.module == label.module and (other.kind in _ENTRY) == (label.kind in _ENTRY)
        if Kind.CALL <= other.kind <= Kind.OUTPUT and not same_moment:
            return earlier
    return index


def _read_backward(first: Finding, found: Match) -> _Reading:
    label, side = first.label, first.side
    module = label.module
    if label.kind == Kind.LOSS_GRADIENT:
        advice = "Check the labels, the loss mask, the loss function and the loss scale."
        return _Reading(
            module, "untraced", "The model's output is equal, but the loss's gradient is not.", advice
        )
    if label.kind == Kind.HOOKED_GRADIENT:
        alone = side.partner[first.index] == UNPAIRED
        how = f"in the {'first' if side is found.a else 'second'} run only" if alone else "to other bits"
        advice = "Look for register_hook in this module and in its forward hooks."
        return _Reading(module, "kernel", f"A tensor hook of this module changes a gradient, {how}.", advice)
    if label.kind == Kind.PARAMETER_GRADIENT:
        return _Reading(
            module, "kernel", f"From equal activations and gradients, that of its {label.item} differs."
        )
    if label.kind == Kind.OUTPUT_GRADIENT:
        summary = f"The backward of its own code gives the {label.item} of {module} another gradient."
        return _Reading(_caller(module, side), "kernel", summary)

    # The gradient of a tensor is the sum over all the modules that took it.
    takers, index, stop = [], first.index, side.span(side.file_number(first.index)).stop
    while index < stop and side.digest[index] == side.digest[first.index]:
        if (each := side.label_of(index)).kind == Kind.INPUT_GRADIENT and not is_inside(module, each.module):
            takers.append(each.module)
        index += 1
    if not takers:
        return _Reading(
            module, "kernel", f"Its output's gradient is equal, and that of its {label.item} is not."
        )
    parent = module
    while not all(is_inside(taker, parent) for taker in takers):
        parent = _caller(parent, side)
    return _Reading(
        parent, "kernel", f"The gradient of a tensor that {module} and {takers[0]} both take differs."
    )


def is_inside(module: str, outer: str) -> bool:
    return not outer or f"{module}.".startswith(f"{outer}.")


def _caller(module: str, side: Side) -> str:
    """The nearest module around it that is ever called. A ModuleList is not."""
    called = {label.module for label in side.columns.labels if label.kind == Kind.CALL}
    while (module := module.rpartition(".")[0]) and module not in called:
        pass
    return module


def _manifest_entries(module: str, first: Finding, context: Context) -> list[dict[str, str]]:
    """The manifest's kernels that the module's class can have run, on this device and in this direction."""
    from megatron_det.kernels import manifest

    side = first.side
    numbers = np.unique(side.label)
    labels = (side.columns.labels[number] for number in numbers[side.columns.kind[numbers] == Kind.CALL])
    kind = next((label.type for label in labels if label.module == module), "")
    if not kind or first.label.kind == Kind.HOOKED_GRADIENT:
        return []
    return [
        manifest.summary(entry)
        for entry in manifest.lookup(kind)
        if not (context.on_cpu and "CPU" not in entry.needs)
        and not (first.label.kind < Kind.LOSS_GRADIENT and _BACKWARD.search(entry.name))
    ]


def _collective(label: Label) -> str:
    return f"the {label.item} of {label.module.rpartition(' #')[0]}"


def _name(module: str) -> str:
    return module or "the model"
