"""What each of the three guarantees says of a job."""

import dataclasses

from megatron_det import determinism
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.preflight import dry_run, jobs
from megatron_det.rules import features
from megatron_det.rules.report import Report, Verdict

GUARANTEES = (Guarantee.MODE, Guarantee.COLLECTIVES, Guarantee.LAYOUT)

NOT_CHECKED = (
    "The nodes: their GPUs, their NCCL configuration files, and the variables that the batch script sets. "
    "Run `megatron-det doctor` there.",
    "The GPU, Transformer Engine and Apex there. Each is taken to be this machine's, or else an H100 and a recent one.",
    "The data, the tokenizer and the checkpoints, and what fails only as the model is built or trained.",
)


@dataclasses.dataclass(frozen=True)
class Messages:
    """Each names the setting, the reason and the change to make."""

    refusals: list[str]
    warnings: list[str]


@dataclasses.dataclass(frozen=True)
class Answer:
    flags: Messages
    environment: Messages
    unexamined: list[str]
    not_verified_on_a_gpu: list[str]

    @property
    def refused(self) -> bool:
        return bool(self.flags.refusals or self.environment.refusals)

    @property
    def accepted(self) -> bool:
        return not self.refused and not self.unexamined

    @property
    def verdict(self) -> str:
        return "refused" if self.refused else "undecided" if self.unexamined else "accepted"


@dataclasses.dataclass(frozen=True)
class Checked:
    job: jobs.Job
    settings: jobs.Settings
    answers: dict[Guarantee, Answer]

    @property
    def notes(self) -> list[str]:
        return [*self.job.notes, *self.settings.gaps]

    @property
    def holds(self) -> bool:
        """Whether the guarantee that the job asks for, if any, is accepted."""
        return not self.settings.asked or self.answers[self.settings.asked].accepted


def check(job: jobs.Job) -> Checked:
    settings = jobs.read(job)
    launches = {guarantee: settings.under(guarantee) for guarantee in GUARANTEES}
    with Patches() as patches:
        dry_run.assume_a_node(patches)
        gpu = not job.flags.portable_cpu
        return Checked(job, settings, {g: _answer(settings, g, launches[g], gpu=gpu) for g in GUARANTEES})


def _answer(settings: jobs.Settings, guarantee: Guarantee, launch: jobs.Launch, *, gpu: bool) -> Answer:
    environments = [{**env, "WORLD_SIZE": str(settings.ranks)} for env in settings.environments]
    alone = [
        found
        for env in environments
        for found in determinism.check(guarantee.as_args(), env=env, gpu=gpu).findings
    ]
    try:
        whole = determinism.check(
            *launch.configs, env=environments[-1], gpu=gpu, parser_defaults=settings.parser_defaults
        )
        findings = dict.fromkeys([*alone, *whole.findings])
    except TypeError as error:  # no parser has seen a flag that was read by its name
        raise InputError(f"A flag has a value of the wrong kind ({error}). Correct it.") from None

    def messages(of_environment: bool, *more: str) -> Messages:
        part = (f for f in findings if (f in alone or f.source == "environment") == of_environment)
        report = Report(guarantee, tuple(part))
        return Messages([*report.messages(Verdict.REFUSED), *more], report.messages(Verdict.WARNING))

    unverified = features.not_verified_on_a_gpu(vars(launch.configs[0]), guarantee)
    gaps = [*settings.gaps, *launch.gaps]
    return Answer(messages(False, *launch.refusals), messages(True), gaps, unverified)
