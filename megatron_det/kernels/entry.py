"""The rows of a manifest, and the helpers with which the files under `families` declare them."""

import dataclasses
import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_det.kernels.syntax import module_name

#: The source of the entries for ATen's operators, which no scan can find.
TORCH = "torch"


class Status(enum.StrEnum):
    GPU = "replayed on a GPU"
    CPU = "replayed on CPU"
    AWAITING = "awaiting a GPU"
    REFUSED = "refused"
    EXEMPT = "exempt"


class Mode(enum.StrEnum):
    """Where a case runs. On a CPU, Megatron's compiled functions run eagerly: that is not their GPU kernel."""

    GPU = "gpu"
    CPU = "cpu"
    INTERPRETER = "interpreter"


@dataclass(frozen=True, eq=False)
class Case:
    """A call to replay: `target(*args, **kwargs)`, where `target` is `module:name` and arguments may be inputs.

    With `forward`, that call builds a module, and what is replayed is the module on those arguments.
    With `adapt`, what is replayed is `adapt(target)`. `needs` names packages.
    """

    id: str
    family: str
    target: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    modes: frozenset[Mode] = frozenset({Mode.GPU})
    needs: tuple[str, ...] = ()
    triton: bool = False
    forward: tuple[Any, ...] | None = None
    adapt: Callable[[Any], Callable[..., Any]] | None = None


@dataclass(frozen=True)
class Entry:
    """One kernel. Its test is `cases`, or `test` (`path` or `path::name`), or both.

    `refused` and `exempt` are reasons. `feature` names the row of the feature table that does the refusing.
    """

    source: str
    name: str
    family: str
    cases: tuple[Case, ...] = ()
    test: str = ""
    hardware: str = "GPU"
    refused: str = ""
    feature: str = ""
    exempt: str = ""
    note: str = ""

    @property
    def id(self) -> str:
        return self.name if self.source == TORCH else f"{module_name(self.source)}:{self.name}"

    @property
    def needs(self) -> str:
        """The hardware and packages with which its test runs."""
        if self.cases and all(Mode.CPU in case.modes for case in self.cases):
            return "CPU or GPU"
        return ", ".join([self.hardware, *sorted({name for case in self.cases for name in case.needs})])


class Family:
    def __init__(self, name: str, summary: str) -> None:
        self.name, self.summary = name, summary
        self.entries: dict[tuple[str, str], Entry] = {}

    def file(self, path: str, root: str = "megatron/core/") -> "SourceFile":
        return SourceFile(self, root + path)


class SourceFile:
    """Registers one file's kernels. `names` is always one name, or several with spaces between them."""

    def __init__(self, family: Family, source: str) -> None:
        self.family, self.source = family, source

    def describe(self, names: str, **fields: Any) -> None:
        for name in names.split():
            entry = self.family.entries.get((self.source, name), Entry(self.source, name, self.family.name))
            self.family.entries[self.source, name] = dataclasses.replace(entry, **fields)

    def exempt(self, names: str, reason: str, **fields: Any) -> None:
        self.describe(names, exempt=reason, **fields)

    def refused(self, names: str, reason: str, feature: str, **fields: Any) -> None:
        self.describe(names, refused=reason, feature=feature, **fields)

    def cpu(self, names: str, *args: Any, **options: Any) -> Case:
        """A case that runs anywhere."""
        return self._case(names, args, modes=frozenset({Mode.CPU, Mode.GPU}), **options)

    def gpu(self, names: str, *args: Any, **options: Any) -> Case:
        return self._case(names, args, **options)

    def triton(self, names: str, *args: Any, interpret: bool = True, **options: Any) -> Case:
        """A case that fails unless it launches a Triton kernel, so that no fallback passes for one.

        The interpreter lacks inline assembly and libdevice, and takes a loop's index for a Python number.
        """
        modes = frozenset({Mode.GPU, Mode.INTERPRETER} if interpret else {Mode.GPU})
        return self._case(names, args, modes=modes, triton=True, **options)

    def _case(
        self, names: str, args: tuple[Any, ...], via: str = "", label: str = "", **options: Any
    ) -> Case:
        """`via` is what the case calls, when that is not the first of `names`."""
        module, first = module_name(self.source), names.split()[0]
        target = via if ":" in via else f"{module}:{via or first}"
        prefix = "" if self.source == TORCH else module.removeprefix("megatron.core.") + ":"
        case = Case(prefix + first + (label and f"/{label}"), self.family.name, target, args, **options)
        self.covered(names, case)
        return case

    def covered(self, names: str, *cases: Case) -> None:
        """Add cases that are already written: the same kernel may be reached from several files."""
        self.describe(names)
        for name in names.split():
            self.describe(name, cases=(*self.family.entries[self.source, name].cases, *cases))
