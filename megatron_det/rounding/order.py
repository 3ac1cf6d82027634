"""What `compare` asks of a launch's probe. It travels in the request. Nothing here imports torch."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

from megatron_det.files import write_atomically

_FACTS = "facts.json"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Order:
    steps: int
    """The launch ends after so many."""
    folder: str = ""
    """For the sketches. With none, the launch runs as it is."""
    first: str | None = None
    """The folder of the first version's launch, whose weights and routing this one takes."""
    noise: float = 0
    dropout: bool = True

    @functools.cached_property
    def facts_of_the_first(self) -> dict[str, Any]:
        return json.loads(Path(self.first, _FACTS).read_text()) if self.first else {}


def leave_facts(folder: Path, facts: dict[str, Any]) -> None:
    write_atomically(folder / _FACTS, json.dumps(facts))
