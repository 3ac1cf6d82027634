"""One Python file as the scan sees it: its imports, its top-level definitions and their digests."""

import ast
import bisect
import hashlib
import re
import warnings
from collections.abc import Iterable, Iterator
from functools import cached_property

from megatron_det.errors import InputError

Function = ast.FunctionDef | ast.AsyncFunctionDef


def module_name(source: str) -> str:
    """`a/b.py` and `a/b/__init__.py` are both `a.b`."""
    return source.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def dotted(node: ast.AST) -> str:
    """`a.b.c` for an attribute chain, for a call of one, and for `partial(a.b.c, ...)`. Otherwise empty."""
    if isinstance(node, ast.Call):
        name = dotted(node.func)
        return dotted(node.args[0]) if name.rpartition(".")[2] == "partial" and node.args else name
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def digest(nodes: Iterable[ast.AST | str]) -> str:
    """Blind to comments, docstrings and formatting, and the same on every version of Python."""
    return hashlib.sha256("\0".join(word for node in nodes for word in _words(node)).encode()).hexdigest()[:8]


def _words(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _words(item)
    elif not isinstance(value, ast.AST):
        yield ascii(value)
    elif isinstance(value, ast.JoinedStr):  # some versions pad f-strings with empty constants
        yield from _words([part for part in value.values if getattr(part, "value", None) != ""])
    elif not (isinstance(value, ast.Expr) and isinstance(value.value, ast.Constant)):
        yield type(value).__name__
        for name, field in ast.iter_fields(value):
            if field is not None and field != []:
                yield name
                yield from _words(field)
        yield ")"


def _statements(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The statements of a block, with those under `if`, `try` and `with`."""
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.With | ast.ExceptHandler):
            for part in ("body", "handlers", "orelse", "finalbody"):
                yield from _statements(getattr(node, part, ()))
        else:
            yield node


class Module:
    def __init__(self, source: str, text: str) -> None:
        self.source, self.name = source, module_name(source)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # invalid escapes in someone else's strings
                self.tree = ast.parse(text)
        except (SyntaxError, ValueError) as error:
            raise InputError(f"{source} is not valid Python ({error}). Fix it, or leave it out.") from None
        self._lines = text.split("\n")
        self._references: dict[str, set[str]] = {}

    @cached_property
    def words(self) -> set[str]:
        return set(re.findall(r"\w+", " ".join(self._lines)))

    def near(self, words: Iterable[str]) -> Iterator[ast.AST]:
        """The nodes that span a line with one of `words`. Walking all of Megatron would take seconds."""
        pattern = re.compile("|".join(map(re.escape, words)) or "(?!)")
        lines = [number for number, line in enumerate(self._lines, 1) if pattern.search(line)]
        pending: list[ast.AST] = list(self.tree.body) if lines else []
        while pending:
            node = pending.pop()
            first, last = getattr(node, "lineno", 1), getattr(node, "end_lineno", len(self._lines))
            if bisect.bisect_left(lines, first) < bisect.bisect_right(lines, last):
                yield node
                pending += ast.iter_child_nodes(node)

    def scope_of(self, node: ast.expr) -> str | None:
        """The innermost of `scopes` that holds the node."""
        spans = (
            (name, getattr(scope, "lineno", 0), getattr(scope, "end_lineno", 0))
            for name, scope in self.scopes
        )
        return next(
            (name for name, first, last in reversed(list(spans)) if first <= node.lineno <= last), None
        )

    @cached_property
    def imports(self) -> dict[str, set[str]]:
        """What each imported name may stand for. There are several when one import falls back on another."""
        package = self.source.split("/")[:-1]
        names: dict[str, set[str]] = {}
        for node in self.near(["import"]):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    top = alias.name.partition(".")[0]
                    names.setdefault(alias.asname or top, set()).add(alias.name if alias.asname else top)
            elif isinstance(node, ast.ImportFrom):
                parents = package[: max(len(package) + 1 - node.level, 0)] if node.level else []
                for alias in node.names:
                    origin = ".".join(filter(None, [*parents, node.module, alias.name]))
                    names.setdefault(alias.asname or alias.name, set()).add(origin)
        return names

    def resolve(self, node: ast.AST) -> set[str]:
        """The full names that an expression may have: `tl.load` is `triton.language.load`."""
        head, dot, rest = dotted(node).partition(".")
        return {origin + dot + rest for origin in self.imports.get(head, [head])} if head else set()

    @cached_property
    def definitions(self) -> dict[str, list[ast.AST]]:
        """The statements that bind each top-level name, imports aside."""
        found: dict[str, list[ast.AST]] = {}
        for node in _statements(self.tree.body):
            if isinstance(node, Function | ast.ClassDef):
                found.setdefault(node.name, []).append(node)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    if isinstance(target, ast.Name):
                        found.setdefault(target.id, []).append(node)
        return found

    def references(self, name: str) -> set[str]:
        """What a top-level definition mentions, as full names."""
        if name not in self._references:
            found = self._references[name] = set()
            for node in (inner for outer in self.definitions[name] for inner in ast.walk(outer)):
                if isinstance(node, ast.Name) and node.id in self.definitions:
                    found.add(f"{self.name}.{node.id}")
                if isinstance(node, ast.Name | ast.Attribute) and dotted(node).split(".")[0] in self.imports:
                    found |= self.resolve(node)
        return self._references[name]

    @cached_property
    def scopes(self) -> list[tuple[str, ast.AST]]:
        """Every function, class and assignment at any depth, with its dotted name."""
        found: list[tuple[str, ast.AST]] = []

        def visit(node: ast.AST, prefix: str) -> None:
            for child in ast.iter_child_nodes(node):
                if isinstance(child, Function | ast.ClassDef):
                    found.append((prefix + child.name, child))
                    visit(child, f"{prefix}{child.name}.")
                elif isinstance(child, ast.Assign | ast.AnnAssign) and not prefix:
                    target = child.targets[0] if isinstance(child, ast.Assign) else child.target
                    found.append((dotted(target), child))
                elif isinstance(child, ast.stmt | ast.ExceptHandler | ast.match_case):
                    visit(child, prefix)

        visit(self.tree, "")
        return found
