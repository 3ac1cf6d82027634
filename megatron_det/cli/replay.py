"""`megatron-det replay`: reproduce a captured call, many times."""

import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from megatron_det.cli import DIFFERS, HOLDS
from megatron_det.cli.output import parser_for, print_json
from megatron_det.compat.cpu import portable_cpu
from megatron_det.cpu import startup
from megatron_det.errors import InputError
from megatron_det.runtime.flags import number
from megatron_det.text import printable

_DESCRIPTION = """\
Reproduce the calls that --capture saved, in this process, and say whether they repeat and whether
they match the captured output. To replay a whole job on fewer ranks, use `megatron-det run` with
--reference-layout."""

_EPILOG = """\
Exit status: 0 both hold, 1 either does not, 2 the file is unusable or the module cannot be rebuilt.

Example:
  megatron-det pretrain --deterministic-mode --train-iters 2 --capture 2:decoder.layers.1.mlp --run-dir runs/c
  megatron-det replay runs/c/captures/step-2-rank-0.pt"""


def main(argv: Sequence[str]) -> int:
    parser = parser_for("replay", _DESCRIPTION, _EPILOG, allow_abbrev=False)
    parser.add_argument("file", metavar="FILE", help="a file in a run's captures folder")
    parser.add_argument(
        "--runs", type=number(int, 2), default=20, metavar="N", help="of each call (default: 20)"
    )
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="NAME",
        help="a Python module or script of yours that defines the captured classes; may be repeated",
    )
    args = parser.parse_args(argv)

    from megatron_det.trace import capture
    from megatron_det.verify import captures

    content = capture.load(args.file)
    for name in capture.VARIABLES:
        if name in content.get("variables", ()):
            os.environ.setdefault(name, content["variables"][name])
    if content.get("portable_cpu"):
        os.environ.update(portable_cpu.VARIABLES)
        portable_cpu.enable()
    with contextlib.redirect_stdout(sys.stderr):
        if content.get("megatron"):
            startup.prepare()
        trusted = {alias: module for name in args.imports for alias, module in _import(name).items()}
        result = captures.replay(content, None, args.runs, trusted)
    if args.json:
        print_json(result.to_json())
    else:
        print(printable(str(result).splitlines()))
    return HOLDS if result else DIFFERS


def _import(name: str) -> dict[str, ModuleType]:
    """By each name that it may have had in the job."""
    is_script = name.endswith(".py")
    sys.path.insert(0, str(Path(name).parent.absolute()) if is_script else os.getcwd())
    try:
        module = importlib.import_module(Path(name).stem if is_script else name)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"--import {name}: {type(error).__name__}: {error}. Name a module or script that can be imported, "
            'and that trains only under `if __name__ == "__main__":`.'
        ) from None
    return dict.fromkeys([module.__name__, *(["__main__", "__mp_main__"] * is_script)], module)
