"""Checking what a step really ran against the manifest."""

import functools
import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import TYPE_CHECKING

from megatron_det.kernels import manifest, user_manifest
from megatron_det.kernels.entry import TORCH, Entry, Status
from megatron_det.kernels.scan import LIBRARIES, Kernel, Kind, read_source, scan
from megatron_det.kernels.syntax import module_name

if TYPE_CHECKING:
    from megatron_det.kernels.activity import Activity

UNREGISTERED = "unregistered"
#: What has no entry of its own, and needs none.
TORCHS_OWN, A_LIBRARYS_OWN, USERS_OWN = "part of torch", "part of a library", "in your manifest"

_NOT_READ = {"torch", "triton", "numpy", *sys.stdlib_module_names, *LIBRARIES}
_OTHER_LANGUAGES = {"tilelang", "cuda", "cutlass"}
_TORCH_NAMESPACES = re.compile(
    r"(aten|prims?|_?c10d\w*|profiler|inductor\w*|fsdp|_dtensor|streams|mkl\w*|onednn)::"
)
_LIBRARY_NAMESPACES = re.compile("|".join(sorted({"tex::", "te_", "DaoAILab::", *LIBRARIES})))


@dataclass(frozen=True, order=True)
class Dispatched:
    name: str
    status: str
    remark: str = ""

    @property
    def fails(self) -> bool:
        return self.status in (UNREGISTERED, Status.REFUSED)


def dispatched(activity: "Activity") -> Counter[Dispatched]:
    """Each kernel and operator that ran, with the number of its calls."""
    found: Counter[Dispatched] = Counter()
    for what, count in (*_kernels(activity), *_operators(activity)):
        found[what] += count
    return found


def _judged(name: str, entry: Entry | None, *, built_in: bool) -> Dispatched:
    if entry is None:
        return Dispatched(name, UNREGISTERED)
    if built_in or entry.refused or entry.exempt:
        return Dispatched(name, manifest.status(entry), manifest.remark(entry))
    return Dispatched(name, USERS_OWN if entry.test else UNREGISTERED, entry.test or "Its entry has no test.")


def _users_entry(near: Path, source: str | None, name: str) -> Entry | None:
    """From the manifest nearest to the file or folder `near`. Without `source`, `near` is the kernel's file."""
    if file := user_manifest.find([near]):
        source = source or Path(os.path.relpath(near, file.parent)).as_posix()
        return next((e for e in user_manifest.read(file) if (e.source, e.name) == (source, name)), None)
    return None


def _operators(activity: "Activity") -> Iterator[tuple[Dispatched, int]]:
    listed = {entry.name: entry for entry in manifest.entries() if entry.source == TORCH}
    for name, count in activity.operators.items():
        if entry := listed.get(name.removesuffix("_")):
            yield _judged(name, entry, built_in=True), count
        elif _TORCH_NAMESPACES.match(name):
            yield Dispatched(name, TORCHS_OWN), count
        elif _LIBRARY_NAMESPACES.match(name.lstrip("_")):
            yield Dispatched(name, A_LIBRARYS_OWN), count
        else:
            yield (
                _judged(name, _users_entry(Path.cwd(), user_manifest.OPERATORS, name), built_in=False),
                count,
            )


