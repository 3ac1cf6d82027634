"""From three launches' sketches to a verdict. Nothing here imports torch."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from megatron_det.rounding import errors as measuring
from megatron_det.rounding.errors import Error
from megatron_det.rounding.events import BACKWARD, FORWARD, Key, Kind, Sketches
from megatron_det.rounding.verdict import DIFFERS, ROUNDING, Verdict, share
from megatron_det.text import count_of
from megatron_det.trace.origin import Origin

TOO_COARSE = 0.25
"""A comparison that would miss an error of this size says nothing."""
_GROSS_DISTANCE, _GROSS_SCORE = 0.3, 1000
_SAMPLING = 6
"""Standard deviations, for the norms of two draws of one distribution."""
_BFLOAT16 = 2.0**-7
_MOST = 0.9
_LISTED = 4
_ACTIVATIONS = (Kind.DATA, *FORWARD, *BACKWARD)


def judge(first: Sketches, second: Sketches, perturbed: Sketches, size: float) -> Verdict:
    """`size` is that of the perturbation."""
    measured = list(measuring.measure(first, second, perturbed, size))
    notes = list(_notes(first, second, measured))
    if _is_reordered(first, second, measured):
        measured = [each for each in measured if each.key.kind not in _ACTIVATIONS]
        notes.append("The ranks take the same samples in another order, so only parameters were compared.")
    is_handed_over = not first.fact("is_loaded")
    measured = [
        each
        for each in measured
        if not (is_handed_over and _is_another_draw(each, first.events[each.key].count))
    ]
    errors = _without_those_undone(measured)
    left_out = _left_out(first, second, errors)
    if left_out:
        notes.append(f"Left out, since the versions' tensors do not correspond there: {_listed(left_out)}.")
    found = Verdict(None, "", first.steps, notes=notes, left_out=left_out, errors=errors)
    if origin := _other_settings(first, second):
        return dataclasses.replace(found, verdict=DIFFERS, summary=origin.summary, origin=origin)
    factors = measuring.loss_factors(first, second) if first.fact("layout") == second.fact("layout") else {}
    if beyond := [each for each in errors if each.score > 1]:
        origin, error = _origin(beyond, errors, factors)
        return dataclasses.replace(found, verdict=DIFFERS, summary=origin.summary, origin=origin, error=error)
    if abs((factor := factors.get(1, 1)) - 1) > 0.05:
        found = found.noting(
            f"The loss's gradient is {factor:.4g} times the first version's, and the parameters' are not."
        )
    return _within_rounding(found, first)


def settle(coarse: Verdict, fine: Verdict) -> Verdict:
    """Of the verdicts in the job's own precision and in fp32, the one that stands."""
    if fine.verdict is None:
        return coarse
    if fine.verdict == DIFFERS and coarse.verdict == ROUNDING and (error := fine.error):
        apart = error.apart
        if (
            _BFLOAT16 / 8 < apart.distance < _BFLOAT16
            and apart.norm < apart.distance / 4
            and apart.rows < 2 * apart.distance
        ):
            return coarse.noting(
                f"In fp32, {describe(error.key)} is off by {share(apart.distance)}, as a cast to 16 bits would make it."
            )
    limit = f" In the job's own precision, the limit is {share(coarse.smallest_seen or 0)}."
    is_of_use = fine.verdict == ROUNDING and coarse.smallest_seen
    return dataclasses.replace(fine, coarse=coarse).noting(
        "This was settled in fp32." + limit * bool(is_of_use)
    )


def _within_rounding(found: Verdict, first: Sketches) -> Verdict:
    gradients = [each for each in found.errors if each.key.kind == Kind.GRADIENT]
    if 2 * len(gradients) <= sum(key.kind == Kind.GRADIENT for key in first.events):
        is_finite = all(np.isfinite(each.sums).all() for each in first.events.values())
        why = "they have other names and shapes" if is_finite else "they are not finite. Lower the loss scale"
        return dataclasses.replace(found, summary=f"most gradients could not be compared: {why}.")
    passes = [each for each in found.errors if each.key.kind in (*FORWARD, *BACKWARD)] or gradients
    seen = max(float(np.quantile([each.smallest_seen for each in its], 0.9)) for its in (gradients, passes))
    found = dataclasses.replace(
        found, smallest_seen=seen, error=max(found.errors, key=lambda each: each.score)
    )
    if seen > TOO_COARSE:
        return dataclasses.replace(
            found,
            summary=f"the job's own noise would hide an error of {share(seen)}. Seed its data and its random "
            "numbers, or compare in a higher precision or with fewer layers.",
        )
    return dataclasses.replace(
        found,
        verdict=ROUNDING,
        summary=f"{count_of(len(found.errors), 'tensor')} of {count_of(found.steps, 'step')} are within the noise. "
        f"An error of {share(seen)} would have been seen in nine of ten.",
    )


