"""The command `run`: a user's program on every rank, attached."""

import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_det.adapters import attachment
from megatron_det.compat import stack
from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.cpu import startup
from megatron_det.errors import InputError
from megatron_det.launch import interpreter, launcher
from megatron_det.launch.programs import run_program
from megatron_det.runtime import request, setup
from megatron_det.runtime.settings import RunSettings


def run(script: str, argv: Sequence[str], nproc: int | None, *, is_module: bool = False) -> int:
    """Run `script` on every rank, as `python script argv` or `python -m` would. Returns the exit status."""
    # Before Megatron is imported, because a checkout's scripts sit beside its `megatron` package.
    sys.path.insert(0, os.getcwd() if is_module else str(Path(script).resolve().parent))
    if is_module and not (script.partition(".")[0] and importlib.util.find_spec(script.partition(".")[0])):
        raise InputError(f"There is no module {script}. Check the name, and PYTHONPATH.")
    if not is_module and not Path(script).is_file():
        raise InputError(f"There is no script {script}. Check the path; the script comes before its flags.")
    launcher.world_size(nproc)
    setup.prepare_environment(RunSettings.of(request.with_ours(argv)))
    if not launcher.is_one_rank_of_a_job() and not stack.gpu_in_use():
        startup.preload()
        from megatron_det.adapters import megatron_training

        with Patches() as patches:
            if scripts.exists():
                megatron_training.load(patches)  # once, for the ranks to inherit
    command = [sys.executable, "-m", "megatron_det", "run", *["-m"] * is_module, script, *argv]
    return run_program(functools.partial(_rank_main, script, list(argv), is_module), command, nproc)


def _rank_main(script: str, argv: list[str], is_module: bool = False) -> None:
    """If the script ends well, the record stays open until the process exits: a thread may still be training."""
    sys.argv = [script, *argv]
    fail = attachment.attach_for_run()
    try:
        if is_module and not importlib.util.find_spec(script):
            raise InputError(f"There is no module {script}. Check the name, and PYTHONPATH.")
        interpreter.run_as_main(script, is_module=is_module)
    except BaseException as error:
        if not interpreter.status_of(error):
            return
        fail(error)
        if isinstance(error, ImportError) and error.name == "megatron.training":
            scripts.load(Patches())  # which says where to get it
        raise
