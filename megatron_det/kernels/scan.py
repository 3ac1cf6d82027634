"""Finding kernels in source code, without importing it."""

import ast
import enum
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from megatron_det.errors import InputError
from megatron_det.files import read_text
from megatron_det.kernels import hazards
from megatron_det.kernels.syntax import Function, Module, digest, dotted

_LIBRARIES = """transformer_engine transformer_engine_torch apex amp_C fused_weight_gradient_mlp_cuda
    scaled_softmax_cuda scaled_masked_softmax_cuda scaled_upper_triang_masked_softmax_cuda flash_attn
    flash_attn_3 flashattn_hopper flash_mla flashinfer cudnn mamba_ssm causal_conv1d fla gdp_attn deep_ep
    hybrid_ep_cpp grouped_gemm deep_gemm mok liger_kernel fast_hadamard_transform emerging_optimizers
    nvidia_kitchen cupy nvshmem xformers quack"""
#: Packages that bring kernels of their own. A file that imports one is registered under the package's name.
LIBRARIES = frozenset(_LIBRARIES.split())
NATIVE_SUFFIXES = (".cu", ".cuh", ".hip")


class Kind(enum.StrEnum):
    COMPILED = "compiled"  # by jit_fuser, torch.compile or TorchScript
    LAUNCHER = "launcher"  # of Triton, cuTile, TileLang or CuTe functions
    WRAPPER = "wrapper"  # a subclass of a library's class
    LIBRARY = "library"  # a file's use of one of LIBRARIES
    NATIVE = "native"  # CUDA or HIP source, or the code that builds an extension


@dataclass(frozen=True)
class Kernel:
    """`launches` has the full names of its device functions. `assigned` is `name = compile(function)`."""

    source: str
    name: str
    kind: Kind
    line: int
    digest: str
    hazards: tuple[str, ...] = ()
    launches: tuple[str, ...] = ()
    assigned: bool = False


_COMPILER = re.compile(r"(^|\.)jit_fuser$|^torch\.compile$|^torch\.jit\.script$")
_DEVICE = re.compile(
    r"(^|\.)(triton|tilelang|cuda\.tile|cutlass|numba\.cuda)\b.*\.(jit|kernel|autotune)$|(^|\.)tilelang_jit$"
)
_BUILDER = re.compile(r"cpp_extension\.load(_inline)?$")
_CALLED = {_COMPILER: ("jit", "compile"), _DEVICE: ("jit", ".kernel", "autotune"), _BUILDER: (".load",)}
_MARKERS = re.compile(
    r"jit|compile|\.kernel\b|cpp_extension|(?:import|from) +(?:" + "|".join(LIBRARIES) + ")"
)
_GLOBAL = re.compile(r"__global__(?:\s+|__launch_bounds__\s*\([^)]*\)|static|inline|void)+(\w+)\s*\(")


def read_source(path: str | Path) -> str:
    """A comment in a legacy encoding is no reason to refuse a file: names and syntax read the same."""
    try:
        return read_text(path)
    except InputError:
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise
        return Path(path).read_text(encoding="latin-1")


def read_sources(root: Path, paths: Iterable[Path]) -> dict[str, str]:
    """The source files in `paths`, by their place relative to `root`."""
    files = []
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no file or folder {path}. Check the path.")
        files += [path] * path.is_file()
        for folder, folders, names in os.walk(path):
            folders[:] = [n for n in folders if n[0] != "." and not Path(folder, n, "pyvenv.cfg").exists()]
            files += [Path(folder, name) for name in names if not name.startswith(".")]
    return {
        Path(os.path.relpath(file, root)).as_posix(): read_source(file)
        for file in sorted(files)
        if file.suffix in (".py", *NATIVE_SUFFIXES)
    }


