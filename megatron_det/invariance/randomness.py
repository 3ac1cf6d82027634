"""Random streams that follow the layer and the microbatch, and not the rank."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.invariance.hooks import language_models, layer_calls
from megatron_det.numerics.seeds import derive_seed

_SAME_ON_EVERY_TP_RANK, _EXPERTS = "data-parallel-rng", "expert-parallel-rng"


class Streams:
    """Seeds torch's generators, and those of Megatron's tracker, for one place in the run."""

    def __init__(self, seed: int, ranks: Callable[[], tuple[int, int]]) -> None:
        """`ranks` gives the tensor-parallel rank, and the rank among those that hold different experts or shards."""
        self._seed, self._ranks = seed, ranks
        self._scratch = torch.Generator(stack.device())
        self._step: int | None = None

    @contextlib.contextmanager
    def initialising(self) -> Iterator[None]:
        with Patches() as patches:
            language_models.hook_construction(lambda place: self.seed(-1, 0, place), patches)
            yield

    def attach(self, model: Sequence[Any], patches: Patches) -> None:
        places = {module: place for place, module in language_models.seeded_modules(model)}
        layer_calls.before(places, model[0].config, self._seed_layer, patches)
        if getattr(model[0].config, "fp4", None):
            layer_calls.after(places, self._seed_its_backward_pass, patches)

    @contextlib.contextmanager
    def seeding(
        self, step: int, microbatches: Sequence[int], forward_step: Callable[..., Any]
    ) -> Iterator[Callable[..., Any]]:
        """Around a schedule that runs these microbatches. Yields the forward step to give it."""
        waiting: dict[Any, Iterator[int]] = collections.defaultdict(
            lambda: iter(microbatches)
        )  # for each chunk

        def seeded_forward_step(data: Any, chunk: Any, *args: Any, **kwargs: Any) -> Any:
            self.seed(step, next(waiting[chunk]), "embedding")
            return forward_step(data, chunk, *args, **kwargs)

        with Patches() as patches:
            patches.set(self, "_step", step)
            yield seeded_forward_step

    def seed(self, step: int, microbatch: int, place: int | str, *, split: bool = False) -> None:
        """`split` gives each tensor-parallel rank a default stream of its own, for sequence parallelism."""
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        def seed_of(stream: str, rank: int) -> int:
            low = derive_seed(self._seed, step, microbatch, place, stream, rank)
            return microbatch << 32 | low & 0xFFFFFFFF

        tp_rank, expert_rank = self._ranks()
        ranks = {_SAME_ON_EVERY_TP_RANK: 0, _EXPERTS: expert_rank}
        tracker: Any = get_cuda_rng_tracker()
        tracker.set_states(
            {
                name: self._seeded(state, seed_of(name, ranks.get(name, tp_rank)))
                for name, state in tracker.get_states().items()
            }
        )
        # Last, since inside the fork of a tracker for CUDA graphs, the default generator is one of the tracker's.
        default = seed_of("default", tp_rank if split else 0)
        torch.default_generator.manual_seed(default)
        if stack.gpu_in_use():
            torch.cuda.manual_seed(default)

    def _seeded(self, state: Any, seed: int) -> Any:
        # A CUDA graph reads its seeds from the very generators that it was captured with.
        if isinstance(state, torch.Generator):
            return state.manual_seed(seed)
        return self._scratch.manual_seed(seed).get_state()

    def _seed_its_backward_pass(self, place: int | str, output: torch.Tensor) -> None:
        """NVFP4 rounds gradients stochastically, with numbers from the device's default generator."""
        if self._step is not None and output.requires_grad:
            microbatch = torch.default_generator.initial_seed() >> 32
            low = derive_seed(self._seed, self._step, microbatch, place, "rounding", self._ranks()[0])

            @output.register_hook
            def seed(_: torch.Tensor) -> None:
                torch.cuda.manual_seed(microbatch << 32 | low & 0xFFFFFFFF)

    def _seed_layer(self, place: int | str, layer: Any) -> None:
        if self._step is not None:
            # The microbatch is kept in the seed's upper half, so that recompute restores it with the generator.
            microbatch = torch.default_generator.initial_seed() >> 32
            self.seed(
                self._step, microbatch, place, split=layer.config.sequence_parallel and place != "embedding"
            )
