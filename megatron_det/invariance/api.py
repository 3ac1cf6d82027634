"""`LayoutInvariance`: what a trainer calls to get the same bits on any number of ranks."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron_det import determinism
from megatron_det.collectives import is_fixed_order
from megatron_det.compat.megatron import ddp, parameters
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError, DeterminismWarning
from megatron_det.guarantee import Guarantee
from megatron_det.invariance import batches, losses
from megatron_det.invariance.gradients import Gradients
from megatron_det.invariance.norms import Norms
from megatron_det.invariance.randomness import Streams


class LayoutInvariance:
    """Makes Megatron's DDP, schedules and optimizer independent of the DP, PP and VPP sizes.

    Build the model under `initialising()`, `attach` it with its optimizer, and run each step's schedule
    through `forward_backward`. Every rank makes each call.

    Args:
        groups: the fixed-order collection that the model is built on.
        seed: decides the initial weights and the dropout.
        num_microbatches: in one global batch, over all data-parallel ranks.
        grid: gradients are rounded to multiples of 2**-grid.
    """

    def __init__(
        self, groups: Any, *, seed: int, num_microbatches: int, grid: int = batches.DEFAULT_GRID
    ) -> None:
        batches.check_grid(grid)
        batches.check_data_parallel_size(groups.dp_cp.size(), num_microbatches)
        if not is_fixed_order(groups.tp):
            raise DeterminismError(
                "Layout invariance needs fixed-order groups. Pass the collection's `.deterministic`."
            )
        determinism.enable_deterministic_mode(Guarantee.LAYOUT.as_args())
        self._groups, self._total, self._grid = groups, num_microbatches, grid
        self._streams = Streams(seed, groups.tp.rank())
        self._patches = Patches()
        self._gradients: Gradients | None = None
        self._norms: Norms | None = None
        self._initialised = False

    @property
    def microbatches(self) -> range:
        """This rank's microbatches of each global batch, in order, as Megatron's sampler assigns them."""
        return range(self._groups.dp_cp.rank(), self._total, self._groups.dp_cp.size())

    @contextlib.contextmanager
    def initialising(self) -> Iterator[None]:
        """Models built inside draw each layer's weights from the seed and the layer's global number."""
        with self._streams.initialising():
            yield
        self._initialised = True

    def attach(self, model: Sequence[Any], optimizer: Any) -> None:
        """Take over gradients and dropout in `model`, a list of DDP chunks, and the optimizer's gradient norm."""
        if self._gradients is not None:
            raise DeterminismError("This LayoutInvariance is attached already. Call detach() first.")
        for chunk in model:
            _check_chunk(chunk)
        if not self._initialised:
            warnings.warn(
                "The model was not built under initialising(), so its weights depend on the layout unless "
                "they come from a checkpoint.",
                DeterminismWarning,
                stacklevel=2,
            )
        config = model[0].config
        if len(model) > 1:
            batches.check_data_parallel_size(
                self._groups.dp_cp.size(), self._total, multiple=self._groups.pp.size()
            )
        asked = Guarantee.LAYOUT.as_args()
        determinism.enable_deterministic_mode(asked, config, model[0].ddp_config, optimizer.config)

        self._gradients = Gradients(model, self._groups, self._grid, self._patches)
        self._norms = Norms(optimizer, self._groups, self._patches)
        self._streams.attach(model, self._patches)
        self._patches.set(model[0], "is_layout_invariant", True)  # a Recorder looks for it

    def detach(self) -> None:
        """Leave the model and the optimizer as they were before `attach`."""
        self._patches.undo()
        self._gradients = self._norms = None

    def forward_backward(
        self, schedule: Callable[..., Any], step: int, **arguments: Any
    ) -> list[dict[str, Any]]:
        """Call one of Megatron's schedules with `arguments`, for the global batch of `step`.

        The last stage gets the loss function's reports in a form whose usual reduction is exact. Pairs of a sum
        and a token count come as the global totals on data-parallel rank 0, and as zeros elsewhere. Other
        reports come as the whole batch's list on every rank.
        """
        if self._gradients is None:
            raise DeterminismError("Call attach(model, optimizer) before the first step.")
        mine = self.microbatches
        if arguments.setdefault("num_microbatches", len(mine)) != len(mine):
            raise DeterminismError(
                f"This rank has {len(mine)} of the {self._total} microbatches, and the schedule was given "
                f"{arguments['num_microbatches']}. Keep the batch size fixed, and leave num_microbatches out."
            )
        if not arguments.get("forward_only"):
            self._gradients.begin(self._total)
        with (
            self._streams.seeding(step, mine, arguments["forward_step_func"]) as forward_step,
            Patches() as patches,
        ):
            ddp.scale_losses_by(self._total, patches)
            reports = schedule(**{**arguments, "forward_step_func": forward_step})
        return losses.combine(reports, self._total, self._groups.dp_cp) if reports else reports

    def params_norm(self) -> float:
        """The norm of the optimizer's main parameters."""
        if self._norms is None:
            raise DeterminismError("Call attach(model, optimizer) before params_norm().")
        return self._norms.params_norm()


def _check_chunk(chunk: Any) -> None:
    if not hasattr(chunk, "bucket_groups"):
        raise DeterminismError(
            f"Layout invariance works inside Megatron's DistributedDataParallel, and got {type(chunk).__name__}. "
            "Wrap each chunk in it, and pass them as a list."
        )
    root = parameters.global_modules([chunk])[0][1]
    layers = getattr(getattr(root, "decoder", None), "layers", None)
    if (
        not parameters.is_a(root, "LanguageModule")
        or layers is None
        or not all(parameters.is_a(layer, "TransformerLayer") for layer in layers)
    ):
        raise DeterminismError(
            f"Layout invariance covers language models with one decoder of TransformerLayers, such as GPTModel, "
            f"and got {type(root).__name__}. Use --deterministic-collectives instead."
        )
