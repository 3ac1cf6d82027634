"""What a name in a step's line stands for."""

import functools
import re
from collections.abc import Iterable

STATE, AUX_STATE = "state", "aux-state"
DIGESTS = (STATE, AUX_STATE)
DATA, FORWARD_DATA, OUTPUTS = "data", "forward-only-data", "forward-only"
INPUTS = (FORWARD_DATA, OUTPUTS, DATA)
"""Digests of what a step consumed. A trainer's own metric may have such a name, and is then a number."""
FINAL_STATE, OTHER_MODULES = "final-state", "other-modules"
FINAL_DIGESTS = (FINAL_STATE, OTHER_MODULES)
"""These are in no step's line, but in the launch that has ended."""

_EVALUATIONS = ("validation ", "test ")
# The order in which a step computes them. Other metrics come after the loss, and evaluation results last.
_ORDER = {FORWARD_DATA: -3, OUTPUTS: -2, DATA: -1}
_ORDER |= {"lm loss": 0, "grad-norm": 2, "num-zeros": 3, "params-norm": 4, STATE: 5, AUX_STATE: 6}
_MEASURED = {"time", "throughput", "mem", "memory"}
# A name such as "memory loss" or "time-embedding-norm" is a result, whatever other words it has.
_COMPUTED = {
    *("loss", "losses", "ppl", "perplexity", "accuracy", "acc", "error", "score", "reward", "entropy", "kl"),
    *("norm", "grad", "gradient", "weight", "weights", "logits", "embedding", "gate", "zeros"),
}


@functools.lru_cache(maxsize=4096)
def is_measurement(metric: str) -> bool:
    """Whether the metric is a time or an amount of memory, which never repeats."""
    words = set(re.split(r"[-_/ ]", metric.lower()))
    return bool(words & _MEASURED) and not words & _COMPUTED


def is_evaluation(metric: str) -> bool:
    return metric.startswith(_EVALUATIONS)


def in_order(metrics: Iterable[str]) -> list[str]:
    return sorted(metrics, key=lambda metric: (_ORDER.get(metric, 7 if is_evaluation(metric) else 1), metric))