def scan(sources: Mapping[str, str]) -> list[Kernel]:
    """The kernels in `sources`, which maps relative paths to text."""
    python = {source: text for source, text in sources.items() if source.endswith(".py")}
    graph = _Graph(Module(source, text) for source, text in python.items() if _MARKERS.search(text))
    # A file may launch a kernel that it imports, and have no marker of its own.
    if names := {name.rpartition(".")[2] for name in graph.device}:
        parsed = {module.source for module in graph.modules}
        for source, text in python.items():
            if source not in parsed and not names.isdisjoint(re.findall(r"(\w+)\[", text)):
                graph.add(Module(source, text))
    found = [kernel for source in sources.keys() - python for kernel in _native(source, sources[source])]
    for module in graph.modules:
        found += [*_libraries(module), *graph.marked(module)]
    # A launcher comes last, so that it wins when the same function is compiled too.
    unique = {(kernel.source, kernel.name): kernel for kernel in [*found, *graph.launchers()]}
    return [unique[key] for key in sorted(unique)]


def _native(source: str, text: str) -> Iterator[Kernel]:
    code = re.sub(r"//.*|/\*[\s\S]*?\*/", lambda comment: "\n" * comment[0].count("\n"), text)
    for match in _GLOBAL.finditer(code):
        line = code.count("\n", 0, match.start()) + 1
        yield Kernel(source, match[1], Kind.NATIVE, line, digest(code.split()), (*hazards.in_text(code),))


def _libraries(module: Module) -> Iterator[Kernel]:
    used = {origin.partition(".")[0] for origins in module.imports.values() for origin in origins} & LIBRARIES
    if not used:
        return
    aliases = [
        name for name, origins in module.imports.items() if used & {o.partition(".")[0] for o in origins}
    ]
    attributes = [node for node in module.near(aliases) if isinstance(node, ast.Attribute)]
    symbols = {name for node in attributes for name in module.resolve(node)}
    symbols = symbols.union(*module.imports.values())
    for library in used:
        own = sorted(symbol for symbol in symbols if symbol.partition(".")[0] == library)
        yield Kernel(module.source, library, Kind.LIBRARY, 1, digest(own))
    wrappers: set[str] = set()
    for name, node in module.scopes:
        if isinstance(node, ast.ClassDef) and "." not in name:
            bases = {base.partition(".")[0] for parent in node.bases for base in module.resolve(parent)}
            if bases & (LIBRARIES | wrappers):
                wrappers.add(name)
                yield Kernel(module.source, name, Kind.WRAPPER, node.lineno, digest([node]))


def _is(pattern: re.Pattern[str], module: Module, node: ast.AST) -> bool:
    return any(pattern.search(name) for name in module.resolve(node))


def _callers(pattern: re.Pattern[str], module: Module) -> set[str]:
    """The scopes that call a match, other than as a decorator."""
    aliases = [name for name, origins in module.imports.items() if any(map(pattern.search, origins))]
    decorators = [d for _, scope in module.scopes for d in getattr(scope, "decorator_list", ())]
    return {
        scope
        for node in module.near([*_CALLED[pattern], *aliases])
        if isinstance(node, ast.Call) and node not in decorators and _is(pattern, module, node.func)
        if (node.args or pattern is _BUILDER) and (scope := module.scope_of(node))
    }


def _decorated(pattern: re.Pattern[str], module: Module, node: ast.AST) -> bool:
    return any(_is(pattern, module, decorator) for decorator in getattr(node, "decorator_list", ()))


