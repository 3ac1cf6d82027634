"""Launching the same run several times, independently, so that the records can be compared."""

import argparse
import dataclasses
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_det.errors import InputError
from megatron_det.training import jitter

# Flags that name where a run writes. Each launch gets a folder of its own for them.
_OUTPUTS = {"--save": "checkpoints", "--tensorboard-dir": "tensorboard"}


class LaunchFailed(Exception):
    """A launch ended with an error, which it has printed."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def take_flags(argv: Sequence[str], *flags: str) -> tuple[dict[str, str | None], list[str]]:
    """The values of `flags` (None where absent), and the rest of `argv`."""
    parser = argparse.ArgumentParser(prog="megatron-det", add_help=False, allow_abbrev=False)
    for flag in flags:
        parser.add_argument(flag, dest=flag)
    taken, rest = parser.parse_known_args(argv)
    return vars(taken), rest


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A training command: the built-in trainer's flags, or a script and its arguments."""

    script: str | None
    flags: Sequence[str]

    def launch(
        self, run_dir: Path, nproc: int | None, *more_flags: str, perturbed: bool = False, quiet: bool = False
    ) -> None:
        """Run it in new processes, with its record and everything else that it writes under `run_dir`."""
        paths, flags = take_flags(self.flags, "--load", *_OUTPUTS)
        load, save = paths["--load"], paths["--save"]
        # A job that resumes itself has nothing to load before its first launch.
        if load and (load != save or any(Path(load).glob("latest_*"))):
            flags += ["--load", load]
        for flag, name in _OUTPUTS.items():
            if paths[flag]:
                flags += [flag, f"{run_dir}-{name}"]
        ranks = ["--nproc", str(nproc)] if nproc else []
        command = ["run", *ranks, self.script] if self.script else ["pretrain", *ranks]
        environment = {**os.environ, jitter.VARIABLE: str(int(perturbed))}
        sys.stdout.flush()
        status = _run(
            [sys.executable, "-m", "megatron_det", *command, *flags, *more_flags, "--run-dir", str(run_dir)],
            environment,
            subprocess.DEVNULL if quiet else sys.stderr.fileno(),
        )
        if status:
            raise LaunchFailed(status)


def _run(command: list[str], environment: dict[str, str], output: int) -> int:
    def end_with_the_caller() -> None:
        import ctypes

        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG

    process = subprocess.Popen(command, env=environment, stdout=output, preexec_fn=end_with_the_caller)
    try:
        return process.wait()
    except KeyboardInterrupt:
        process.send_signal(signal.SIGINT)
        process.wait()
        raise


def claim(folder: Path, names: Sequence[str]) -> list[Path]:
    """A run folder under `folder` for each name. None may exist yet."""
    if used := [name for name in names if (folder / name).exists()]:
        raise InputError(f"{folder / used[0]} holds an earlier run. Give another --run-dir, or remove it.")
    return [folder / name for name in names]
