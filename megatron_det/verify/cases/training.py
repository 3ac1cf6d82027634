"""Turning a case into launches, and a launch into metrics."""

import argparse
import dataclasses
import os
from pathlib import Path
from typing import NoReturn

from megatron_det.checkpoints import save_folder
from megatron_det.compat import stack
from megatron_det.compat.cpu import portable_cpu
from megatron_det.errors import InputError
from megatron_det.files import write_atomically
from megatron_det.golden import case_file, platforms, tensorboard_events
from megatron_det.golden.sources import from_run
from megatron_det.golden.values import Metrics
from megatron_det.records.metrics import is_measurement
from megatron_det.records.run import load_run
from megatron_det.runtime.request_variable import Request
from megatron_det.trainer import arguments
from megatron_det.verify.launcher import Launcher, command_for

_LOG_LINES = 25


class TrainingFailed(Exception):
    """A launch ended with an error that is not a refusal. The message has the end of its log."""


@dataclasses.dataclass(frozen=True)
class Trained:
    metrics: Metrics
    platform: str
    guarantee: str | None


@dataclasses.dataclass(frozen=True)
class Plan:
    """One launch of a case. It writes only under `folder`."""

    case: case_file.Case
    folder: Path
    ranks: int
    environment: dict[str, str]
    arguments: case_file.Arguments

    @classmethod
    def of(
        cls, case: case_file.Case, folder: Path, nproc: int | None, *, resuming: "Plan | None" = None
    ) -> "Plan":
        outputs = {"--save": folder / "checkpoints", "--tensorboard-dir": folder / "tensorboard"}
        load = (resuming.folder if resuming else folder) / "checkpoints"
        ours = {
            "CASE_PATH": case.folder,
            "OUTPUT_PATH": folder,
            "CHECKPOINT_SAVE_PATH": outputs["--save"],
            "CHECKPOINT_LOAD_PATH": load,
            "TENSORBOARD_PATH": outputs["--tensorboard-dir"],
            "RUN_NUMBER": 2 if resuming else 1,
            "REPEAT": 1,
        }
        variables = {"DATA_CACHE_PATH": str(folder / "data-cache"), **os.environ}
        variables |= {name: str(value) for name, value in ours.items()}
        environment, flags = case.expand(variables, resumed=resuming is not None)
        if flags.get("--load") == [str(load)]:
            del flags["--load"]  # nothing is there before the first launch
        if resuming:
            flags["--load"] = [str(load)]
        if case.resumed_args is not None:
            if "--save-interval" in flags:
                flags["--save"] = []
            elif not resuming:
                raise InputError(
                    f"{case.path}: {case_file.RESUME} needs --save-interval, at half of the steps. Add it."
                )
        flags |= {flag: [str(path)] for flag, path in outputs.items() if flag in flags}
        ranks = str(
            nproc
            or environment.get(case_file.RANKS)
            or os.environ.get(case_file.RANKS)
            or case_file.DEFAULT_RANKS
        )
        return cls(case, folder, case.count_ranks(ranks), environment, flags)

    @property
    def flags(self) -> list[str]:
        return [word for flag, values in self.arguments.items() for word in (flag, *values)]

    def check_for_built_in_trainer(self) -> None:
        def refuse(message: str) -> NoReturn:
            raise InputError(f"{message}.")

        parser: argparse.ArgumentParser = arguments.build_parser()
        parser.error = refuse  # type: ignore[method-assign]
        try:
            if unknown := [
                f for f in self.arguments if f not in parser._option_string_actions or f == "--help"
            ]:
                refuse(f"the built-in trainer has no {', '.join(unknown)}. Pass your own trainer as --script")
            arguments.complete(parser.parse_args(self.flags), self.ranks)
        except InputError as error:
            raise InputError(f"{self.case.path}, on {self.ranks} ranks: {error}") from None

    def train(self, launcher: Launcher, script: str | None, *, again: bool = False) -> Trained:
        """One made `again` is independent of the others, and its timing is perturbed."""
        flags, env = self.flags, dict(os.environ)
        if portable_cpu.FLAG not in self.arguments and not stack.gpu_in_use() and portable_cpu.is_available():
            flags.append(portable_cpu.FLAG)
        if portable_cpu.FLAG in flags:
            env |= portable_cpu.VARIABLES  # over the machine's, and under the case's own
        # These speak to the runner. Leaving them out lets more cases share a loaded process.
        env |= {
            k: v for k, v in self.environment.items() if k not in (case_file.RANKS, *case_file.OPT_OUTS[:2])
        }
        self.folder.mkdir(parents=True)
        log = self.folder / "log.txt"
        request = Request(run_dir=str(self.folder / "record"), prefix=str(self.folder), perturbed=again)
        if status := launcher.launch(command_for(script, self.ranks, flags), request, env, log):
            output = log.read_text(errors="replace").strip()
            tail = "\n".join(output.splitlines()[-_LOG_LINES:])
            if status == 2:
                raise InputError(f"{self.case.path} was refused:\n{tail}")
            raise TrainingFailed(f"Training failed with status {status}. {log} ends:\n{tail}")
        record = load_run(self.folder / "record")
        launch = record.launches[-1]
        metrics = dataclasses.replace(
            self._with_logged(from_run(record)), source=f"the {self.folder.name} run"
        )
        return Trained(metrics, platforms.platform_key(launch.get("platform") or {}), launch.get("guarantee"))

    def _with_logged(self, metrics: Metrics) -> Metrics:
        """Megatron-LM gives some losses, such as those of multi-token prediction, to TensorBoard alone."""
        absent = [
            name
            for name in self.case.metrics or ()
            if name not in metrics.series and not is_measurement(name)
        ]
        if not absent or not tensorboard_events.event_files(self.folder / "tensorboard"):
            return metrics
        logged = tensorboard_events.load_events(self.folder / "tensorboard").series
        found = {name: logged[name] for name in absent if name in logged}
        return dataclasses.replace(metrics, series=metrics.series | found)

    def rewind(self, step: int) -> None:
        """Make the checkpoint of `step` the one to resume from."""
        root = self.folder / "checkpoints"
        if not save_folder.step_folder(root, step).is_dir():
            raise InputError(
                f"{self.case.path}: {case_file.RESUME} resumes halfway, and step {step} has no checkpoint. "
                f"Set --save-interval to {step}."
            )
        write_atomically(root / save_folder.TRACKER, str(step))
