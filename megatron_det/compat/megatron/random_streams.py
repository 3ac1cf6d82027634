"""Every random stream of this rank, as values that `torch.load(weights_only=True)` reads.

Megatron's checkpoints keep one data-parallel rank's streams for all: torch_dist before 0.21, and the other
formats in every version. Ranks differ at least in the expert-parallel stream.
"""

import random
from typing import Any

import numpy
import torch


def take() -> dict[str, Any]:
    from megatron.core import tensor_parallel

    numpy_state: Any = numpy.random.get_state()
    tracked = tensor_parallel.get_cuda_rng_tracker().get_states()
    return {
        "python": random.getstate(),
        "numpy": (numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(),
        "tracker": {name: tensor_parallel.convert_cuda_rng_state(state) for name, state in tracked.items()},
    }


def restore(streams: dict[str, Any]) -> None:
    from megatron.core import tensor_parallel

    random.setstate(streams["python"])
    numpy.random.set_state(streams["numpy"])
    torch.set_rng_state(streams["torch"])
    torch.cuda.set_rng_state(streams["cuda"])
    tracker = tensor_parallel.get_cuda_rng_tracker()
    graph_safe = tensor_parallel.is_graph_safe_cuda_rng_tracker(tracker)
    tracker.set_states(
        {
            name: tensor_parallel.convert_cuda_rng_state(state, to_graphable=graph_safe)
            for name, state in streams["tracker"].items()
        }
    )
