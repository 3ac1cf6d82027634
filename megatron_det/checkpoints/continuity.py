"""What we add to any trainer's checkpoints, so that a resume is exact or says why not."""

import dataclasses
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.checkpoints import (
    data_identity,
    failed_saves,
    hyperparameters,
    metadata_file,
    resume,
    save_folder,
    scales,
)
from megatron_det.checkpoints.every_rank import on_every_rank, on_rank_zero
from megatron_det.compat import stack
from megatron_det.compat.megatron import adam_state, random_state
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.records.arguments import storable
from megatron_det.rules import fields, resumes
from megatron_det.rules.job import Job

_STREAMS, _SCALES = "megatron_det_rng", "megatron_det_scales"


@dataclasses.dataclass(frozen=True)
class State:
    """What a checkpoint holds. `model` is a list of chunks, and `scheduler` is Megatron's."""

    model: Any
    optimizer: Any = None
    scheduler: Any = None


class Continuity:
    """Every rank makes each call. `own_names` are the settings that neither we nor Megatron have given a meaning."""

    def __init__(self, own_names: Collection[str] = (), *, keeps_streams: bool = True) -> None:
        self.step = 0
        """Of the checkpoint that the job goes on from."""
        self.is_exact = False
        """Whether `begin` has found nothing that will change the bits of the run that saved it."""
        self.data: Callable[[Job], Mapping[str, Any]] = lambda job: data_identity.of_dataset(
            None, job.settings
        )
        self._own_names, self._keeps_streams = sorted(own_names), keeps_streams
        self._source: tuple[Path, dict[str, Any]] | None = None
        self._loaded: dict[str, str] = {}
        self._taken: dict[str, Any] = {}  # the values that Megatron took from the checkpoint
        self._at_start: tuple[Job, dict[str, Any]] | None = None

    def load(self, current: Callable[[], Job], state: State, read: Callable[[], int]) -> None:
        """`read` loads the checkpoint, and returns its step. It may change the job's settings."""
        job = current()
        if job.guarantee == Guarantee.LAYOUT and (source := metadata_file.to_resume(job)):
            resume.check_format(*source, job)
        asked = hyperparameters.in_use(state.scheduler)
        try:
            with failed_saves.read_errors():
                self.step = read()
        except OSError as error:
            raise InputError(
                f"Megatron cannot load the checkpoint: {error}. Check that it is whole and is this model's, "
                "or resume from an earlier one with --ckpt-step and another --save folder."
            ) from None
        adam_state.forget_if_unused(state.optimizer)
        job, found = current(), hyperparameters.in_use(state.scheduler)
        self._taken = {name: value for name, value in found.items() if value != asked.get(name, value)}
        if self.step:
            step = self.step if job.override_ckpt_iteration is None else job.ckpt_step
            self._source = metadata_file.to_resume(job, step)
        if self._source and state.optimizer is not None and not job.no_load_optim:
            folder, then = self._source
            if then.get("scales") and _in_place(then, job):
                scales.restore(state.model, state.optimizer, _load_own(folder / _SCALES, "--no-load-optim"))
            self._loaded = resume.digests(state.model, state.optimizer)

    def begin(self, job: Job, scheduler: Any) -> Job:
        """Before the first step. Returns the job with the values that are in use."""
        in_use, entries = self._at_start = self._describe(job, scheduler)
        if self._source:
            folder, then = self._source
            # Now and not at the load: what the script drew in between, it drew before step 1 the first time.
            same_device = ("gpu" in then["platform"]) == stack.gpu_in_use()
            if then.get("random_streams") and _in_place(then, job) and same_device and not job.no_load_rng:
                random_state.from_data(_load_own(folder / _STREAMS, "--no-load-rng"))
            reasons = list(self._left_behind(then, job))
            self.is_exact = resume.check(
                folder, then, in_use, loaded=self._loaded, reasons=reasons, **entries
            )
        if self.step and not job.finetune and dist.get_rank() == 0:
            if job.guarantee and not self._source:
                absent = f"the checkpoint of step {self.step} has no {metadata_file.FILE}"
                resume.warn("Nothing shows that this resume is exact", [absent])
            resume.warn(
                "Megatron takes these from the checkpoint, whatever the flags say", self._ignored(job)
            )
        return in_use

    def seal(self, job: Job, state: State, step: int, folder: Path | None, more: Mapping[str, Any]) -> None:
        """Add our files to the checkpoint of `step`, once the trainer has written it."""
        in_use, entries = self._at_start or self._describe(job, state.scheduler)
        entries = {
            **entries,
            "step": step,
            "no_save_optim": job.no_save_optim,
            "no_save_rng": job.no_save_rng,
        }
        if state.optimizer is not None and not job.no_save_optim:
            entries |= resume.digests(state.model, state.optimizer)
        # Megatron keeps one data-parallel rank's streams for all: torch_dist before 0.21, and the other formats in
        # every version. The ranks of a layout-invariant run keep nothing in theirs from step to step.
        entries["random_streams"] = (
            self._keeps_streams and job.guarantee < Guarantee.LAYOUT and not job.no_save_rng
        )
        own_scales, what = scales.find(state.model, state.optimizer), f"cannot save step {step}"
        entries["scales"] = any(on_every_rank(lambda: bool(own_scales), what))
        for each in (
            [folder] if folder else on_rank_zero(lambda: save_folder.of_a_job(job, job.save, step), what)
        ):
            if entries["random_streams"]:
                _save_own(each / _STREAMS, random_state.as_data())
            if entries["scales"]:
                _save_own(each / _SCALES, own_scales)
            on_rank_zero(lambda: metadata_file.write(each, in_use, **{**entries, **more}), what)  # noqa: B023

    def _describe(self, job: Job, scheduler: Any) -> tuple[Job, dict[str, Any]]:
        values = dict(job.settings)
        for name, value in self._taken.items():
            stem = name.removesuffix("_steps")
            if name in values:
                values[name] = value
            if f"{stem}_samples" in values and values["train_samples"]:
                values[f"{stem}_samples"] = value
            elif f"{stem}_iters" in values:
                values[f"{stem}_iters"] = int(value // job.global_batch_size)
        derived = hyperparameters.lengths(scheduler)
        own = storable({name: values.get(name) for name in self._own_names}) or {}
        if (job.guarantee or not self._keeps_streams) and dist.get_rank() == 0:
            derived |= {**_contents(values, fields.ARITHMETIC - {*data_identity.ARGUMENTS}), **self.data(job)}
            own |= _contents(values, self._own_names)
        return Job.of(values), {"derived": derived, "script_settings": own}

    def _ignored(self, job: Job) -> list[str]:
        asked_for = hyperparameters.OF_THE_SCHEDULE if job.use_checkpoint_opt_param_scheduler else ()
        return [
            f"{name} is {value} and not {job.settings[name]}"
            for name, value in self._taken.items()
            if name not in asked_for and name in job.settings
        ]

    def _left_behind(self, then: dict[str, Any], job: Job) -> Iterator[str]:
        if then.get("step", self.step) != self.step:
            yield f"it was saved after step {then['step']}, and this run goes on after step {self.step}"
        parts = [("optim", "the optimizer's state", job.no_load_optim)]
        if job.guarantee < Guarantee.LAYOUT:
            parts.append(("rng", "the random streams", job.no_load_rng))
        for part, what, is_not_loaded in parts:
            if then.get(f"no_save_{part}"):
                yield f"--no-save-{part} left out {what}"
            elif is_not_loaded:
                yield f"--no-load-{part} leaves out {what}"


def _in_place(then: dict[str, Any], job: Job) -> bool:
    now = metadata_file.settings(job)
    return all(then["settings"].get(name) == now.get(name) for name in resumes.RANK_PLACEMENT)


def _contents(values: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """A digest for each of these settings that names files."""
    return {
        resume.content_key(name): data_identity.digest(data_identity.of_paths(value))
        for name in sorted(names)
        if (value := values.get(name)) and resumes.NAMES_A_FILE.fullmatch(name)
    }


def _save_own(folder: Path, data: object) -> None:
    """Every rank writes a file of its own."""

    def write() -> None:
        folder.mkdir(exist_ok=True)
        with open(folder / f"rank-{dist.get_rank()}.pt", "wb") as file:
            try:
                torch.save(data, file)
            except RuntimeError as error:  # torch's report of a failed write
                raise OSError(error) from None

    on_every_rank(write, f"cannot write to {folder}")


def _load_own(folder: Path, way_out: str) -> Any:
    path, found = folder / f"rank-{dist.get_rank()}.pt", []

    def read() -> None:
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
                if archive.testzip():
                    raise ValueError
            found.append(torch.load(path, map_location="cpu", weights_only=True))
        except Exception:
            raise InputError(
                f"{path} is missing or corrupt. Resume from an earlier checkpoint, or pass {way_out}."
            ) from None

    on_every_rank(read, f"cannot read {path}")
    return found[0]
