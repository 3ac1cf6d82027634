"""Launches that are forks of one process which has imported Megatron. That saves seconds on each."""

import contextlib
import gc
import importlib
import os
import sys

from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.launch import processes
from megatron_det.runtime import commit_imports
from megatron_det.verify import launcher

_DATASETS = "megatron.core.datasets.gpt_dataset"


def _become(command):
    commit_imports.install_if_requested()
    sys.dont_write_bytecode = True
    launcher._become_without_a_new_interpreter(command)


def _prepare():
    for module in ("launch._preload", "launch.run", "trainer.loop", "runtime.run", "cli.compare"):
        importlib.import_module(f"megatron_det.{module}")
    patches = Patches()
    scripts.skip_help_texts(patches)
    patches.set(importlib.import_module(_DATASETS).MockGPTLowLevelDataset, "size", 50)

    @patches.around(processes, "run_command")
    def run_command(run, command, env, output, by=None):
        return run(command, env, output, _become)

    @patches.around(launcher.Launcher, "launch")
    def launch(launch, self, command, *rest):  # under another name, the built-in trainer gets no server
        return launch(self, ["python", *command[1:]], *rest)

    gc.freeze()


@contextlib.contextmanager
def server(output=None):
    """Yields a process whose `call(function, *args)` may run `compare`."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with processes.started(processes.FRESH, [env], output) as (process,):
        process.call(_prepare)
        yield process
