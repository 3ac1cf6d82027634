"""What each of the three guarantees says of a job."""

import dataclasses

from megatron_det import determinism
from megatron_det.compat.megatron import dry_run
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.rules.report import Report, Verdict
from megatron_det.testing import jobs

GUARANTEES = (Guarantee.MODE, Guarantee.COLLECTIVES, Guarantee.LAYOUT)

NOT_CHECKED = (
    "The nodes: their GPUs, their NCCL configuration files, and the variables that the batch script sets. "
    "Run `megatron-det doctor` there.",
    "Transformer Engine and Apex there. Each is taken to be this machine's, or else a recent one.",
    "The data, the tokenizer and the checkpoints, and the model and configs that are built from the arguments.",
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

    @property
    def accepted(self) -> bool:
        return not self.flags.refusals and not self.environment.refusals


@dataclasses.dataclass(frozen=True)
class Checked:
    job: jobs.Job
    settings: jobs.Settings
    answers: dict[Guarantee, Answer]

    @property
    def refused(self) -> bool:
        """Whether the guarantee that the job asks for is."""
        return bool(self.settings.asked) and not self.answers[self.settings.asked].accepted


def check(job: jobs.Job) -> Checked:
    settings = jobs.read(job)
    with Patches() as patches:
        dry_run.assume_libraries(patches)
        return Checked(job, settings, {guarantee: _answer(settings, guarantee) for guarantee in GUARANTEES})


def _answer(settings: jobs.Settings, guarantee: Guarantee) -> Answer:
    args, refusals = settings.under(guarantee)
    environments = [{**env, "WORLD_SIZE": str(settings.ranks)} for env in settings.environments]
    alone = [
        found for env in environments for found in determinism.check(guarantee.as_args(), env=env).findings
    ]
    try:
        whole = determinism.check(args, env=environments[-1], parser_defaults=settings.parser_defaults)
        findings = dict.fromkeys([*alone, *whole.findings])
    except TypeError as error:  # no parser has seen a flag that was read by its name
        raise InputError(f"A flag has a value of the wrong kind ({error}). Correct it.") from None

    def messages(of_environment: bool, *more: str) -> Messages:
        part = (f for f in findings if (f in alone or f.source == "environment") == of_environment)
        report = Report(guarantee, tuple(part))
        return Messages([*report.messages(Verdict.REFUSED), *more], report.messages(Verdict.WARNING))

    return Answer(messages(False, *refusals), messages(True))
