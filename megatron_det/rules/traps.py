"""Settings that are accepted with a warning, because the libraries' source shows a way for them to fail."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from megatron_det.compat import probes
from megatron_det.rules.conditions import Condition, machine_has, on
from megatron_det.rules.features import DELAYED_SCALING
from megatron_det.rules.report import Finding, Verdict


@dataclass(frozen=True)
class Trap:
    """It applies under every guarantee, unless the variable `unless` is 1."""

    name: str
    when: Condition
    reason: str
    fix: str
    unless: str = ""


def check_traps(configs: Sequence[object], env: Mapping[str, str]) -> list[Finding]:
    return [
        Finding(match.name, str(match.value), match.source, Verdict.WARNING, f"{trap.reason} {trap.fix}")
        for trap in TRAPS
        if env.get(trap.unless) != "1"
        if (match := trap.when.find(configs))
    ]


_CHECKPOINTS = on("save", "load")

# fmt: off
TRAPS = (
    Trap("loading delayed-scaling state",
         DELAYED_SCALING & _CHECKPOINTS & machine_has(lambda: probes.engine_refuses_pickles()),
         "Transformer Engine saves delayed scaling's state as a pickle, and from 2.17.1 refuses to load it, "
         "because a pickle can run any code.",
         "To resume from a checkpoint that you trust, set NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE=1.",
         unless="NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE"),
)
# fmt: on
