"""NCCL's grammar for NCCL_ALGO and NCCL_PROTO (2.24 and later), and which algorithms repeat."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_det.guarantee import Guarantee
from megatron_det.rules.machine import Machine
from megatron_det.rules.report import Objection, refuse, warn

FUNCTIONS = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")
ALGORITHMS = ("Tree", "Ring", "CollNetDirect", "CollNetChain", "NVLS", "NVLSTree", "PAT")
PROTOCOLS = ("LL", "LL128", "Simple")

_IMPLEMENTED = {
    "Broadcast": {"Ring"},
    "Reduce": {"Ring"},
    "AllGather": {"Ring", "CollNetDirect", "NVLS", "PAT"},
    "ReduceScatter": {"Ring", "CollNetDirect", "NVLS", "PAT"},
    "AllReduce": set(ALGORITHMS) - {"PAT"},
}
_SUMS = ("Reduce", "ReduceScatter", "AllReduce")
_REPEATABLE = {"Ring", "CollNetDirect", "CollNetChain"}
_HOPPER = "sm_90"
LIBRARY_FOLDERS = (
    "/usr/lib",
    "/usr/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
    "/usr/local/lib",
)


class GrammarError(ValueError):
    """NCCL would fail to create a communicator with this value."""


@dataclass(frozen=True)
class Choice:
    """What one function may use, and whether the user listed it or only left it in."""

    allowed: frozenset[str]
    listed: bool = False
    #: Whether any entry applies to the function.
    given: bool = True


def parse(value: str, names: tuple[str, ...]) -> dict[str, Choice]:
    """Each function's choice under `[function:][^]name,name;...`, split as NCCL's `strtok` splits it."""
    choices = dict.fromkeys(FUNCTIONS, Choice(frozenset(names), given=False))
    for position, entry in enumerate(value.split(";")):
        if not entry:
            continue
        parts = [part for part in entry.split(":") if part]
        if not parts:
            raise GrammarError(f"the entry {entry!r} is empty")
        if len(parts) == 1 and position > 0:
            raise GrammarError(f"only the first entry may omit the function, and {entry!r} does")
        functions = FUNCTIONS if len(parts) == 1 else (_spelling(parts[0], FUNCTIONS),)
        items = parts[0] if len(parts) == 1 else parts[1]
        named = frozenset(_spelling(item, names) for item in items.removeprefix("^").split(",") if item)
        choice = Choice(frozenset(names) - named) if items.startswith("^") else Choice(named, listed=True)
        choices.update(dict.fromkeys(functions, choice))
    return choices


def _spelling(word: str, names: tuple[str, ...]) -> str:
    for name in names:
        if word.isascii() and word.lower() == name.lower():
            return name
    if word != word.strip():
        raise GrammarError(f"{word!r} has white space, which NCCL does not trim")
    if word.startswith("^"):
        raise GrammarError(f"'^' counts only at the start of a list, not in {word!r}")
    raise GrammarError(f"{word!r} is not one of {', '.join(names)}")


def judge_algorithms(value: str, guarantee: Guarantee, machine: Machine) -> Objection | None:
    try:
        choices = parse(value, ALGORITHMS)
    except GrammarError as error:
        return refuse(f"NCCL cannot parse it: {error}. Set NCCL_ALGO=Ring.")
    usable = {function: choices[function].allowed & _IMPLEMENTED[function] for function in FUNCTIONS}
    stranded = ", ".join(function for function in FUNCTIONS if not usable[function])
    if guarantee >= Guarantee.COLLECTIVES:
        if stranded:
            return refuse(
                f"NCCL has no algorithm left for {stranded}, and would fail there. Allow Ring too, "
                "as in NCCL_ALGO=Ring,Tree."
            )
        return None

    fix = "Set NCCL_ALGO=Ring" + ("." if stranded else " or pass --deterministic-collectives.")
    possible = {name for function in _SUMS for name in usable[function]} - _REPEATABLE
    listed = {name for function in _SUMS if choices[function].listed for name in usable[function]}
    reasons = []
    if unsafe := listed & possible - {"NVLS"}:
        reasons.append(f"the summation order of {_join(unsafe)} can change between runs")
    if "NVLS" in possible and _HOPPER in machine.chips:
        reasons.append("it allows NVLS, whose sums on Hopper do not repeat under some drivers")
    if stranded:
        reasons.append(f"NCCL has no algorithm left for {stranded}")
    if reasons:
        return refuse(f"{', and '.join(reasons)}. {fix}")
    if possible:
        verb = "remains" if len(possible) == 1 else "remain"
        return warn(f"{_join(possible)} {verb} possible, so the bits rest on what NCCL picks. {fix}")
    return None


def judge_protocols(value: str) -> Objection | None:
    try:
        choices = parse(value, PROTOCOLS)
    except GrammarError as error:
        return refuse(f"NCCL cannot parse it: {error}. Unset it, or set NCCL_PROTO=Simple.")
    if stranded := ", ".join(function for function in FUNCTIONS if not choices[function].allowed):
        return refuse(f"NCCL has no protocol left for {stranded}. Unset it, or set NCCL_PROTO=Simple.")
    return None


def judge_ll128(value: str) -> Objection | None:
    """NCCL uses LL128 only where the hardware is safe for it, unless a list allows it."""
    if any(choice.given and "LL128" in choice.allowed for choice in parse(value, PROTOCOLS).values()):
        return warn(
            "it forces LL128 on, also on hardware where NCCL would not use it because it can corrupt data. "
            "Unset it, or exclude LL128 too, as in NCCL_PROTO=Simple."
        )
    return None


def judge_default_tuner(env: Mapping[str, str], guarantee: Guarantee, machine: Machine) -> Objection | None:
    """Without NCCL_TUNER_PLUGIN, the library still loads a tuner of the default name."""
    name = "librccl-tuner.so" if machine.rocm else "libnccl-tuner.so"
    folders = [*filter(None, env.get("LD_LIBRARY_PATH", "").split(":")), *LIBRARY_FOLDERS]
    found = next((path for folder in folders if os.path.exists(path := Path(folder, name))), None)
    if found is None or guarantee >= Guarantee.COLLECTIVES:
        return None
    return warn(
        f"{found} is loaded by default, and can choose a summation order despite NCCL_ALGO. "
        "Set NCCL_TUNER_PLUGIN=none or pass --deterministic-collectives."
    )


def _join(algorithms: set[str]) -> str:
    *others, last = sorted(algorithms, key=ALGORITHMS.index)
    return f"{', '.join(others)} and {last}" if others else last
