"""Commands that share one import of a trainer. Each is a fork, and so is each launch that `verify` makes."""

import contextlib
import dataclasses
import importlib
import json
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path

from megatron_det.compat import classes

BRIDGE = ("megatron.bridge.training.pretrain", "megatron.bridge.training.gpt_step")
DATASETS = "megatron.core.datasets.gpt_dataset"


@dataclasses.dataclass(frozen=True)
class Ended:
    status: int
    out: str
    err: str

    def __str__(self):
        return f"status {self.status}\n{self.out[-1500:]}\n{self.err[-6000:]}"


@contextlib.contextmanager
def serving():
    """Yields `call`, which runs `megatron-det ARGV`, or `torchrun N SCRIPT ARGS`, once `modules` are imported."""

    def call(folder, modules, *argv, **env):
        print(json.dumps([str(folder), modules, list(map(str, argv)), env]), file=process.stdin, flush=True)
        status = process.stdout.readline()
        assert status, "the server has ended"
        return Ended(int(status), (folder / "out").read_text(), (folder / "err").read_text())

    command = [sys.executable, "-m", __name__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[4], text=True, **pipes) as process:
        yield call


def _python(nproc, script, *argv):
    """As `torchrun SCRIPT`, with nothing attached."""
    from megatron_det.launch import interpreter, programs

    sys.argv = [script, *argv]
    return programs.run_program(lambda: interpreter.run_as_main(script, is_module=False), [], int(nproc))


def _main(argv):
    from megatron_det.cli import main
    from megatron_det.errors import InputError

    try:
        return _python(*argv[1:]) if argv[0] == "torchrun" else main(argv)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2


def _in_a_fork(argv, env, out, err):
    sys.stdout.flush()
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 99
    try:
        signal.alarm(200)
        for number, descriptor in enumerate((os.open(os.devnull, os.O_RDONLY), out, err)):
            os.dup2(descriptor, number)
        os.environ.update(env)
        status = _main(argv)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def _launch(call, given):
    command = list(given["command"])
    argv = command[3:] if command[:3] == [sys.executable, "-m", "megatron_det"] else command
    return _in_a_fork(
        argv, {**given["env"], **given["request"].environment()}, given["output"], given["output"]
    )


def _serve():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ["HF_HUB_OFFLINE"] = "1"
    import megatron_det.launch._preload  # noqa: F401
    from megatron_det.compat.megatron import scripts
    from megatron_det.compat.patches import Patches
    from megatron_det.verify.launcher import Launcher

    from . import faults

    for module in ("megatron_det.launch.run", "megatron_det.trainer.loop", DATASETS):
        importlib.import_module(module)
    patches = Patches()
    patches.wrap(Launcher, "launch", _launch)
    scripts.skip_help_texts(patches)
    faults.plant(patches)
    patches.set(sys.modules[DATASETS].MockGPTLowLevelDataset, "size", 50)
    for folder, modules, argv, env in map(json.loads, sys.stdin):
        for module in modules:
            importlib.import_module(module)
        classes.freeze()
        os.chdir(folder)
        with open("out", "w") as out, open("err", "w") as err:
            print(_in_a_fork(argv, env, out.fileno(), err.fileno()), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
