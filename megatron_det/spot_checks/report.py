"""What a failed check tells the operator. Nothing here imports torch."""

import dataclasses
import json
from pathlib import Path

from megatron_det.files import write_atomically
from megatron_det.text import name_ranks

FILE, FORMAT_VERSION = "spot-check.json", 1


@dataclasses.dataclass(frozen=True)
class Failure:
    step: int
    ranks: list[int]
    hosts: list[str]
    devices: list[str]
    module: str
    phase: str
    repeats: bool
    last_passed_step: int | None
    last_passed_checkpoint: int | None
    """Its step."""
    capture: str | None

    def write(self, folder: Path) -> None:
        content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_atomically(folder / FILE, json.dumps(content, indent=1) + "\n")

    def __str__(self) -> str:
        who = name_ranks(self.ranks) if len(self.ranks) == 1 else f"one of {name_ranks(self.ranks)}"
        step, saved = self.last_passed_step, self.last_passed_checkpoint
        lines = [
            f"The spot check at step {self.step} failed: {who} computes wrongly.",
            *(
                f"  Rank {r}: {host}, {device}"
                for r, host, device in zip(self.ranks, self.hosts, self.devices, strict=True)
            ),
            f"  Where: {self.module or 'the model'}, {self.phase}. "
            f"It {'repeats' if self.repeats else 'does not repeat'}.",
            f"  Last check that passed: {'none' if step is None else f'step {step}'}. "
            f"Last checkpoint that passed one: {'none' if saved is None else f'step {saved}'}.",
        ]
        return "\n".join(
            lines + [f"  On that machine, run: megatron-det replay {self.capture}"] * bool(self.capture)
        )
