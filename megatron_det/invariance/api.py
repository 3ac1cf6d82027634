"""`LayoutInvariance`: what a trainer calls to get the same bits on any number of ranks."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron_det import determinism
from megatron_det.collectives import is_fixed_order
from megatron_det.compat import classes
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError, DeterminismWarning
from megatron_det.guarantee import Guarantee
from megatron_det.invariance import batches, losses, models
from megatron_det.invariance.hooks import experts, language_models, schedules
from megatron_det.invariance.norms import Norms
from megatron_det.invariance.passes import Passes
from megatron_det.invariance.randomness import Streams
from megatron_det.invariance.reference import Launch, ReferenceLayout
from megatron_det.invariance.tensor_shards import Shards
from megatron_det.rules import features

Reports = list[dict[str, Any]]


class LayoutInvariance:
    """Makes Megatron's DDP, schedules and optimizer independent of the parallel layout.

    Build the model under `initialising()`, `attach` it with its optimizer, and run each step's schedule
    through `forward_backward`. Every rank makes each call.

    Args:
        groups: the fixed-order collection that the model is built on.
        seed: decides the initial weights and the dropout.
        num_microbatches: in one global batch, over all data-parallel ranks.
        grid: gradients are rounded to multiples of 2**-grid.
        reference_layout: as the flag `--reference-layout` takes it.
    """

    def __init__(
        self,
        groups: Any,
        *,
        seed: int,
        num_microbatches: int,
        grid: int = batches.DEFAULT_GRID,
        reference_layout: str | None = None,
    ) -> None:
        batches.check_grid(grid)
        batches.check_data_parallel_size(groups.dp.size(), num_microbatches)
        if not is_fixed_order(groups.tp):
            raise DeterminismError(
                "Layout invariance needs fixed-order groups. Pass the collection's `.deterministic`."
            )
        sizes = {axis: getattr(groups, axis).size() for axis in ("dp", "tp", "cp", "ep")}
        levels = tuple(each.size() for each in getattr(groups, "hcp", None) or ())
        launch = Launch(microbatches=num_microbatches, etp=groups.expt_tp.size(), levels=levels, **sizes)
        self._reference, self._launch = ReferenceLayout.for_launch(reference_layout, launch), launch
        determinism.enable_deterministic_mode(Guarantee.LAYOUT.as_args())
        self._groups, self._total, self._grid = groups, num_microbatches, grid
        placement = self._reference.placement(launch)
        self._shards = None if placement.is_megatrons else Shards(groups, placement, self._reference.levels)
        self._lockstep, self._cp = self._shards.lockstep if self._shards else None, placement.whole.cp
        self._streams = Streams(seed, self._ranks)
        self._patches = Patches()
        self._passes: Passes | None = None
        self._norms: Norms | None = None
        self._optimizer: Any = None
        self._initialised = False

    @property
    def reference_layout(self) -> str | None:
        """With `current` replaced by its sizes. Keep it in your checkpoints, and pass it again when you resume."""
        return str(self._reference) or None

    @property
    def data_parallel_group(self) -> Any:
        return self._groups.dp

    @property
    def microbatches(self) -> Sequence[int]:
        """The microbatches of each global batch that this rank must load, in order."""
        return self.microbatches_of(self._total)

    def microbatches_of(self, total: int) -> Sequence[int]:
        """The same, for a global batch of `total` microbatches."""
        dp = self._groups.dp
        if self._lockstep:
            return self._lockstep.loaded(self._lockstep.share(total, self._reference.dp or total))
        if self._reference.dp in (None, dp.size()):
            return range(dp.rank(), total, dp.size())  # as Megatron's sampler assigns them
        return [number for each in self._reference.share(dp.rank(), dp.size(), total) for number in each]

    @property
    def gradient_buffers(self) -> list[Any]:
        """The tensors that it keeps beside DDP's buffers while it is attached."""
        return list(self._passes.gradients.buffers()) if self._passes else []

    def resize(self, num_microbatches: int, model: Sequence[Any], optimizer: Any) -> None:
        """Between two steps, for a global batch size that follows a schedule."""
        if num_microbatches != self._total:
            self.detach()
            self._total = num_microbatches
            self._launch = dataclasses.replace(self._launch, microbatches=num_microbatches)
            self.attach(model, optimizer)

    @contextlib.contextmanager
    def initialising(
        self, *, sequence_parallel: bool | None = None, vocab_multiple: int = 1
    ) -> Iterator[None]:
        """Models built inside draw each layer's weights from the seed and the layer's global number.

        The arguments matter below the reference layout's TP size, T.

        Args:
            sequence_parallel: whether that layout has it. By default the config says, which it cannot at TP=1.
            vocab_multiple: the vocabulary is padded to a multiple of T times this.
        """
        with self._streams.initialising(), Patches() as patches:
            if self._shards:
                self._shards.hook_construction(sequence_parallel, vocab_multiple, patches)
            if self._reference.ep is None and self._groups.ep.size() > 1:
                experts.initialise_as_one_rank(self._groups.ep.rank(), patches)
                experts.send_tokens_to_their_experts(patches)
            yield
        self._initialised = True

    def attach(self, model: Sequence[Any], optimizer: Any) -> None:
        """Take over gradients and dropout in `model`, a list of DDP chunks, and the optimizer's gradient norm."""
        if self._passes is not None:
            raise DeterminismError("This LayoutInvariance is attached already. Call detach() first.")
        groups = self._groups
        for chunk in model:
            _check_chunk(chunk)
        if not self._initialised:
            warnings.warn(
                "The model was not built under initialising(), so its weights depend on the layout unless "
                "they come from a checkpoint.",
                DeterminismWarning,
                stacklevel=2,
            )
        if len(model) > 1:
            batches.check_virtual_stages(self._reference, self._launch, groups.pp.size())
        asked = Guarantee.LAYOUT.as_args()
        determinism.enable_deterministic_mode(asked, model[0].config, model[0].ddp_config, optimizer.config)

        self._reference.check_model(model[0].config, self._launch)
        by_source = self._reference.ep is None and self._launch.ep > 1
        is_replay = self._shards or by_source or self._reference.dp != self._launch.dp
        if is_replay and (found := (features.GRAPHS | features.DEFERRED).find([model[0].config])):
            raise DeterminismError(
                f"{found.name} holds only on a launch that is its own reference layout. Turn it off here, which "
                "changes no bit."
            )
        if self._shards:
            self._shards.attach(model, self._patches)
        self._passes = Passes(
            model, groups, self._reference, self._total, self._grid, self._patches, self._lockstep
        )
        self._norms, self._optimizer = Norms(model, optimizer, groups, self._patches), optimizer
        self._streams.attach(model, self._patches)
        self._patches.set(model[0], "is_layout_invariant", True)  # a Recorder looks for it
        if self._lockstep:
            self._patches.set(model[0], "order_of_microbatches", [n for each in self._rounds() for n in each])
            self._patches.set(model[0], "is_in_lockstep", True)
        elif not isinstance(self.microbatches, range):
            self._patches.set(model[0], "order_of_microbatches", self.microbatches)

    def detach(self) -> None:
        """Leave the model and the optimizer as they were before `attach`."""
        self._patches.undo()
        self._passes = self._norms = self._optimizer = None

    def forward_backward(self, schedule: Callable[..., Any], step: int, **arguments: Any) -> Reports:
        """Call one of Megatron's schedules with `arguments`, for the global batch of `step`.

        The last stage gets the loss function's reports in a form whose usual reduction is exact. Pairs of a sum
        and a token count come as the global totals on data-parallel rank 0, and as zeros elsewhere. Other
        reports come as the whole batch's list on every rank.
        """
        if self._passes is None:
            raise DeterminismError("Call attach(model, optimizer) before the first step.")
        mine = self.microbatches
        if arguments.setdefault("num_microbatches", len(mine)) != len(mine):
            raise DeterminismError(
                f"This rank has {len(mine)} of the {self._total} microbatches, and the schedule was given "
                f"{arguments['num_microbatches']}. Keep the batch size fixed, and leave num_microbatches out."
            )
        if self._lockstep:
            mine = self._lockstep.computed(self._rounds())
        if arguments.get("forward_only"):
            return self._forward(schedule, step, mine, self._total, arguments)
        seeding = functools.partial(self._streams.seeding, step, mine, arguments.pop("forward_step_func"))
        with self._running(schedule, mine, arguments) as schedule:
            reports = self._passes.run(schedule, seeding, self._shift(arguments), arguments)
        return self._combine(reports, mine, self._total)

    def evaluate(self, schedule: Callable[..., Any], index: int, **arguments: Any) -> Reports:
        """Call a schedule forward only, on a batch of any size that is split as Megatron's sampler splits it.

        `index` counts the batches of one evaluation. The reports come as from `forward_backward`.
        """
        dp = self._groups.dp
        total = arguments["num_microbatches"] * dp.size()
        mine: Sequence[int] = range(dp.rank(), total, dp.size())
        if lockstep := self._lockstep:
            rounds = lockstep.share(total, total)
            batches = lockstep.redistributed(arguments["data_iterator"], len(mine), lockstep.loaded(rounds))
            mine, arguments["data_iterator"] = lockstep.computed(rounds), batches
        return self._forward(schedule, -2 - index, mine, total, {**arguments, "forward_only": True})

    def params_norm(self) -> float:
        """The norm of the optimizer's main parameters."""
        if self._norms is None:
            raise DeterminismError("Call attach(model, optimizer) before params_norm().")
        return self._norms.params_norm()

    def _ranks(self) -> tuple[int, int]:
        """For `Streams`, as the shard that is running would have them at the reference layout."""
        group = self._shards.group if self._shards else functools.partial(getattr, self._groups)
        experts, ep_rank = group("expt_tp"), group("ep").rank() if self._reference.ep else 0
        return group("tp").rank(), experts.rank() + experts.size() * ep_rank

    def _forward(
        self,
        schedule: Callable[..., Any],
        step: int,
        mine: Sequence[int],
        total: int,
        arguments: dict[str, Any],
    ) -> Reports:
        with (
            self._running(schedule, mine, arguments) as schedule,
            self._streams.seeding(step, mine, arguments["forward_step_func"]) as forward,
            Patches() as patches,
        ):
            schedules.hook(total * self._cp, contextlib.nullcontext, patches)
            reports = schedule(**{**arguments, "forward_step_func": forward})
        return reports if arguments.get("collect_non_loss_data") else self._combine(reports, mine, total)

    def _rounds(self) -> list[range]:
        assert self._lockstep
        return self._lockstep.share(self._total, self._reference.dp or self._total)

    def _running(
        self, schedule: Callable[..., Any], mine: Sequence[int], arguments: dict[str, Any]
    ) -> contextlib.AbstractContextManager[Callable[..., Any]]:
        if not self._lockstep:
            return contextlib.nullcontext(schedule)
        arguments["num_microbatches"] = len(mine) // len(self._lockstep.cp_ranks)
        model = arguments["model"]
        return self._lockstep.running(model if isinstance(model, list) else [model], schedule)

    def _combine(self, reports: Reports, mine: Sequence[int], total: int) -> Reports:
        if reports and self._lockstep:
            return losses.combine(reports, mine, total, self._groups.dp_cp, self._lockstep.cp_ranks, self._cp)
        return losses.combine(reports, mine, total, self._groups.dp) if reports else reports

    def _shift(self, arguments: dict[str, Any]) -> int:
        """The power of two by which this step's gradients exceed their final size, until Megatron scales them."""
        assert self._passes is not None
        factor = float(self._optimizer.get_loss_scale()) if self._optimizer.config.fp16 else 1.0
        if self._passes.config.calculate_per_token_loss:
            factor *= self._total * arguments["micro_batch_size"] * arguments["seq_length"]
        return math.frexp(factor)[1] - 1


def _check_chunk(chunk: Any) -> None:
    if not hasattr(chunk, "bucket_groups"):
        raise DeterminismError(
            f"Layout invariance works inside Megatron's DistributedDataParallel, and got {type(chunk).__name__}. "
            "Wrap each chunk in it, and pass them as a list."
        )
    root = language_models.roots_of(chunk)[0]
    models.check_class([kind.__name__ for kind in type(root).__mro__])
    layers = getattr(getattr(root, "decoder", None), "layers", None)
    if (
        not classes.is_a(root, "LanguageModule")
        or layers is None
        or not all(classes.is_a(layer, *language_models.LAYERS) for layer in layers)
    ):
        raise models.not_covered(type(root).__name__)