class _Files:
    """The files whose code ran, by their place in their package."""

    def __init__(self, activity: "Activity") -> None:
        self.activity = activity
        loaded = {
            getattr(module, "__dict__", {}).get("__file__"): n for n, module in list(sys.modules.items())
        }
        self.modules = {path: name for path, name in loaded.items() if isinstance(path, str)}
        self.code: dict[str, Counter[CodeType]] = {}
        for (path, code), count in (activity.calls | Counter(activity.compiled)).items():
            self.code.setdefault(path, Counter())[code] += count
        ran = {*self.code, *(path for path, _ in activity.launches)}
        readable = [path for path in ran if self.package(path) not in _NOT_READ and Path(path).is_file()]
        self.paths = {self.source(path): path for path in readable if path.endswith(".py")}

    def package(self, path: str) -> str:
        return self.modules.get(path, "").partition(".")[0]

    def source(self, path: str) -> str:
        if self.package(path) not in ("megatron", "megatron_det"):
            return Path(path).absolute().as_posix()
        return self.modules[path].replace(".", "/") + (
            "/__init__.py" if path.endswith("__init__.py") else ".py"
        )

    def full_name(self, path: str, code: CodeType) -> str:
        return f"{module_name(self.source(path))}.{code.co_qualname.partition('.')[0]}"

    @functools.cached_property
    def launched(self) -> Counter[str]:
        found: Counter[str] = Counter()
        for (path, code), count in self.activity.launches.items():
            found[self.full_name(path, code)] += count
        return found

    def calls(self, kernel: Kernel) -> int:
        """Of the kernel's Python code, which for a launcher does not mean that it launched anything."""
        ran = self.code.get(self.paths[kernel.source], Counter())
        by_name = [(code.co_qualname.replace(".<locals>", ""), count) for code, count in ran.items()]
        if kernel.kind in (Kind.LAUNCHER, Kind.WRAPPER):
            return max((count for name, count in by_name if name.partition(".")[0] == kernel.name), default=0)
        if kernel.assigned:  # `name = torch.compile(function)`, where `function` may also be run plainly
            return sum(count for code, count in ran.items() if kernel.name in code.co_names)
        return sum(count for name, count in by_name if name == kernel.name)

    def calls_into(self, kernel: Kernel, packages: set[str]) -> bool:
        return any(
            self.package(callee) in packages or not packages.isdisjoint(re.findall(r"method (\w+)\.", callee))
            for callee in self.activity.callees.get(self.paths[kernel.source], ())
        )

    def count(self, kernel: Kernel) -> int:
        if kernel.kind is Kind.LIBRARY:
            return int(self.calls_into(kernel, {kernel.name}))
        if kernel.kind is not Kind.LAUNCHER:
            return self.calls(kernel)
        path = self.paths[kernel.source]
        absorbed = any((file, code.co_name) == (path, kernel.name) for file, code in self.activity.compiled)
        launched = any(self.launched[name] for name in kernel.launches)
        return self.calls(kernel) if launched or absorbed or self.calls_into(kernel, _OTHER_LANGUAGES) else 0


def _kernels(activity: "Activity") -> Iterator[tuple[Dispatched, int]]:
    files = _Files(activity)
    kernels = scan({source: read_source(path) for source, path in files.paths.items()})
    counts = {kernel: count for kernel in kernels if (count := files.count(kernel))}
    for (path, code), count in activity.launches.items():
        name = files.full_name(path, code)
        if files.package(path) in _NOT_READ:
            status = A_LIBRARYS_OWN if files.package(path) in LIBRARIES else TORCHS_OWN
            yield Dispatched(f"{files.modules[path]}:{code.co_name}", status), count
        elif not any(name in kernel.launches for kernel in counts):  # launched by code that was not seen
            if owners := [kernel for kernel in kernels if name in kernel.launches]:
                counts.update(dict.fromkeys(owners, count))
            else:
                yield Dispatched(f"{path}:{code.co_name}", UNREGISTERED), count
    listed = {(entry.source, entry.name): entry for entry in manifest.entries()}
    for kernel, count in counts.items():
        path = files.paths[kernel.source]
        if files.package(path) == "megatron_det" and kernel.kind is Kind.LIBRARY:
            continue
        name = f"{files.modules.get(path, Path(path).stem)}:{kernel.name}"
        if entry := listed.get((kernel.source, kernel.name)):
            yield _judged(name, entry, built_in=True), count
        else:
            yield _judged(name, _users_entry(Path(path).absolute(), None, kernel.name), built_in=False), count
