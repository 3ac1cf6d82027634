"""Running a pretrain script as far as Megatron's `validate_args`, on a machine that is not the job's.

The patches are for megatron.training 0.16 to 0.21, and last for one call.
"""

import argparse
import importlib
import importlib.util
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from megatron_det.compat import probes, stack
from megatron_det.compat.megatron import command_lines, scripts
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError

_ARCHITECTURE = 10  # Megatron asks for no particular CUDA_DEVICE_MAX_CONNECTIONS on it


class _Stop(BaseException):
    """Not an `Exception`, which the script might catch."""


def has_training() -> bool:
    stack.prepare()
    return importlib.util.find_spec("megatron.training") is not None


def assume_libraries(patches: Patches) -> None:
    """Have the rules take Transformer Engine and Apex for installed, as they are where the job runs."""
    if probes.transformer_engine_version() is None:  # a recent one, then
        patches.set(probes, "fused_aux_loss_is_deterministic", probes.megatron_orders_fused_aux_loss)
    for probe in ("transformer_engine_version", "apex_version"):
        version = getattr(probes, probe)() or "unknown"
        patches.set(probes, probe, lambda version=version: version)


def run(script: str | None, argv: Sequence[str], validate: scripts.Hook, notes: list[str]) -> None:
    """Run `script`, or else Megatron's own parser, and end it after `validate`, a hook around `validate_args`."""
    import torch.distributed as dist

    def parse_args(call: Callable[[], Any], given: dict[str, Any]) -> Any:
        add_flags = given.get("extra_args_provider") or (lambda parser: parser)

        def forgiving(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
            def parse() -> argparse.Namespace:
                del notes[start:]  # a script may parse twice
                args = command_lines.parse(parser, sys.argv[1:], notes)
                if getattr(args, "yaml_cfg", None):
                    raise InputError(
                        "--yaml-cfg goes around validate_args, and our checks. Give flags instead."
                    )
                return args

            parser = add_flags(parser)
            vars(parser).update(parse_args=parse, parse_known_args=lambda: (parse(), []))
            return parser

        given["extra_args_provider"] = forgiving
        return call()

    def validate_args(call: Callable[[], Any], given: dict[str, Any]) -> NoReturn:
        validate(lambda: _validate_for_a_gpu(call, given, notes), given)
        if getattr(given["args"], "use_checkpoint_args", False):
            notes.append("--use-checkpoint-args: no checkpoint was opened, so its settings were not judged.")
        raise _Stop

    def start_no_rank(*args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(
            f"{script} starts its ranks before it gives its settings to megatron.training. {_OTHER}"
        )

    start = len(notes)
    with Patches() as patches:
        scripts.load(patches)
        scripts.hook(patches, "parse_args", parse_args, module="arguments")
        scripts.hook(patches, "validate_args", validate_args)
        scripts.hook(patches, "load_args_from_checkpoint", lambda call, given: None, module="checkpointing")
        # It would open a store on the job's first node.
        restart = importlib.import_module("megatron.training.inprocess_restart")
        patches.set(restart, "maybe_wrap_for_inprocess_restart", lambda pretrain: (pretrain, None))
        scripts.skip_help_texts(patches)
        patches.set(dist, "init_process_group", start_no_rank)
        patches.set(sys, "argv", [script or "megatron", *argv])
        try:
            if script:
                runpy.run_path(script, run_name="__main__")
            else:
                _arguments().validate_args(_arguments().parse_args())
        except _Stop:
            return
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"{script or 'Megatron'} ended before validate_args: {_describe(error)}"
            ) from None
    raise InputError(f"{script} never gave its settings to megatron.training. {_OTHER}")


_OTHER = "Check its flags without the script, or call megatron_det.determinism.check in it."


def _arguments() -> Any:
    return importlib.import_module("megatron.training.arguments")


def _validate_for_a_gpu(call: Callable[[], Any], given: dict[str, Any], notes: list[str]) -> None:
    """`validate_args` asks for the GPU's architecture and for library versions. This machine's do not count."""
    import torch

    answers = {
        "get_device_arch_version": _ARCHITECTURE,
        "is_te_min_version": True,
        "is_flashinfer_min_version": True,
    }
    with Patches() as patches:
        for name, answer in answers.items():
            patches.set(_arguments(), name, lambda *args, answer=answer, **kwargs: answer)
        patches.set(torch.cuda, "get_device_capability", lambda *args: (_ARCHITECTURE, 0))
        try:
            call()
        except (Exception, SystemExit) as error:
            notes.append(
                f"Megatron's own validation stops here, so later derived values were not judged: {_describe(error)}"
            )
            args = given["args"]
            for name, value in (given.get("defaults") or {}).items():
                if getattr(args, name, None) is None:
                    setattr(args, name, value)


def _describe(error: BaseException) -> str:
    """Many of Megatron's assertions have no message."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split()) if error.args and error.args[0] is not None else frame.line
    return f"{type(error).__name__} in {frame.name}: {text}"
