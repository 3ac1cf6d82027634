"""Checking a case's call against the source of what it calls, with no GPU and no import."""

import ast
import inspect

from megatron_det.kernels import installed, manifest
from megatron_det.kernels.entry import TORCH, Case
from megatron_det.kernels.syntax import Function, Module, dotted, module_name

_READABLE = ("megatron.", "megatron_det.")


def has_target(case: Case) -> bool:
    """False if what the case calls should be in Megatron or in this package, and is not."""
    module, _, name = case.target.partition(":")
    return not module.startswith(_READABLE) or _defines(installed.module(module), name.removesuffix(".apply"))


def is_installed(case: Case) -> bool:
    """Whether this Megatron has what the case calls, and one of the kernels that it is for."""
    if not has_target(case):
        return False
    for entry in manifest.entries():
        if case in entry.cases:
            home = installed.module(module_name(entry.source)) if entry.source != TORCH else None
            if entry.source == TORCH or (home and home.source == entry.source and _has(home, entry.name)):
                return True
    return False


def _defines(module: Module | None, name: str) -> bool:
    return module is not None and any(name == scope for scope, _ in module.scopes)


def _has(module: Module, name: str) -> bool:
    libraries = (origin.partition(".")[0] for origins in module.imports.values() for origin in origins)
    return _defines(module, name) or name in libraries


def misfit(case: Case) -> str | None:
    """What is wrong with the call; empty if it fits; None if its signature is not in source that we read."""
    name, _, path = case.target.partition(":")
    module = installed.module(name) if name.startswith(_READABLE) else None
    if module is None or case.adapt:
        return None
    # A class, and a Function's `apply`, pass an argument of their own first.
    calls = [(path.removesuffix(".apply") + ".forward", (None, *case.args), case.kwargs)]
    if case.forward is not None:
        calls = [(f"{path}.{maker}", (None, *case.args), case.kwargs) for maker in ("__new__", "__init__")]
        calls.append((f"{path}.forward", (None, *case.forward), {}))
    elif not path.endswith(".apply"):
        calls = [(path, case.args, case.kwargs)]
    known = [
        (function, args, kwargs) for path, args, kwargs in calls if (function := _function(module, path))
    ]
    for function, args, kwargs in known:
        try:
            _signature(function.args).bind(*args, **kwargs)
        except TypeError as error:
            return f"{function.name}({ast.unparse(function.args)[:200]}): {error}"
    return "" if known else None


def _function(module: Module, path: str) -> Function | None:
    """The definition, looking through `path = compiler(definition)`."""
    node = next((node for scope, node in module.scopes if scope == path), None)
    if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call) and node.value.args:
        wrapped = dotted(node.value.args[0])
        return _function(module, wrapped) if wrapped != path else None
    return node if isinstance(node, Function) else None


def _signature(arguments: ast.arguments) -> inspect.Signature:
    kind, empty = inspect.Parameter, inspect.Parameter.empty
    positional = [(a, kind.POSITIONAL_ONLY) for a in arguments.posonlyargs]
    positional += [(a, kind.POSITIONAL_OR_KEYWORD) for a in arguments.args]  # type: ignore[misc]
    required = len(positional) - len(arguments.defaults)
    parameters = [
        kind(a.arg, how, default=empty if index < required else None)
        for index, (a, how) in enumerate(positional)
    ]
    if arguments.vararg:
        parameters.append(kind(arguments.vararg.arg, kind.VAR_POSITIONAL))
    for a, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(kind(a.arg, kind.KEYWORD_ONLY, default=None if default else empty))
    if arguments.kwarg:
        parameters.append(kind(arguments.kwarg.arg, kind.VAR_KEYWORD))
    return inspect.Signature(parameters)