def _is_another_draw(error: Error, count: float) -> bool:
    """Initial weights count only if they come from another distribution."""
    least = measuring.LIMITS["distance"] * error.noise.distance
    is_plausible = error.apart.norm <= _SAMPLING / math.sqrt(count) or error.apart.distance <= least
    return error.key.kind == Kind.WEIGHTS and is_plausible


def _is_reordered(first: Sketches, second: Sketches, errors: Sequence[Error]) -> bool:
    data = [each for each in errors if each.key.kind == Kind.DATA]
    has_moved = first.fact("layout") != second.fact("layout") and any(each.score > 1 for each in data)
    return has_moved and all(each.apart.norm < 1e-9 for each in data)


def _without_those_undone(errors: Sequence[Error]) -> list[Error]:
    """Work that has moved from one module to the next changes what passes between them grossly, and nothing else."""
    is_beyond = {each.key: each.score > 1 for each in errors}
    has_an_effect = any(beyond for key, beyond in is_beyond.items() if key.kind == Kind.GRADIENT)

    def is_undone(error: Error) -> bool:
        step, kind, module, _ = error.key
        if kind not in _ACTIVATIONS or not (
            error.apart.distance > _GROSS_DISTANCE or error.score > _GROSS_SCORE
        ):
            return False
        if error.apart.distance == math.inf:
            return False
        parts = module.split(".")
        outer = (".".join(parts[:end]) for end in range(len(parts)) if module)
        result = (Kind.INPUT_GRADIENT, "input") if kind in BACKWARD else (Kind.OUTPUT, "output")
        results = [
            is_beyond[key] for name in outer if (key := Key(step, result[0], name, result[1])) in is_beyond
        ]
        return not has_an_effect or results[-1:] == [False]

    return [each for each in errors if not is_undone(each)]


def _left_out(first: Sketches, second: Sketches, errors: Sequence[Error]) -> list[str]:
    """Modules of whose outputs none was compared or one was dropped, and such parameters."""
    compared = {each.key for each in errors}
    names: dict[str, None] = {}
    with_an_output = {key.module for key in compared if key.kind == Kind.OUTPUT}
    for key in (*first.events, *second.events):
        if key not in compared and key.kind == Kind.GRADIENT:
            names[f"{key.module}.{key.item}".lstrip(".")] = None
        elif key not in compared and key.kind == Kind.OUTPUT and key.module not in with_an_output:
            names[key.module or "the model's output"] = None
    return list(names)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_LISTED]) + f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)


def _notes(first: Sketches, second: Sketches, errors: Sequence[Error]) -> Iterator[str]:
    if renamed := second.table("renamed"):
        pairs = [f"{old} as {new}" for new, old in renamed.items()]
        yield f"Parameters were matched by shape and likeness of name: {_listed(pairs)}."
    if not first.fact("is_loaded") and any(
        each.key.kind == Kind.WEIGHTS and each.score > 1 for each in errors
    ):
        yield "The second version draws other initial weights, and was given the first's."


def _at(step: int, module: str, phase: str, cause: str, *evidence: str) -> Origin:
    summary = f"step {step}, {module or 'the whole model'}, {phase}."
    return Origin(step, 0, module, phase, None, cause, summary, list(evidence), [])