class _Graph:
    """Top-level definitions by full name, and which mentions which."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self.modules: list[Module] = []
        self.homes: dict[str, tuple[Module, str]] = {}
        self.device: set[str] = set()
        self._by_last_word: dict[str, list[str]] = {}
        for module in modules:
            self.add(module)

    def add(self, module: Module) -> None:
        self.modules.append(module)
        for name in module.definitions:
            self.homes[f"{module.name}.{name}"] = module, name
            self._by_last_word.setdefault(name, []).append(f"{module.name}.{name}")
        callers = _callers(_DEVICE, module)
        for name, node in module.scopes:
            if _decorated(_DEVICE, module, node) or (isinstance(node, ast.Assign) and name in callers):
                self.device.add(f"{module.name}.{name.partition('.')[0]}")
        self.device &= self.homes.keys()

    def mentions(self, name: str) -> set[str]:
        """A path may have folders, such as `src`, that an import leaves out."""
        module, local = self.homes[name]
        return {
            known
            for reference in module.references(local)
            for known in self._by_last_word.get(reference.rpartition(".")[2], ())
            if known != name and (known == reference or known.endswith("." + reference))
        }

    def reach(self, start: Iterable[str], follow: Callable[[str, str], bool]) -> set[str]:
        found, pending = set(start), list(start)
        while pending:
            name = pending.pop()
            fresh = {other for other in self.mentions(name) - found if follow(name, other)}
            found |= fresh
            pending += fresh
        return found

    def _is_part(self, name: str, other: str) -> bool:
        """A kernel includes the device functions that it reaches, and its own file's helpers and constants."""
        return other in self.device or self.homes[name][0] is self.homes[other][0]

    def _is_detail(self, name: str, other: str) -> bool:
        module, local = self.homes[other]
        public = not local.startswith("_") and isinstance(
            module.definitions[local][0], Function | ast.ClassDef
        )
        return other in self.device or (module is self.homes[name][0] and not public)

    def _nodes(self, names: Iterable[str]) -> list[ast.AST]:
        homes = [self.homes[name] for name in sorted(names, key=lambda name: name.split(".")[::-1])]
        return [node for module, local in homes for node in module.definitions[local]]

    def marked(self, module: Module) -> Iterator[Kernel]:
        """What is compiled by torch, and what builds an extension."""
        compilers, builders = _callers(_COMPILER, module), _callers(_BUILDER, module)
        decorators = {dotted(d) for _, node in module.scopes for d in getattr(node, "decorator_list", ())}
        for name, node in module.scopes:
            local = compilers.intersection(map(dotted, getattr(node, "decorator_list", ())))
            if local or _decorated(_COMPILER, module, node) or name in compilers - decorators:
                kind = Kind.COMPILED
            elif name in builders:
                kind = Kind.NATIVE
            else:
                continue
            used = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)} - {name}
            helpers = [
                f"{module.name}.{other}"
                for other in used & module.definitions.keys()
                if not isinstance(module.definitions[other][0], ast.ClassDef)
            ]
            nodes = [node, *self._nodes(self.reach(helpers, self._is_part))]
            risks = tuple(sorted(hazards.in_python(nodes)))
            line, assigned = getattr(node, "lineno", 1), not isinstance(node, Function | ast.ClassDef)
            yield Kernel(module.source, name, kind, line, digest(nodes), risks, assigned=assigned)

    def launchers(self) -> Iterator[Kernel]:
        """Each device function belongs to the nearest public definitions that reach it, or else to itself."""
        names = {name.rpartition(".")[2] for name in self.device}
        files = {self.homes[name][0] for name in self.device}
        stems = {module.name.rpartition(".")[2] for module in files}
        modules = [m for m in self.modules if m in files or (names & m.words and stems & m.words)]
        candidates = [f"{module.name}.{name}" for module in modules for name in module.definitions]
        details = {name: self.reach([name], self._is_detail) for name in candidates}
        details = {name: parts for name, parts in details.items() if parts & self.device}
        for name, parts in details.items():
            if any(name in others and other not in parts for other, others in details.items()):
                continue
            module, local = self.homes[name]
            whole = self.reach([name], self._is_part)
            nodes = self._nodes(whole)
            yield Kernel(
                module.source,
                local,
                Kind.LAUNCHER,
                getattr(module.definitions[local][0], "lineno", 1),
                digest(nodes),
                tuple(sorted(hazards.in_python(self._nodes(parts)))),
                tuple(sorted(parts & self.device)),
            )
