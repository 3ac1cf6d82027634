"""A job that has yet to be submitted, and the settings that its ranks would have. No rank is started."""

import argparse
import contextlib
import dataclasses
import io
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import megatron_det
from megatron_det.adapters import attachment
from megatron_det.compat import probes
from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.cpu import startup
from megatron_det.errors import DeterminismError, InputError
from megatron_det.golden import case_file
from megatron_det.guarantee import Guarantee
from megatron_det.invariance import jobs as invariant_jobs
from megatron_det.invariance import models
from megatron_det.preflight import command_lines, dry_run
from megatron_det.rules import job as rules_job
from megatron_det.rules.variables import RULES
from megatron_det.runtime import configuration
from megatron_det.runtime.flags import split_flags
from megatron_det.runtime.settings import RunSettings
from megatron_det.trainer import arguments

BUILT_IN, MEGATRON, NAMES = "the built-in trainer", "Megatron's arguments", "the flags' names"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """`flags` are those of `add_record_args`, and `argv` the trainer's own. `variables` add to this process's."""

    script: str | None
    flags: argparse.Namespace
    argv: Sequence[str]
    ranks: int | None
    case: Path | None = None
    variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()
    gaps: Sequence[str] = ()

    def of_case(self, case: case_file.Case) -> "Job":
        """The job of `case`, with this one's script and ranks, and with this one's flags after its own."""
        environment, given = case.expand(os.environ, placeholders=True)
        variables = {
            name: text for name, text in environment.items() if command_lines.PLACEHOLDER not in text
        }
        notes, gaps = list(case.notes), list[str]()
        if unset := [name for name in environment if name not in variables]:
            (gaps if any(rule.name in unset for rule in RULES) else notes).append(
                f"{', '.join(unset)} in ENV_VARS uses a variable that is not set, and was left out."
            )
        ranks = variables.get(case_file.RANKS) or os.environ.get(case_file.RANKS)
        flags, argv = _split([word for flag, values in given.items() for word in (flag, *values)])
        return dataclasses.replace(
            self,
            flags=_merged(flags, self.flags),
            argv=[*argv, *self.argv],
            ranks=self.ranks or (case.count_ranks(ranks) if ranks else None),
            case=case.path,
            variables=variables,
            notes=notes,
            gaps=gaps,
        )

    def ranks_for(self, args: argparse.Namespace) -> int:
        """Unless they were given: the fewest that hold the layout, or a case's usual number if that does too."""

        def size(name: str) -> int:
            value = getattr(args, name, None)
            if value is not None and (type(value) is not int or value < 1):
                raise InputError(f"--{name.replace('_', '-')} is {value!r}. Give 1 or more.")
            return value or 1

        tp, pp = size("tensor_model_parallel_size"), size("pipeline_model_parallel_size")
        dense = max(tp, size("tensor_parallel_num_weight_shards")) * size("context_parallel_size")
        etp = (
            size("expert_tensor_parallel_size") if getattr(args, "expert_tensor_parallel_size", None) else tp
        )
        experts = max(etp, size("expert_tensor_parallel_num_weight_shards")) * size(
            "expert_model_parallel_size"
        )
        fewest = pp * math.lcm(dense, experts) * size("num_distributed_optimizer_instances")
        size("micro_batch_size"), size("global_batch_size")
        usual = case_file.DEFAULT_RANKS
        return self.ranks or (usual if self.case and usual % fewest == 0 else fewest)


