"""Random streams that follow the layer and the microbatch, and not the rank."""

from typing import Any

import torch

from megatron_det.compat import stack
from megatron_det.numerics.seeds import derive_seed

_SAME_ON_EVERY_TP_RANK = "data-parallel-rng"


class Streams:
    """Seeds torch's generators, and those of Megatron's tracker, for one place in the run."""

    def __init__(self, seed: int, tp_rank: int) -> None:
        self._seed, self._tp_rank = seed, tp_rank
        self._scratch = torch.Generator(stack.device())

    def seed(self, step: int, microbatch: int, place: int | str, *, split: bool = False) -> None:
        """`split` gives each tensor-parallel rank a default stream of its own, for sequence parallelism."""
        from megatron.core.tensor_parallel import get_cuda_rng_tracker

        def seed_of(stream: str, own: bool) -> int:
            low = derive_seed(self._seed, step, microbatch, place, stream, self._tp_rank if own else 0)
            return microbatch << 32 | low & 0xFFFFFFFF

        default = seed_of("default", split)
        torch.default_generator.manual_seed(default)
        if stack.gpu_in_use():
            torch.cuda.manual_seed(default)
        tracker: Any = get_cuda_rng_tracker()
        tracker.set_states(
            {
                name: self._scratch.manual_seed(seed_of(name, name != _SAME_ON_EVERY_TP_RANK)).get_state()
                for name in tracker.get_states()
            }
        )

    @staticmethod
    def current_microbatch() -> int:
        """The microbatch rides in the seed's upper half, so that recompute restores it with the generator."""
        return torch.default_generator.initial_seed() >> 32