def _other_settings(first: Sketches, second: Sketches) -> Origin | None:
    """What no tensor that both have can show."""
    shapes, rates = second.table("shapes"), second.table("dropout")
    for name, shape in first.table("shapes").items():
        if shapes.get(name, shape) != shape:
            return _at(
                1,
                name.rpartition(".")[0],
                "weights",
                "weights",
                f"{name} had shape {shape}, and has {shapes[name]}.",
            )
    for name, rate in sorted(first.table("dropout").items(), key=lambda pair: pair[0].startswith("config.")):
        if rates.get(name, rate) != rate:
            module = "" if name.startswith("config.") else name.rpartition(".")[0]
            return _at(1, module, "forward", "random", f"{name} was {rate}, and is {rates[name]}.")
    for a, b, lacks in (
        (first, second, "gets no gradient any more"),
        (second, first, "had no gradient before"),
    ):
        for key in a.events:
            is_there = key.kind == Kind.GRADIENT and Key(1, Kind.WEIGHTS, key.module, key.item) in b.events
            if is_there and key not in b.events and key.step <= b.steps and a.events[key].norm:
                return _at(key.step, key.module, "gradient", "control-flow", f"Its {key.item} {lacks}.")
    if first.steps != second.steps:
        made = f"The first version made {count_of(first.steps, 'step')}, and the second {second.steps}."
        return _at(min(first.steps, second.steps) + 1, "", "optimizer", "control-flow", made)
    return None


def _origin(
    beyond: Sequence[Error], errors: Sequence[Error], factors: dict[int, float]
) -> tuple[Origin, Error]:
    """`factors` are those of the loss's gradient, if no change of layout explains them."""
    error = beyond[0]
    step, kind = error.key[:2]
    last = next((each for each in errors if each.key[:2] == (step, Kind.GRADIENT)), error)  # next to the loss
    if kind in (*BACKWARD, Kind.GRADIENT) and last.is_a_scale_error and _is_near(factors.get(step, 1), last):
        hint = "The loss's own gradient has that factor, so look at the loss."
        return _at(step, "", "backward", "kernel", *_evidence(last), hint), last
    module, evidence = error.source, _evidence(error)
    if kind in (Kind.GRADIENT, Kind.UPDATE, Kind.WEIGHTS):
        peers = [each for each in errors if each.key[:2] == (step, kind)]
        wrong, modules = {each.source for each in peers if each.score > 1}, {each.source for each in peers}
        is_common = (
            error.is_a_scale_error and np.mean([_is_near(each.apart.scale, error) for each in peers]) > _MOST
        )
        if len(modules) > 1 and (is_common or len(wrong) > _MOST * len(modules)):
            module = ""
        evidence.append(f"Parameters of {len(wrong)} of {count_of(len(modules), 'module')} differ there.")
    cause = {Kind.WEIGHTS: "weights", Kind.DATA: "data", Kind.UPDATE: "optimizer"}.get(kind, "kernel")
    return _at(step, module, kind.phase, cause, *evidence), error


def _is_near(scale: float, error: Error) -> bool:
    return abs(scale - error.apart.scale) < abs(error.apart.scale - 1) / 2


def _evidence(error: Error) -> list[str]:
    what, apart, noise = "T" + describe(error.key)[1:], error.apart, error.noise
    if apart.distance == math.inf:
        return [f"{what} is not finite."]
    size = f"{what} is off by {share(apart.distance)}, and its noise is {share(noise.distance)}."
    if error.is_a_scale_error:
        digits = max(3, 2 - math.floor(math.log10(abs(apart.scale - 1))))
        return [
            size,
            f"It looks like a scale error: it is {apart.scale:.{digits + 1}g} times the first version's.",
        ]
    if error.ratios["rows"] > 1.5 * error.ratios["distance"]:
        return [size, "It is not a scale error. Much of it is in a few rows."]
    return [size, "It is not a scale error."]


def describe(key: Key) -> str:
    """The tensor, as in "the gradient of the input of decoder"."""
    name = key.module or "the model"
    if key.kind in (Kind.DATA, *FORWARD):
        return f"the {key.item} of {name}"
    if key.kind in BACKWARD:
        return f"the gradient of the {key.item} of {name}"
    what = {Kind.WEIGHTS: "the initial", Kind.GRADIENT: "the gradient of", Kind.UPDATE: "the updated"}
    return f"{what.get(key.kind, 'the logged')} {f'{key.module}.{key.item}'.lstrip('.')}"
