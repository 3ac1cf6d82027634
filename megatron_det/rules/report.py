"""What the rules found."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from megatron_det.errors import DeterminismError
from megatron_det.guarantee import Guarantee


class Verdict(enum.StrEnum):
    OK = "ok"
    WARNING = "warning"
    REFUSED = "refused"


class Objection(NamedTuple):
    """What is wrong with a value: why it matters, then what to type."""

    verdict: Verdict
    text: str


def refuse(text: str) -> Objection:
    return Objection(Verdict.REFUSED, text)


def warn(text: str) -> Objection:
    return Objection(Verdict.WARNING, text)


@dataclass(frozen=True)
class Finding:
    """One rule applied to one setting. `export` marks a value that has yet to enter the environment."""

    name: str
    value: str | None
    source: str
    verdict: Verdict = Verdict.OK
    text: str = ""
    export: bool = False

    @property
    def message(self) -> str:
        if self.value is None:
            return f"{self.name}: {self.text}"
        plain = self.value.isprintable() and self.value and " " not in self.value
        return f"{self.name}={self.value if plain else repr(self.value)} (from {self.source}): {self.text}"


@dataclass(frozen=True)
class Report:
    guarantee: Guarantee
    findings: tuple[Finding, ...]

    @property
    def defaults(self) -> dict[str, str]:
        """The variables to add to the environment."""
        return {f.name: f.value for f in self.findings if f.export and f.value is not None}

    def messages(self, verdict: Verdict) -> list[str]:
        return [finding.message for finding in self.findings if finding.verdict is verdict]

    def raise_if_refused(self) -> None:
        if violations := self.messages(Verdict.REFUSED):
            raise DeterminismError(violations)
