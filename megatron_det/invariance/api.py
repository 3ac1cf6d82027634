"""`LayoutInvariance`: what a trainer calls to get the same bits on any number of ranks."""

import collections
import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_det import determinism
from megatron_det.collectives import is_fixed_order
from megatron_det.compat.megatron import ddp, optimizers, parameters
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError, DeterminismWarning
from megatron_det.invariance import batches, norms
from megatron_det.invariance.gradients import Gradients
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
        determinism.enable_deterministic_mode(types.SimpleNamespace(layout_invariant=True))
        self._groups, self._total, self._grid = groups, num_microbatches, grid
        self._streams = Streams(seed, groups.tp.rank())
        self._patches = Patches()
        self._gradients: Gradients | None = None
        self._optimizer: Any = None
        self._initialised = False
        self._step: int | None = None

    @property
    def microbatches(self) -> range:
        """This rank's microbatches of each global batch, in order, dealt as Megatron's sampler deals them."""
        return range(self._groups.dp_cp.rank(), self._total, self._groups.dp_cp.size())

    @contextlib.contextmanager
    def initialising(self) -> Iterator[None]:
        """Models built inside draw each layer's weights from the seed and the layer's global number."""
        with Patches() as patches:
            ddp.announce_construction(lambda place: self._streams.seed(-1, 0, place), patches)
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
        asked = types.SimpleNamespace(layout_invariant=True)
        determinism.enable_deterministic_mode(asked, config, model[0].ddp_config, optimizer.config)

        self._optimizer = optimizer
        self._gradients = Gradients(model, self._groups, self._grid, self._patches)
        self._patches.set(optimizer, "get_grad_norm", functools.partial(self._norm, lambda main: main.grad))
        self._patches.set(optimizer, "count_zeros", self._count_zeros)
        for _, module in parameters.global_modules(model):
            if parameters.is_a(module, "TransformerLayer"):
                self._patches.keep(module.register_forward_pre_hook(self._seed_layer))

    def detach(self) -> None:
        """Leave the model and the optimizer as they were before `attach`."""
        self._patches.undo()
        self._gradients = self._optimizer = None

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
        forward_step = arguments["forward_step_func"]
        waiting: dict[Any, Iterator[int]] = collections.defaultdict(lambda: iter(mine))  # for each chunk

        def seeded_forward_step(data: Any, chunk: Any, *args: Any, **kwargs: Any) -> Any:
            self._streams.seed(step, next(waiting[chunk]), "embedding")
            return forward_step(data, chunk, *args, **kwargs)

        if not arguments.get("forward_only"):
            self._gradients.begin(self._total)
        with Patches() as patches:
            patches.set(self, "_step", step)
            ddp.scale_losses_by(self._total, patches)
            reports = schedule(**{**arguments, "forward_step_func": seeded_forward_step})
        return self._combine(reports) if reports else reports

    def params_norm(self) -> float:
        """The norm of the optimizer's main parameters."""
        return self._norm(lambda main: main)

    def _norm(self, tensor_of: Callable[[torch.Tensor], torch.Tensor | None]) -> float:
        return norms.exact_norm(self._own_share(tensor_of), (self._groups.dp_cp, self._groups.mp))

    def _count_zeros(self) -> int:
        return norms.count_zeros(
            self._own_share(lambda main: main.grad), (self._groups.dp_cp, self._groups.mp)
        )

    def _own_share(self, tensor_of: Callable[[torch.Tensor], torch.Tensor | None]) -> list[torch.Tensor]:
        mains = [
            main for part in optimizers.parts(self._optimizer) for main in optimizers.counted_parameters(part)
        ]
        tensors = [tensor for main in mains if (tensor := tensor_of(main)) is not None]
        if self._optimizer.config.use_distributed_optimizer:
            return tensors
        return norms.share_of(tensors, self._groups.dp_cp)

    def _seed_layer(self, layer: Any, args: Any) -> None:
        if self._step is not None:
            microbatch, split = self._streams.current_microbatch(), layer.config.sequence_parallel
            self._streams.seed(self._step, microbatch, layer.layer_number, split=split)

    def _combine(self, reports: list[dict[str, Any]]) -> list[dict[str, Any]]:
        group, tables = self._groups.dp_cp, {}
        for key in reports[0]:
            rows = torch.stack([torch.as_tensor(report[key]).detach().reshape(-1) for report in reports])
            tables[key] = rows.new_zeros(self._total, rows.shape[1])
            tables[key][group.rank() :: group.size()] = rows
            dist.all_reduce(tables[key], group=group)  # each row has one term
        if all(table.shape[1] == 2 for table in tables.values()):
            totals = {key: table.sum(0, dtype=torch.float64).to(table.dtype) for key, table in tables.items()}
            return [
                {key: torch.zeros_like(total) if group.rank() else total for key, total in totals.items()}
            ]
        if any(table.shape[1] == 2 for table in tables.values()):
            raise DeterminismError(
                f"The loss function mixes (sum, tokens) pairs with other reports in {sorted(tables)}, so they "
                "cannot be averaged in one order. Report every value as a pair."
            )
        return [{key: table[row].squeeze() for key, table in tables.items()} for row in range(self._total)]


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
