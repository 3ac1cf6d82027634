"""What the ranks do for each row of the table."""

import argparse
import contextlib
import dataclasses
import datetime
import functools
import traceback
import warnings

import torch
import torch.distributed as dist

import megatron_det
from megatron_det.compat import stack
from megatron_det.testing import STRESSORS, BitMismatch, assert_replays, record_native_sums

from .table import LAYOUTS, MODELS, Layout, depth


@dataclasses.dataclass
class Outcome:
    """One rank's findings for one row."""

    crash: str | None = None
    mismatch: str | None = None
    #: Whether other dropout masks give other bytes.
    sees_a_change: bool = False
    #: For the losses and each gradient, the distance from one rank's as a share of its norm.
    errors: dict[str, float] = dataclasses.field(default_factory=dict)
    native_sums: list[str] = dataclasses.field(default_factory=list)


def reference_key(row):
    return row[0], depth(MODELS[row[0]], LAYOUTS[row[1]])


def run_alone(keys):
    """The weights of each model, and its results without dropout, on one rank."""
    from .step import Step

    megatron_det.enable_deterministic_mode()
    groups, references = collection().deterministic, {}
    for name, layers in keys:
        try:
            with fusions_of(MODELS[name]):
                step = Step(MODELS[name], Layout(), layers, groups)
                result = step(training=False)
            references[name, layers] = (
                step.weights,
                result["losses"].cpu(),
                step.unsharded(result["gradients"]),
            )
        except Exception:
            references[name, layers] = traceback.format_exc()
    return references


def run_rows(rows, references):
    warnings.simplefilter("ignore")  # pages of them, for each model that Megatron builds
    outcomes = {}
    for row in rows:
        try:
            if isinstance(reference := references[reference_key(row)], str):
                raise RuntimeError(f"On one rank: {reference}")
            with fusions_of(MODELS[row[0]]):
                outcomes[row] = examine(make_step(row, reference[0]), *reference[1:])
        except Exception:
            outcomes[row] = Outcome(crash=traceback.format_exc())
        dist.all_reduce(crashes := torch.tensor(int(bool(outcomes[row].crash)), device=stack.device()))
        if crashes:  # messages may be left in the groups
            collection.cache_clear()
    return outcomes


def fusions_of(model):
    compiles = model.compiled or not stack.gpu_in_use()
    return contextlib.nullcontext() if compiles else torch.compiler.set_stance("force_eager")


@functools.cache
def collection(**sizes):
    timeout = datetime.timedelta(seconds=90)
    return megatron_det.ProcessGroupCollection.from_layout(**sizes, deterministic=True, timeout=timeout)


def make_step(row, weights):
    from .step import Step

    model, layout, fixed_order = MODELS[row[0]], LAYOUTS[row[1]], row[2] == "fixed-order"
    groups = collection(tp=layout.tp, pp=layout.pp, vpp=layout.vpp, ep=layout.ep, etp=layout.etp)
    groups = groups.deterministic if fixed_order else groups
    groups.make_current()
    step = Step(model, layout, depth(model, layout), groups, weights)
    # What is tested here must be what the rules accept.
    flags = argparse.Namespace(deterministic_collectives=fixed_order)
    megatron_det.enable_deterministic_mode(flags, step.config, step.chunks[0].ddp_config)
    return step


def in_the_last_run(stressor):
    return lambda run: stressor(1) if run == 2 else contextlib.nullcontext()


def examine(step, losses, gradients):
    outcome = Outcome()
    with record_native_sums() as sums:
        plain = step(training=False)
    outcome.native_sums = sorted({each.site for each in sums})
    for name, gradient in step.unsharded(plain["gradients"]).items():
        outcome.errors[name] = distance(gradient, step.own_slice(name, gradients[name]), gradients[name])
    if plain["losses"] is not None:
        outcome.errors["losses"] = distance(plain["losses"].cpu(), step.own_samples(losses), losses)

    # Also the warm-up: a compiler that meets a second shape replaces the kernel for the first.
    other = step()["gradients"]
    try:
        first = assert_replays(
            (lambda: (step(), step())) if step.model.stateful else (lambda: (step(),)),
            runs=3,
            stressors=map(in_the_last_run, STRESSORS),
            reset=step.build if step.model.stateful else None,
        )
    except BitMismatch as mismatch:
        outcome.mismatch = str(mismatch)
    else:
        last = f"output[{int(step.model.stateful)}]['gradients']"
        outcome.sees_a_change = any(
            not torch.equal(other[name], first[f"{last}[{name!r}]"]) for name in other
        )
    return outcome


def distance(found, expected, whole):
    return float((found - expected).norm() / whole.norm().clamp(min=1e-6))
