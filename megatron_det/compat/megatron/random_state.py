"""Every random generator that a Megatron model draws from."""

import random
import sys
from collections.abc import Callable
from typing import Any

import numpy
import torch


def save() -> Callable[[], None]:
    """Save the states of Python, NumPy, torch and Megatron's tracker. The result puts them back."""
    python, host, numpy_state = random.getstate(), torch.get_rng_state(), numpy.random.get_state()
    # Only this rank's device: asking another would create a context there.
    device = torch.cuda.get_rng_state() if torch.cuda.is_available() else None
    tracker = tracker_in_use()
    tracked = {} if tracker is None else dict(tracker.get_states() or {})
    values = {name: _value(state) for name, state in tracked.items()}

    def restore() -> None:
        random.setstate(python)
        numpy.random.set_state(numpy_state)
        torch.set_rng_state(host)
        if device is not None:
            torch.cuda.set_rng_state(device)
        for name, state in tracked.items():
            # A tracker for CUDA graphs holds generators, which advance in place.
            if isinstance(state, torch.Generator):
                state.set_state(values[name])
        if tracked:
            tracker.set_states(dict(tracked))

    return restore


def as_data() -> dict[str, Any]:
    """The same states as values that `torch.load(weights_only=True)` reads. Checkpoints and captures hold them."""
    kind, keys, *rest = numpy.random.get_state()
    tracker = tracker_in_use()
    return {
        "python": random.getstate(),
        "numpy": (kind, numpy.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "tracker": {
            name: _value(state).clone() for name, state in ((tracker and tracker.get_states()) or {}).items()
        },
    }


def from_data(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    numpy.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if states["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])
    if states["tracker"] and (module := sys.modules.get("megatron.core.tensor_parallel.random")):
        tracker = module.get_cuda_rng_tracker()
        held = tracker.get_states() or {}
        tracker.set_states(
            {
                name: held[name].set_state(state)
                if isinstance(held.get(name), torch.Generator)
                else state.clone()
                for name, state in states["tracker"].items()
            }
        )


def tracker_in_use() -> Any:
    # `get_cuda_rng_tracker` would create one, and so decide its kind for the rest of the process.
    module = sys.modules.get("megatron.core.tensor_parallel.random")
    return getattr(module, "_CUDA_RNG_STATE_TRACKER", None)


def _value(state: Any) -> Any:
    return state.get_state() if isinstance(state, torch.Generator) else state