@dataclasses.dataclass(frozen=True)
class Launch:
    """The job with one guarantee's flags."""

    configs: Sequence[object]
    """The arguments, then the configs that are built from them."""
    refusals: Sequence[str] = ()
    """The trainer's own."""
    gaps: Sequence[str] = ()
    """What could not be examined for this guarantee."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    read_by: str
    ranks: int
    asked: Guarantee
    under: Callable[[Guarantee], Launch]
    environments: Sequence[Mapping[str, str]]
    """At the launch, and as the script has left it."""
    gaps: Sequence[str]
    """What could not be examined for any guarantee."""
    parser_defaults: Mapping[str, object] = dataclasses.field(default_factory=dict)


def read(job: Job) -> Settings:
    RunSettings.of(job.flags)
    parser = arguments.build_parser()
    known = all(flag in parser._option_string_actions for flag, *_ in command_lines.by_flag(job.argv))
    if known and not job.script:
        return _read_built_in(job, parser)
    with _as_a_rank(job):
        return _read_megatron(job)


def _split(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    try:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            return split_flags(argv)
    except SystemExit:
        raise InputError(
            f"{printed.getvalue().rpartition('error: ')[2].strip()}. Correct the flag."
        ) from None


def _merged(flags: argparse.Namespace, later: argparse.Namespace) -> argparse.Namespace:
    defaults = vars(_split([])[0])
    return argparse.Namespace(**vars(flags) | {k: v for k, v in vars(later).items() if v != defaults[k]})


def _with(args: argparse.Namespace, flags: argparse.Namespace, guarantee: Guarantee) -> argparse.Namespace:
    """A guarantee below the one that our flags ask for is judged without them, since they may imply that one."""
    ours = flags if guarantee >= Guarantee.of(flags) else _split([])[0]
    return argparse.Namespace(**vars(args) | vars(ours) | vars(guarantee.as_args()))


def _read_built_in(job: Job, parser: argparse.ArgumentParser) -> Settings:
    gaps = list(job.gaps)
    given = command_lines.parse(parser, job.argv, gaps)
    if len(gaps) > len(job.gaps) and not any(command_lines.PLACEHOLDER in word for word in job.argv):
        with _as_a_rank(job):  # a choice that only Megatron has
            return _read_megatron(job)
    arguments.settle_implementation(given, engine_usable=True)
    ranks, asked = job.ranks_for(given), Guarantee.of(job.flags)
    with contextlib.suppress(DeterminismError):
        arguments.complete(_with(given, job.flags, asked), ranks)

    def under(guarantee: Guarantee) -> Launch:
        from megatron_det.trainer import model

        args = _with(given, job.flags, guarantee)
        try:
            args = arguments.complete(args, ranks)
            with _as_a_rank(job), Patches() as patches:
                startup.prepare()
                dry_run.answer_for_a_node(patches)
                return Launch([args, model.transformer_config(args)])
        except InputError as error:
            return Launch([args], [str(error)])

    environments = [{**os.environ, **job.variables}]
    return Settings(
        read_by=BUILT_IN, ranks=ranks, asked=asked, under=under, environments=environments, gaps=gaps
    )


def _read_megatron(job: Job) -> Settings:
    gaps, flags, asked = list(job.gaps), job.flags, Guarantee.NONE
    handover = None
    environments = [dict(os.environ)]
    args = parsed = argparse.Namespace()

    def attach(*more: str) -> None:
        nonlocal flags
        flags = _merged(_split(more)[0], flags)

    def validate(call: Callable[[], Any], given: dict[str, Any]) -> None:
        nonlocal args, parsed, asked, flags
        args = given["args"]
        ours = configuration.asked_for(flags, vars(args), given.get("defaults") or {})
        flags, asked = argparse.Namespace(**ours), Guarantee.of(argparse.Namespace(**ours))
        args.deterministic_mode = False
        args.world_size = job.ranks_for(args)
        parsed = argparse.Namespace(**vars(args))
        environments.append(dict(os.environ))
        call()
        vars(args).update(vars(flags), deterministic_mode=True)  # the configs are built under a guarantee

    if job.script or dry_run.has_training():
        read_by = job.script or MEGATRON
        with Patches() as patches:
            for module in (megatron_det, attachment):  # a script may attach by itself
                patches.set(module, "attach", attach)
            handover = dry_run.run(job.script, job.argv, validate, gaps)
    else:
        read_by = NAMES
        settings = command_lines.DEFAULTS | command_lines.by_name(command_lines.by_flag(job.argv))
        validate(lambda: None, {"args": argparse.Namespace(**settings)})
        gaps.append(
            f"megatron-core {probes.megatron_version()} has no megatron.training, so no flag was validated and no "
            "value derived. Put a Megatron-LM checkout on PYTHONPATH, or install megatron-core 0.21 or later."
        )

    def under(guarantee: Guarantee) -> Launch:
        complete = _with(args, flags, guarantee)
        configs = [complete, *(handover.configs if handover else ())]
        described, given = rules_job.Job.of(vars(complete)), rules_job.Job.of(vars(parsed))
        try:
            configuration.check_device(described, gpu=not flags.portable_cpu)
            if guarantee < Guarantee.LAYOUT:
                return Launch(configs)
            models.check_class(handover.model if handover else ())
            invariant_jobs.check_given(given)
            invariant_jobs.settle(described, given)
        except InputError as error:
            return Launch(configs, getattr(error, "violations", [str(error)]))
        return Launch(configs, gaps=_unknown_model(handover.model, args, job.script) if handover else ())

    return Settings(
        read_by=read_by,
        ranks=parsed.world_size,
        asked=max(asked, Guarantee.of(flags)),
        under=under,
        environments=environments,
        gaps=list(dict.fromkeys(gaps)),
        parser_defaults={} if read_by == NAMES else scripts.argument_defaults(),
    )


def _unknown_model(names: Sequence[str], args: argparse.Namespace, script: str | None) -> list[str]:
    """`run` looks at the layers of the built model, which are known beforehand only for Megatron's own."""
    if not names and not script:
        return ["These flags are not those of a GPT script, so the model is not known. Give the script too."]
    has_own_layers = names[:1] == ["GPTModel"] and getattr(args, "spec", None)
    if names and names[0] in models.COVERED and not has_own_layers:
        return []
    what = "the layers of --spec are" if has_own_layers else f"{names[0] if names else 'the model'} is"
    return [
        f"Whether {what} covered shows only when the model is built. Run `megatron-det verify` on a small one."
    ]


@contextlib.contextmanager
def _as_a_rank(job: Job) -> Iterator[None]:
    """The job's variables and import path, with nothing printed and no bytecode written."""
    before = dict(os.environ)
    with (
        Patches() as patches,
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        patches.set(sys, "dont_write_bytecode", True)
        if job.script:
            patches.set(sys, "path", [str(Path(job.script).resolve().parent), *sys.path])
        try:
            os.environ.update(job.variables, RANK="0", WORLD_SIZE=str(job.ranks or 1))
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)
