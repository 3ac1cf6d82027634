"""What the self-test found. Free text is redacted as it comes in, so no form of the report has a private name."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from megatron_det.selftest.redaction import Names, redact

FORMAT_VERSION = 1
HELD, FAILED, SKIPPED = "held", "failed", "skipped"


@dataclasses.dataclass(frozen=True)
class Row:
    check: str
    result: str
    detail: str
    """One line: what was compared, what went wrong, or why it was skipped."""
    stand_ins: bool = False
    """Whether torch versions ran in place of a GPU's kernels."""
    error: str = ""


class Report:
    """`changed` is called after each new row."""

    def __init__(self, ranks: int, names: Names, changed: Callable[["Report"], object]) -> None:
        self.ranks, self._names, self._changed = ranks, names, changed
        self.finished = False
        self.platforms: list[dict[str, Any]] = []
        self.rows: list[Row] = []
        self.costs: list[dict[str, Any]] = []

    def add(self, check: str, result: str, text: str, *, stand_ins: bool = False) -> None:
        text = redact(text, self._names)
        self.rows.append(Row(check, result, text.partition("\n")[0], stand_ins, text * (result == FAILED)))
        self._changed(self)

    def add_platform(self, platform: Mapping[str, Any]) -> None:
        variables = {name: redact(value, self._names) for name, value in platform["environment"].items()}
        if (entry := {**platform, "environment": variables}) not in self.platforms:
            self.platforms.append(entry)

    def count(self, result: str) -> int:
        return sum(row.result == result for row in self.rows)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "finished": self.finished,
            "holds": self.finished and bool(self.count(HELD)) and not self.count(FAILED),
            "ranks": self.ranks,
            "platforms": self.platforms,
            "checks": [dataclasses.asdict(row) for row in self.rows],
            "costs": self.costs,
        }
