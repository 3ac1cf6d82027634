"""One run, whoever owns the training loop. It alone knows which features are on, and in which order they act."""

import argparse
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from megatron_det.checkpoints import metadata_file, sharded
from megatron_det.checkpoints.claims import Claims
from megatron_det.checkpoints.continuity import Continuity, State
from megatron_det.collectives import is_fixed_order
from megatron_det.compat import stack
from megatron_det.compat.megatron import adam_state, trackers
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.invariance.api import LayoutInvariance
from megatron_det.invariance.dynamic import DynamicInvariance
from megatron_det.invariance.hooks import datasets, samplers, schedules
from megatron_det.model_state import main_weights, side_effects
from megatron_det.offloading import offloader, unified_memory
from megatron_det.process_groups import ProcessGroupCollection
from megatron_det.records.microbatches import Microbatches
from megatron_det.rules.job import Job
from megatron_det.runtime import configuration, dispatchers, places, setup
from megatron_det.runtime.claim import Claim
from megatron_det.runtime.configuration import Configured, Source
from megatron_det.runtime.probing import Probing
from megatron_det.runtime.program import Program
from megatron_det.runtime.replays import Replay
from megatron_det.runtime.settings import RunSettings
from megatron_det.runtime.spot_checking import SpotChecking

T = TypeVar("T")
Schedule = Callable[..., Any]


