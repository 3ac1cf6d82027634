"""The device's default generator, for the trackers that suit CUDA graphs."""

from typing import Any

import torch


class DeviceGenerator:
    """Such a tracker points the default generator at one of its own, which then advances in place.

    The CPU's generator cannot share a state, so the states are copied whenever it is pointed elsewhere.
    """

    def __init__(self) -> None:
        self._current = torch.Generator()

    def graphsafe_get_state(self) -> torch.Generator:
        return self._current.set_state(torch.get_rng_state())

    def graphsafe_set_state(self, other: torch.Generator) -> None:
        self.graphsafe_get_state()
        self._current = other
        torch.set_rng_state(other.get_state())

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.default_generator, name)
