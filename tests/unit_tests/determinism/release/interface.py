"""A description of the public interface as JSON values. It uses public names alone, so it runs on any release."""

import argparse
import ast
import contextlib
import dataclasses
import enum
import importlib
import inspect
import io
import json
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import megatron_det
from megatron_det.cli import main

DATA = Path(__file__).parent / "data"
VARIABLE = r"[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+"

COMMANDS = (
    *("pretrain", "run", "verify", "diff", "golden record", "golden compare", "test", "doctor"),
    *("kernels list", "kernels check", "kernels replay", "bench collectives", "bench step"),
)
# The public names of the modules that have no `__all__`.
NAMES = {
    "megatron_det.determinism": (
        *("Guarantee", "apply_determinism_env", "apply_determinism_to_args", "check", "check_ranks_agree"),
        *("enable_deterministic_mode", "guarantee_in_force"),
    ),
    "megatron_det.testing.native_sums": ("record_native_sums",),
}


def describe_function(function):
    return [
        {"name": p.name, "kind": p.kind.name} | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in inspect.signature(function).parameters.values()
    ]


def describe_class(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("megatron_det")]
    found = {f"{name} is a {base.__name__}": None for base in kind.__mro__[1:] if base not in ours}
    if issubclass(kind, enum.Enum):
        return {f"{name}.{member.name}": None for member in kind}
    for member in sorted({member for base in ours for member in vars(base)}):
        if member == "__init__":
            found[name] = describe_function(kind)
        elif member in ("__enter__", "__exit__"):
            found[f"{name}.{member}"] = None
        elif not member.startswith("_"):
            value = getattr(kind, member)
            found[f"{name}.{member}"] = describe_function(value) if callable(value) else None
    if dataclasses.is_dataclass(kind):
        fields = {field for base in ours for field in inspect.get_annotations(base)}
        found |= {f"{name}.{field}": None for field in sorted(fields) if not field.startswith("_")}
    return found


def python_names():
    """Each name, with its parameters if it can be called."""
    found = {}
    for path in ("megatron_det", "megatron_det.collectives", "megatron_det.testing", *NAMES):
        module = importlib.import_module(path)
        for short in NAMES.get(path) or module.__all__:
            name, value = f"{path}.{short}", getattr(module, short)
            if inspect.isclass(value):
                found |= {name: None} | describe_class(name, value)
            else:
                found[name] = describe_function(value) if callable(value) else None
    return found


def describe_parser(parser):
    """Each spelling of a flag, and each positional argument by its number."""
    found, positionals = {}, 0
    for action in parser._actions:
        positionals += not action.option_strings
        for spelling in action.option_strings or [f"argument {positionals}"]:
            found[spelling] = {
                "values": 1 if action.nargs is None else action.nargs,
                "required": action.required and action.nargs not in ("*", "..."),
                "repeats": isinstance(action, argparse._AppendAction),
                "choices": action.choices and list(action.choices),
                "same_as": [other for other in action.option_strings if other != spelling],
            }
    return found


def flags(command):
    """Those of the parser that answers `--help`."""
    intercepted = mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True)
    with intercepted as print_help, contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
    assert print_help.called, f"there is no command `{command}`"
    return describe_parser(print_help.call_args.args[0])


def report(*argv):
    """A command's exit status, and what it prints under `--json`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main([*map(str, argv), "--json"])
    return status, json.loads(output.getvalue() or "null")


def _keys(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _keys(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield prefix + key
            if key != "libraries":  # its keys are what is installed
                yield from _keys(item, f"{prefix}{key}.")


def report_keys():
    """The dotted keys of the reports that take no launch."""
    runs = DATA / "torch-2.13_mcore-0.16"
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "diff": (runs / "whole", runs / "decayed"),
            "golden record": (runs / "whole", "-o", Path(folder, "golden.json")),
            "golden compare": (DATA / "golden.json", runs / "decayed"),
            "kernels list": (),
            "kernels check": (DATA / "kernels",),
            "doctor": (),
        }
        return {name: sorted(set(_keys(report(*name.split(), *args)[1]))) for name, args in commands.items()}


def variables():
    """Every string in the package that is spelled as an environment variable."""
    return {
        node.value
        for path in Path(megatron_det.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and re.fullmatch(VARIABLE, node.value)
    }


def _lines(value, depth):
    """JSON with one line for each entry at `depth`."""
    if not depth or not isinstance(value, dict):
        return json.dumps(value)
    entries = (
        f"{json.dumps(key)}: {_lines(item, depth - (key not in COMMANDS))}" for key, item in value.items()
    )
    return "{\n" + ",\n".join(entries) + "\n}"


if __name__ == "__main__":
    manual = " ".join(page.read_text() for page in Path(sys.argv[1]).glob("*.md"))
    interface = {
        "python": python_names(),
        "commands": {command: flags(command) for command in COMMANDS},
        "reports": report_keys(),
        "variables": sorted(variables() & set(re.findall(VARIABLE, manual))),
    }
    print(_lines(interface, 2))