class Run:
    """Each public method is a moment of the run, in the order in which they come. Every rank makes each call.

    `flags` are those of `add_record_args`. A `program` records any optimizer's steps until `start`.
    """

    def __init__(self, flags: argparse.Namespace, program: Program | None = None) -> None:
        self._flags, self.settings = flags, RunSettings.of(flags)
        self.program = program
        self.seen = Microbatches()
        self.may_end_unannounced = False
        """Whether the process may be killed, with no fault, as soon as a step returns."""
        self.probing, self.spot_checking = Probing(), SpotChecking()
        self._configured: Configured | None = None
        self._exits = contextlib.ExitStack()
        self._reset()

    def _reset(self) -> None:
        self._patches = self._exits.enter_context(Patches())
        self._claims = self._exits.enter_context(Claims())
        self._continuity = Continuity()
        if known := self._configured:
            self._continuity = Continuity(known.own_names, keeps_streams=not known.source.seeds_each_step)
        self.invariance: LayoutInvariance | None = None
        self._replay: Replay | None = None
        self._offloader: offloader.Offloader | None = None
        self.recording: setup.Recording | None = None
        self._state = State(())
        self._has_its_data = False
        self._auxiliary: dict[str, Any] = {}
        self._results: list[dict[str, Any]] = []

    @property
    def is_configured(self) -> bool:
        return self._configured is not None

    def configure(
        self, source: Source, validate: Callable[[], T], defaults: Mapping[str, Any] | None = None
    ) -> T:
        """Around the trainer's validation of its settings, in which it fills in the script's `defaults`."""
        if self.program:
            self.program.has_a_trainer = True
        source.write(self.probing.settings(source.read()))
        result, self._configured = configuration.configure(self._flags, source, validate, defaults or {})
        self.close()
        self.job = self.current_job()
        self.settings = dataclasses.replace(self.settings, guarantee=self.job.guarantee)
        setup.enable_mode(self.settings, self.job.config)
        return result

    def current_job(self) -> Job:
        if self._configured is None:
            raise DeterminismError(
                "The script did not pass its settings through the trainer's validation (as with --yaml-cfg), "
                "so they were not checked. Give them as flags, and attach before they are parsed."
            )
        self.job = self._configured.job()
        return self.job

    @contextlib.contextmanager
    def building(self, groups: Any = None, *, pads_the_vocabulary: bool | None = False) -> Iterator[None]:
        """Around the building of the model, on these process groups or else on Megatron's global ones.

        The padding is that to a multiple of the TP size. None is Megatron-LM's rule: unless a padded size was given.
        """
        self._claims.hold(job := self.current_job())
        assert self._configured
        if self.settings.offload_to_host:
            unified_memory.allocate_there(self._patches)
        self._keep(dispatchers.prepare(job, groups, self._patches))
        if job.guarantee < Guarantee.LAYOUT:
            yield
            return
        assert job.gradient_grid is not None
        self._replay = Replay(job)
        self._replay.announce()
        sharded.load_any_optimizer(self._patches)
        datasets.pad_as_the_reference(job, self._patches)
        self.invariance = LayoutInvariance(
            groups or ProcessGroupCollection.use_mpu_process_groups(),
            seed=job.seed,
            num_microbatches=job.microbatches,
            grid=job.gradient_grid,
            reference_layout=job.reference_layout,
        )
        self._patches.on_undo(self.invariance.detach)
        if pads_the_vocabulary is None:
            pads_the_vocabulary = not self._configured.given.padded_vocab_size
        multiple = job.make_vocab_size_divisible_by if pads_the_vocabulary else 1
        with self.invariance.initialising(
            sequence_parallel=job.reference_sequence_parallel, vocab_multiple=multiple
        ):
            yield

    def was_built(self) -> DynamicInvariance | None:
        """In place of `building` and `built`, for a trainer that shows us its model only when it trains."""
        if self.settings.offload_to_host:
            raise InputError(offloader.TOO_LATE)
        self._keep(dispatchers.prepare(self.job, None, self._patches))
        if self.job.guarantee < Guarantee.LAYOUT:
            return None
        assert self.job.gradient_grid is not None
        invariance = DynamicInvariance(
            ProcessGroupCollection.use_mpu_process_groups(),
            seed=self.job.seed,
            grid=self.job.gradient_grid,
            reference_layout=self.job.changed(metadata_file.to_adopt(self.job)).reference_layout,
        )
        self._patches.on_undo(invariance.detach)
        self._keep({"reference_layout": invariance.reference_layout})
        self.invariance, self._has_its_data = invariance, True
        self._replay = Replay(self.current_job())
        return invariance

    def _keep(self, settings: Mapping[str, Any]) -> None:
        """Add to the settings that the record and the checkpoints get."""
        assert self._configured
        self._configured = dataclasses.replace(self._configured, ours={**self._configured.ours, **settings})

    def built(self, state: State) -> None:
        self._state = state
        if self.invariance and state.optimizer is not None:
            self.invariance.attach(state.model, state.optimizer)
            if self._replay:
                self._replay.built(state.model)
        if self.settings.offload_to_host:
            self._offloader = offloader.Offloader(state.model, state.optimizer, self._patches)

    def load(self, state: State, read: Callable[[], int]) -> int:
        """`read` loads the job's own checkpoint, and returns the step after which the job goes on."""
        with Patches() as patches:
            if self.program:  # Megatron may step the optimizer only to allocate its state
                patches.set(self.program, "is_loading", True)
            self._continuity.load(self.current_job, state, read)
        return self._continuity.step

    def has_data(self, describe: Callable[[Job], Mapping[str, Any]]) -> None:
        """`describe` gives the digests of the training data, as `data_identity.of_dataset` does."""
        self._continuity.data = describe

    def has_loaders(self, train: Any, *evaluations: Any) -> None:
        """The trainer's `DataLoader`s, before anything is read from them."""
        if not self.invariance:
            return
        mine, dp = self.invariance.microbatches, self.invariance.data_parallel_group
        count = self.job.microbatches if len(self.job.batch_sizes) == 1 else None
        self._has_its_data = train is None or (
            not isinstance(mine, range)
            and samplers.take_over(train, samplers.IN_ORDER, count, self.invariance.microbatches_of)
        )
        loaders = (loader for each in evaluations for loader in (each if isinstance(each, list) else [each]))
        for loader in loaders:  # Megatron's shuffle and padding follow the number of ranks
            samplers.take_over(loader, samplers.SHUFFLED, dp.size(), lambda _: [dp.rank()])
            samplers.take_over_full_validation(loader, self.job.evaluation_microbatches, dp)

    def microbatches(self, group: Any) -> Sequence[int]:
        """For a trainer that loads them itself: those of each global batch that this rank of the DP group takes."""
        self._has_its_data = True
        if self.invariance:
            return self.invariance.microbatches
        return range(group.rank(), self.job.microbatches, group.size())

    def start(self, state: State, *configs: object, groups: Any = None) -> None:
        """Before the first step: confirm that each guarantee is installed, check the resume, and begin the record."""
        if self.recording is not None:
            return
        job, self._state = self.current_job(), state
        if self.settings.fixed_order and not is_fixed_order(groups and groups.dp):
            raise DeterminismError(
                "torch.distributed was initialised on a backend that we cannot order. Attach before "
                "init_process_group, and leave --distributed-backend at nccl or gloo."
            )
        built = getattr(state.model[0], "ddp_config", None), getattr(state.optimizer, "config", None)
        setup.enable_mode(self.settings, job.config, *configs, *built)
        if state.optimizer is not None:
            self._claims.check(job, self._continuity.step)
            job = self._continuity.begin(job, state.scheduler)
        if self.program:
            self.program.stand_down()
        if not (self.settings.run_dir or self.settings.check_replicas):  # or the recorder does
            Claim(state.model, state.optimizer).check_everything(state.optimizer)
        if job.settings.get("job_dir"):
            self._replay = self._replay or Replay(job)
        if self._replay:
            self._replay.find_the_record(self._continuity.step, is_exact=self._continuity.is_exact)
        trackers.listen(self._auxiliary, self._patches)
        options = {"groups": groups, "arguments": job.settings, "resumed_from": self._continuity.step}
        recording = setup.Recording(self.settings, state.model, state.optimizer, self.seen, **options)
        self.recording = self._exits.enter_context(recording)
        self.spot_checking.start(
            self.settings, state.model, state.optimizer, job, self._continuity.step, self._patches
        )
        self.probing.start(state.model, state.optimizer, job, self._continuity.step, self._patches)

    def schedule(self, schedule: Schedule, done: int) -> Schedule:
        """What to call in place of Megatron's forward-backward function, when `done` steps have been made."""
        if invariance := self.invariance:
            if len(self.job.batch_sizes) > 1:
                count = samplers.scheduled_batch_size() // self.job.micro_batch_size
                invariance.resize(count, self._state.model, self._state.optimizer)
            schedule = functools.partial(self._invariant, invariance, schedule, done)
        if self._offloader:
            self._offloader.settle(invariance.gradient_buffers if invariance else ())
        if self.settings.run_dir:
            schedule = functools.partial(self._with_the_data_digest, schedule)
        return schedule

    def _with_the_data_digest(self, schedule: Schedule, /, **arguments: Any) -> Any:
        mine = self.invariance.microbatches if self.invariance else places.share(arguments)
        arguments["data_iterator"] = self.seen.reading(arguments["data_iterator"], places.numbering(mine))
        return schedule(**arguments)

    def _invariant(
        self, invariance: LayoutInvariance, schedule: Schedule, done: int, /, **arguments: Any
    ) -> Any:
        reorders = not isinstance(invariance.microbatches, range)
        if reorders and not self._has_its_data:
            raise DeterminismError(
                f"A replay of --reference-layout {self.job.reference_layout} must choose each rank's samples, "
                "and this script does not read them through Megatron's sampler. Use --dataloader-type single."
            )
        if reorders:  # the trainer has counted on equal shares
            del arguments["num_microbatches"]
        return invariance.forward_backward(schedule, done, **arguments)

    def params_norm(self, trainers: Callable[[], float]) -> float:
        if self.invariance:
            return self.invariance.params_norm()
        with Patches() as patches:
            if self._state.optimizer is not None:
                main_weights.count_each_once(self._state.model, self._state.optimizer, patches)
            return trainers()

    def aside(self, model: Any = ()) -> contextlib.AbstractContextManager[None]:
        """Around logging, saving, probing or evaluating `model`, none of which may change the training."""
        return side_effects.undone(model) if self.settings.guarantee else contextlib.nullcontext()

    def step(self, step: int, metrics: Mapping[str, Any]) -> None:
        """After the trainer has logged the step. The auxiliary losses are those that the last rank logged."""
        if self.recording is not None:
            is_last = dist.get_rank() == dist.get_world_size() - 1
            is_needed = self.may_end_unannounced or bool(self._replay and self._replay.checks(step))
            metrics_here = {**metrics, **(self._auxiliary if is_last else {})}
            line = self.recording.step(step, metrics_here, wait=is_needed or not stack.gpu_in_use())
            if self._replay:
                self._replay.step(step, line, self._state)
        self._auxiliary.clear()
        self.spot_checking.step(step)
        self.probing.step(metrics)

    @contextlib.contextmanager
    def evaluation(self, model: Any, step: int, name: str, *, is_final: bool) -> Iterator[None]:
        """Around one evaluation, which makes an `evaluating` pass for each of its sets."""
        if self.job.skip_train:
            self.start(State(model))
        self._results.clear()
        with self.aside():
            yield
        # Told from the settings, so that a launch that only evaluates gives the same names.
        is_second = (
            is_final and name == "validation" and step and not step % (self.job.eval_interval or step + 1)
        )
        for index, losses in enumerate(self._results if self.recording else ()):
            suffix = f" (set {index})" * (len(self._results) > 1) + " (final)" * bool(is_second)
            assert self.recording
            self.recording.evaluation(step, {key + suffix: value for key, value in losses.items()}, name)

    @contextlib.contextmanager
    def evaluating(self, model: Any) -> Iterator[dict[str, Any]]:
        """Put the losses into the dict that it yields."""
        self._results.append({})
        with self.aside(model), Patches() as patches:
            if invariance := self.invariance:
                numbers = itertools.count()
                schedules.replace(
                    lambda real, **given: invariance.evaluate(real, next(numbers), **given), patches
                )
            yield self._results[-1]

    def save(
        self, state: State, step: int, write: Callable[[Callable[..., None]], object], **where: Any
    ) -> None:
        """`write(seal)` saves the checkpoint. It may call `seal(folder, entries)` before it publishes that.

        `where` may have `save`, for a folder other than the job's, and `non_persistent`.
        """
        if self.recording:
            self.recording.catch_up()
        job = self.current_job()
        job, sealed = job.changed({"save": where.get("save") or job.save}), []
        noted = self.spot_checking.before_saving()

        def seal(folder: Path | None = None, entries: Mapping[str, Any] | None = None) -> None:
            adam_state.forget_if_unused(state.optimizer)
            if folder or job.guarantee:
                more = {"job": self._replay.entry(state)} if self._replay and self.invariance else {}
                self._continuity.seal(job, state, step, folder, {**more, **noted, **(entries or {})})
            sealed.append(True)

        claim = functools.partial(self._claims.saving, non_persistent=bool(where.get("non_persistent")))
        with self.aside(), claim(job, self._continuity.step, step) as is_wanted:
            if is_wanted:
                write(seal)
                if not sealed:
                    seal()
                self.spot_checking.saved(step, noted)

    def until_closed(self, context: contextlib.AbstractContextManager[T]) -> T:
        return self._exits.enter_context(context)

    def close(self, error: BaseException | None = None) -> None:
        """Finish the record, free the folders and undo the job's patches. Another job may then be configured."""
        try:
            self._exits.__exit__(
                type(error) if error else None, error, error.__traceback__ if error else None
            )
        finally:
            self._reset()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close(error)
            raise
        self.close()
