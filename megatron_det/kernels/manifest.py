"""Every kernel that Megatron or this package dispatches, with its replay test. It imports no torch.

The entries are in `families`. A status is never written down: it follows from an entry's cases and from the
recorded GPU runs.
"""

import functools
from typing import Any

from megatron_det.kernels import records
from megatron_det.kernels.entry import TORCH, Case, Entry, Mode, Status
from megatron_det.kernels.families import FAMILIES
from megatron_det.kernels.syntax import module_name


@functools.cache
def entries() -> tuple[Entry, ...]:
    return tuple(entry for family in FAMILIES for entry in family.entries.values())


@functools.cache
def cases() -> dict[str, Case]:
    return {case.id: case for entry in entries() for case in entry.cases}


def releases_of(entry: Entry) -> list[str]:
    """The known releases of megatron-core that have the kernel."""
    return [version for version, found in records.releases().items() if (entry.source, entry.name) in found]


def gpu_runs_of(entry: Entry) -> list[dict[str, Any]]:
    """The recorded runs that had this kernel, and in which all of its cases passed."""
    return [
        run
        for run in records.gpu_runs()
        if entry.cases
        and all(case.id in run["passed"] for case in entry.cases)
        and (
            not entry.source.startswith("megatron/") or run["platform"]["megatron-core"] in releases_of(entry)
        )
    ]


def status(entry: Entry) -> Status:
    if entry.refused:
        return Status.REFUSED
    if entry.exempt:
        return Status.EXEMPT
    if gpu_runs_of(entry):
        return Status.GPU
    on_cpu = any(Mode.CPU in case.modes for case in entry.cases)
    return Status.CPU if on_cpu else Status.AWAITING


def remark(entry: Entry) -> str:
    """Why it has its status, and what else a reader should know."""
    devices = sorted({run["platform"]["device"] for run in gpu_runs_of(entry)})
    return " ".join(filter(None, [entry.refused, entry.exempt, entry.note, *(f"{d}." for d in devices)]))


def summary(entry: Entry) -> dict[str, str]:
    return {"id": entry.id, "status": str(status(entry)), "remark": remark(entry)}


def lookup(name: str) -> list[Entry]:
    """The entries for an operator, a function or a module's class. It is empty for a name that has none.

    An operator is `aten::index_add`, `aten.index_add_.default` or `index_add`. A function or class is its bare or
    its full name. A class that is not a kernel itself gets its compiled methods, and given in full, the other
    kernels of its file too.
    """
    operator = name.removeprefix("torch.ops.").replace("::", ".").removeprefix("aten.")
    operator = operator.partition(".")[0].removesuffix("_")
    if found := [entry for entry in entries() if entry.source == TORCH and entry.name == f"aten::{operator}"]:
        return found
    full = name.replace(":", ".")
    own, parts, neighbours = [], [], []
    for entry in entries():
        module = module_name(entry.source)
        if full in (entry.name, f"{module}.{entry.name}"):
            own.append(entry)
        elif entry.name.startswith(f"{full}.") or f"{module}.{entry.name}".startswith(f"{full}."):
            parts += [entry] * (full.rpartition(".")[0] in ("", module) or full == module)
        elif full.rpartition(".")[0] == module and entry.source != TORCH and not entry.exempt:
            neighbours.append(entry)
    return own or parts + neighbours
