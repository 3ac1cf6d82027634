"""From our flags and a trainer's settings to the job that will run. Nothing here imports torch."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from megatron_det import determinism
from megatron_det.checkpoints import metadata_file
from megatron_det.compat import stack
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.invariance import jobs
from megatron_det.records.arguments import is_incidental
from megatron_det.rules import fields
from megatron_det.rules.job import Job
from megatron_det.runtime import interruption, outputs, switches
from megatron_det.runtime.flags import split_flags
from megatron_det.runtime.request_variable import Request

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Source:
    """How to read a trainer's settings as they are now, and to change some, under the names of `Job`."""

    read: Callable[[], dict[str, Any]]
    write: Callable[[Mapping[str, Any]], None]
    parser_defaults: Callable[[], Mapping[str, Any]] = dict
    """Those of Megatron's own arguments, if the settings came from its parser."""
    seeds_each_step: bool = False
    """Whether it does so itself, and loads a rank's share of a batch however unequal the shares are."""
    has_recipes: bool = False
    """Whether it switches fusions on by itself, so that only those on the command line are the user's choice."""
    is_built: bool = False
    """Whether these are the settings of a model that exists already, so that we can change none."""


@dataclasses.dataclass(frozen=True)
class Configured:
    source: Source
    ours: Mapping[str, Any]
    """Our flags, with what the trainer's settings and the checkpoint have added."""
    given: Job
    """Before the trainer derived anything."""

    @property
    def own_names(self) -> list[str]:
        """The settings to which neither we nor Megatron have given a meaning."""
        return [
            name
            for name in self.given.settings.keys() - fields.KNOWN - self.ours.keys()
            if not is_incidental(name)
        ]

    def job(self) -> Job:
        """A script may have changed its settings since, and set a path that this launch must not write to."""
        return Job.of(_change(self.source, outputs.redirect) | dict(self.ours))


def asked_for(flags: argparse.Namespace, *trainers: Mapping[str, Any]) -> dict[str, Any]:
    """Our flags, with what the trainer's own settings or defaults ask for on top."""
    ours = {name: getattr(flags, name) for name in vars(split_flags([])[0])}
    for name in metadata_file.OURS:
        ours[name] = next((each[name] for each in (ours, *trainers) if each.get(name) is not None), None)
    guarantee = max(Guarantee.of(argparse.Namespace(**each)) for each in (ours, *trainers))
    return ours | vars(guarantee.as_args())


def configure(
    flags: argparse.Namespace, source: Source, validate: Callable[[], T], defaults: Mapping[str, Any]
) -> tuple[T, Configured]:
    """`validate` is the trainer's own validation, in which it fills in the script's `defaults`."""
    asked = Request.current()
    source.write(asked.layout)
    settings = source.read()
    ours = asked_for(flags, settings, defaults)
    given = Job.of({"world_size": int(os.environ.get("WORLD_SIZE", "1"))} | settings | ours)
    if not asked.layout and (fitted := metadata_file.to_fit(given))[0]:
        source.write(fitted[0])
        given = given.changed(fitted[0])
        if os.environ.get("RANK", "0") == "0":
            print(fitted[1], file=sys.stderr, flush=True)
    if settings.get("transformer_impl") == "transformer_engine":
        stack.refuse_a_hidden_engine()
    if given.guarantee:  # before validation derives values that the user never set
        determinism.warn_of_unknown_arguments(given.config, source.parser_defaults())
    is_invariant = given.guarantee == Guarantee.LAYOUT
    if is_invariant and not source.seeds_each_step:
        jobs.check_given(given)
        source.write(jobs.defaults(given))
    # Megatron's own check of this flag disagrees with NCCL's grammar. Ours takes its place.
    source.write({"deterministic_mode": False})
    if not source.is_built:
        source.write(switches.before_validation(given, gpu=stack.gpu_in_use()))
    result = validate()
    if source.has_recipes:
        source.write(switches.of_a_recipe(Job.of(source.read() | ours), sys.argv))
    _change(source, interruption.apply)
    job = Configured(source, ours, given).job()
    if asked.data_parallel_size not in (None, job.data_parallel_size):
        raise InputError(
            f"--layouts: this launch was to have DP={asked.data_parallel_size}, and has DP={job.data_parallel_size}, "
            "since the script chooses a size that its flags do not show. Name the axes, as in dp2-tp2, and give "
            "any --context-parallel-size as a flag."
        )
    check_device(job, gpu=stack.gpu_in_use())
    if is_invariant:
        ours |= jobs.settle(job.changed(metadata_file.to_adopt(job)), given)
        if "enable_in_batch_packing" in job.settings:  # one of Megatron-Bridge's fine-tuning datasets
            source.write(jobs.padding(job.changed(ours)) | metadata_file.to_pad(job))
    source.write(ours)
    return result, Configured(source, ours, given)


def move_the_files(source: Source) -> None:
    """As the request asks, for a trainer whose validation already opens them."""
    for change in (interruption.apply, outputs.redirect):
        _change(source, change)


def check_device(job: Job, *, gpu: bool) -> None:
    if job.settings.get("async_save") and not gpu:
        raise InputError("--async-save: Megatron's saving process needs a GPU. Remove the flag here.")


def _change(source: Source, change: Callable[[argparse.Namespace], None]) -> dict[str, Any]:
    before = source.read()
    change(after := argparse.Namespace(**before))
    source.write({name: value for name, value in vars(after).items() if value is not before.get(name)})
    return vars(after)
