"""Runs `megatron-det` commands in forks of one process that has imported Megatron, which saves seconds on each."""

import contextlib
import importlib
import multiprocessing
import os
import sys
import tempfile

from megatron_det import cli
from megatron_det.compat import classes
from megatron_det.compat.cpu import portable_cpu
from megatron_det.launch import processes


@contextlib.contextmanager
def started(*paths):
    """Yields `call(folder, function, *args)`, which returns the exit status and all that was printed.

    `paths` come first on the import path.
    """
    env = {**os.environ, **portable_cpu.VARIABLES, "PYTHONPATH": os.pathsep.join([*paths, *sys.path])}
    with processes.started(processes.FRESH, [env]) as (server,):
        yield lambda folder, function, *args: server.call(_in_a_fork, folder, function, args)


def command(words):
    sys.argv = ["megatron-det", *words]
    return cli.main(words)


def _in_a_fork(folder, function, args):
    importlib.import_module("megatron_det.launch._preload")
    classes.freeze()  # or each fork visits those objects as it ends
    with tempfile.TemporaryFile("w+") as output:

        def main():
            os.chdir(folder)
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
            sys.exit(function(*args))

        child = multiprocessing.get_context("fork").Process(target=main)
        child.start()
        child.join()
        output.seek(0)
        return child.exitcode, output.read()
