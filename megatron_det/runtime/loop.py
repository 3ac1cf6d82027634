"""The run of a trainer that owns its loop, as told by Megatron's schedules, optimizers and checkpoints."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_det.checkpoints import metadata_file
from megatron_det.checkpoints.continuity import State
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import programs
from megatron_det.compat.torch.c10d import gather_objects
from megatron_det.errors import DeterminismError, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.invariance.dynamic import DynamicInvariance
from megatron_det.model_state import built
from megatron_det.model_state.parameters import chunks_of
from megatron_det.runtime import discovery, places
from megatron_det.runtime.configuration import Source
from megatron_det.runtime.program import Program
from megatron_det.runtime.request_variable import Request
from megatron_det.runtime.run import Run, Schedule


class Loop:
    """It starts the run at the first training pass, unless something else has. Each optimizer step is then a step.

    A trainer may have several models, as an actor and a critic. A step's state is that of those in memory.
    """

    def __init__(self, run: Run, program: Program) -> None:
        self.run, self._program = run, program
        self._trained: list[State] = []
        self._in_memory = State([], [])  # changed in place, where the recorder notices it
        self._loaded: tuple[Path, int] | None = None
        self._dynamic: DynamicInvariance | None = None
        self._seed: int | None = None
        self._is_adapted = self.is_detached = False
        self._step, self._evaluations = 0, itertools.count()

    @property
    def is_in_charge(self) -> bool:
        return bool(self._trained) or not (self.run.recording or self._program.has_begun or self.is_detached)

    def begin(self, state: State, step: int) -> None:
        """For an adapter that has configured the run, and that loads and saves by itself."""
        self._is_adapted = True
        self.run.start(state, *built.configs(state.model, state.optimizer))
        self._follow([state], step)

    def seeded(self, seed: int) -> None:
        """The trainer has seeded Megatron's RNG tracker."""
        self._seed = seed if self._seed is None else self._seed

    def data_parallel_ranks(self) -> tuple[list[int], int] | None:
        """None without a reference layout. The trainer will split its batches for them."""
        if self.is_in_charge and not self._trained and self.run.settings.guarantee == Guarantee.LAYOUT:
            self._take_over()
        if not self._dynamic:
            return None
        self._dynamic.is_followed = True
        return self._dynamic.ranks

    def forward_backward(self, schedule: Schedule, arguments: dict[str, Any]) -> Any:
        run = self.run
        reports_here = run.settings.run_dir and not ((tp := places.group_of(arguments, "tp")) and tp.rank())
        if not arguments.get("forward_only"):
            if not self._trained:
                self._take_over()
            reports = self._train(schedule, arguments)
            if reports_here and self._trained:
                run.seen.trained(reports)
            return reports
        if not reports_here:
            return self._infer(schedule, arguments)
        mine = (
            self._dynamic.places(arguments["num_microbatches"]) if self._dynamic else places.share(arguments)
        )
        return run.seen.inferring(
            lambda iterators: self._infer(schedule, arguments | {"data_iterator": iterators}),
            arguments["data_iterator"],
            places.numbering(mine),
            has_no_loss=bool(arguments.get("collect_non_loss_data")),
        )

    def _train(self, schedule: Schedule, arguments: dict[str, Any]) -> Any:
        chunk = chunks_of(arguments["model"])[0]
        if not (own := next((each for each in self._trained if chunk in each.model), None)):
            if self._trained:
                raise InputError(
                    "The trainer has begun to train a model that no optimizer updated at its first step, so the "
                    "record would leave it out. Build every model and optimizer before that step."
                )
            return schedule(**arguments)
        if not self._dynamic:
            return self.run.schedule(schedule, self._step)(**arguments)
        reports: list[Any] = []

        def keeping_its_reports(**given: Any) -> list[Any]:
            """They are in the trainer's own form, which only it can reduce."""
            reports.extend(schedule(**given))
            return []

        self._dynamic.fit(own.model, own.optimizer, arguments)
        self.run.schedule(keeping_its_reports, self._step)(**arguments)
        return reports[-arguments["num_microbatches"] :]

    def _infer(self, schedule: Schedule, arguments: dict[str, Any]) -> Any:
        if self._dynamic:
            return self._dynamic.infer(schedule, self._step, arguments)
        if self.run.invariance:
            return self.run.invariance.evaluate(schedule, next(self._evaluations), **arguments)
        return schedule(**arguments)

    def loaded(self, folder: Path) -> None:
        """The trainer has read an optimizer's state from this checkpoint."""
        if not self._trained and (step := (metadata_file.read(folder) or {}).get("step")):
            self._loaded = folder, step

    def save(self, folder: Path, write: Callable[[], Any], *, has_an_optimizer: bool) -> None:
        def sealed(seal: Callable[[Path], None]) -> None:
            write()
            seal(folder)

        if self._is_adapted or not (self._trained and has_an_optimizer):
            write()
        else:
            self.run.save(self._saved(), self._step, sealed)

    def _saved(self) -> State:
        """Of several models, we cannot tell which a checkpoint holds, and so keep no digest in it."""
        return self._trained[0] if len(self._trained) == 1 else State([])

    def _take_over(self) -> None:
        run, trained = self.run, [State(*pair) for pair in discovery.pairs(self._program.optimizers)]
        if not trained:
            return
        own = next((each for each in trained if built.is_in_memory(each.model)), trained[0])
        self._trained, (folder, step) = trained, self._loaded or (None, 0)
        settings = _settings(own) | {
            "checkpoint": folder and str(folder),
            "seed": gather_objects(self._seed)[0],
        }
        configs = built.configs(own.model, own.optimizer)
        run.configure(
            Source(settings.copy, settings.update, seeds_each_step=True, is_built=True), lambda: None
        )
        self._program.has_a_trainer = False  # it names the backends of its groups as any program does
        if dynamic := run.was_built():
            dynamic.attach(own.model, own.optimizer)
        self._dynamic = dynamic
        if folder:
            run.load(self._saved(), lambda: step)
        self._list_what_is_in_memory()
        run.start(self._in_memory, *configs)
        self._follow(trained, step)

    def _follow(self, trained: list[State], step: int) -> None:
        self._trained, self._step = trained, step
        patches = self.run.until_closed(Patches())
        patches.on_undo(self._forget)
        programs.after_steps(patches, self._after_a_step, [each.optimizer for each in trained])
        if self.run.recording:
            self.run.recording.end_without_collectives()

    def _forget(self) -> None:
        self._trained, self._loaded, self._dynamic, self._is_adapted = [], None, None, False

    def _list_what_is_in_memory(self) -> None:
        found = [each for each in self._trained if built.is_in_memory(each.model)]
        self._in_memory.model[:] = [chunk for each in found for chunk in each.model]
        self._in_memory.optimizer[:] = [each.optimizer for each in found]

    def _after_a_step(self, optimizer: Any, result: Any) -> None:
        if not (own := [each for each in self._trained if discovery.is_part_of(optimizer, each.optimizer)]):
            return
        if self._dynamic and not self._dynamic.is_attached_to(own[0].optimizer):
            raise DeterminismError(
                "Under a reference layout, each optimizer must step before another model's training pass begins. "
                "Move the step, or ask for --deterministic-collectives."
            )
        if len(self._trained) > 1:
            self._list_what_is_in_memory()
        self._step, self._evaluations = self._step + 1, itertools.count()
        self.run.step(self._step, {"grad-norm": result[1] if isinstance(result, tuple) else None})
        if (
            self._program.stops_when_asked
            and not self._is_adapted
            and self._step == Request.current().last_step
        ):
            raise SystemExit(0)


def _settings(state: State) -> dict[str, Any]:
    """Those of the configs that the trainer has built."""
    from megatron.core import parallel_state

    found: dict[str, Any] = {}
    for config in reversed(built.configs(state.model, state.optimizer)):
        values: Mapping[str, Any] = {
            f.name: getattr(config, f.name, None) for f in dataclasses.fields(config)
        }
        found |= {name: value for name, value in values.items() if not (callable(value) or name[0] == "_")}
    dp = getattr(state.model[0], "dp_group", None) or parallel_state.get_data_parallel_group()
    sizes = {"world_size": dist.get_world_size(), "data_parallel_size": dp.size()}
    return found | sizes | {"num_experts": found.get("num_moe_experts")}
