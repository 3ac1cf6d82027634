"""Launches that are forks of one process which has imported Megatron. That saves seconds on each."""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import tempfile

from megatron_det import cli
from megatron_det.compat import classes
from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.launch import processes
from megatron_det.runtime import commit_imports
from megatron_det.verify import launcher

from ..adapters.server import Ended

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

    classes.freeze()


@contextlib.contextmanager
def server(output=None):
    """Yields a process whose `call(function, *args)` may run `compare`."""
    env = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with processes.started(processes.FRESH, [env], output) as (process,):
        process.call(_prepare)
        yield process


def command(folder, words, env):
    """Run `megatron-det WORDS` in a fork of the server. Returns its status, and what it printed to each stream."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:

        def main():
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
            os.chdir(folder)
            os.environ.update(env)
            sys.path[:0] = filter(None, [env.get("PYTHONPATH")])
            tempfile.tempdir = None
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
            os.environ["COMPARE_PID"] = str(os.getpid())
            sys.exit(cli.main(words))

        child = multiprocessing.get_context("fork").Process(target=main)
        child.start()
        child.join()
        out.seek(0), err.seek(0)
        return Ended(child.exitcode, out.read(), err.read())
