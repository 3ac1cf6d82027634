"""Our guarantees and run record on a user's own script, built on `megatron.training`."""

import argparse
import dataclasses
import multiprocessing
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron_det import determinism
from megatron_det.compat import stack
from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.integrations import setup
from megatron_det.integrations.flags import add_record_args
from megatron_det.integrations.invariant_script import InvariantScript
from megatron_det.integrations.script_evaluations import ScriptEvaluations
from megatron_det.integrations.script_outputs import ScriptOutputs
from megatron_det.integrations.script_watch import ScriptWatch
from megatron_det.integrations.settings import RunSettings
from megatron_det.launch import launcher

_Call = Callable[[], Any]
_attached: "_Attachment | None" = None


def split_flags(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our flags, and the script's own."""
    parser = argparse.ArgumentParser(prog="megatron-det run", add_help=False, allow_abbrev=False)
    add_record_args(parser)
    return parser.parse_known_args(argv)


def attach(*flags: str) -> None:
    """Do for this process what `megatron-det run` does. Call it before importing Megatron.

    Our flags are taken out of `sys.argv`. `flags` adds more, for a worker that has no command line.
    """
    global _attached
    if _attached is None:
        ours, sys.argv[1:] = split_flags([*flags, *sys.argv[1:]])
        _attached = _Attachment(ours)
    elif Guarantee.of(split_flags(flags)[0]) > _attached.settings.guarantee:
        raise DeterminismError(
            f"This process is already attached with less than {flags}. Pass them to `run` too."
        )


def detach() -> None:
    """Undo `attach`'s hooks."""
    global _attached
    if _attached is not None:
        _attached.patches.undo()
        _attached = None


def take_guarantee(given: dict[str, Any]) -> Guarantee:
    """What the arguments of a call to `validate_args` ask for, the script's defaults included."""
    defaults = argparse.Namespace(**(given.get("defaults") or {}))
    guarantee = max(Guarantee.of(given["args"]), Guarantee.of(defaults))
    # Megatron's own check of this flag disagrees with NCCL's grammar. Ours takes its place.
    given["args"].deterministic_mode = False
    return guarantee


def _started_by_us() -> bool:
    return multiprocessing.parent_process() is not None


def _cannot_use_nccl() -> bool:
    """Under another launcher each rank may see only its own GPU, so the script's choice stands there."""
    return not stack.gpu_in_use() or (_started_by_us() and launcher.native_backend() == "gloo")


class _Attachment:
    """Each method is a hook around the function of that name in `megatron.training`."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags, self.settings = flags, RunSettings.of(flags)
        self.args: Any = None
        self.evaluations = ScriptEvaluations(self.start_recording)
        self.step = 0
        self.patches = Patches()
        setup.enable_mode(self.settings)
        scripts.load(self.patches)
        from megatron_det.integrations.script_resume import ScriptResume

        self.resume = ScriptResume(self.patches)
        self.watch = ScriptWatch(self.settings, self.patches)
        scripts.choose_backend(self.patches, self.backend, self.groups_exist)
        for name in ("validate_args", "load_checkpoint", "train", "training_log"):
            scripts.hook(self.patches, name, getattr(self, name))
        ScriptOutputs().install(self.patches)
        self.evaluations.install(self.patches)
        if self.settings.guarantee == Guarantee.LAYOUT:
            InvariantScript().install(self.patches)

    def backend(self, asked: str | None) -> str | None:
        if asked not in (None, "nccl", "gloo"):
            if self.settings.fixed_order and asked not in ("det_nccl", "det_gloo", "fake"):
                raise DeterminismError(
                    f"The script asks for the backend {asked!r}, whose sums {self.settings.guarantee.flag} cannot "
                    "order. Have it ask for nccl or gloo."
                )
            return asked
        return setup.backend(self.settings, "gloo" if asked == "gloo" or _cannot_use_nccl() else "nccl")

    def groups_exist(self) -> None:
        self.watch.has_groups = True
        if self.settings.guarantee:
            determinism.check_ranks_agree()

    def validate_args(self, call: _Call, given: dict[str, Any]) -> Any:
        args = self.args = given["args"]
        self.watch.checked()
        guarantee = max(self.settings.guarantee, take_guarantee(given))
        self.settings = dataclasses.replace(self.settings, guarantee=guarantee)
        if getattr(args, "transformer_impl", None) == "transformer_engine":
            stack.refuse_a_hidden_engine()
        if guarantee:  # before validation derives values that the user never set
            determinism.warn_of_unknown_arguments(args, scripts.argument_defaults())
        result = call()
        vars(args).update(vars(self.flags), **vars(guarantee.as_args()))
        if stack.gpu_in_use() and _started_by_us() and launcher.ranks_outnumber_gpus():
            args.local_rank = stack.device().index
        if getattr(args, "async_save", False) and not stack.gpu_in_use():
            raise InputError("--async-save: Megatron's saving process needs a GPU. Remove the flag here.")
        setup.enable_mode(self.settings, args)
        return result

    def load_checkpoint(self, call: _Call, given: dict[str, Any]) -> Any:
        result = call()
        self.step = result[0]
        return result

    def train(self, call: _Call, given: dict[str, Any]) -> Any:
        from megatron_det.collectives import is_fixed_order

        model, optimizer = given["model"], given["optimizer"]
        if self.args is None:
            raise DeterminismError(
                "The script did not pass its settings through Megatron's validate_args (as with --yaml-cfg), "
                "so they were not checked. Give them as flags, and attach before they are parsed."
            )
        if self.settings.fixed_order and not is_fixed_order():
            raise DeterminismError(
                "torch.distributed was initialised on a backend that we cannot order. Attach before "
                "init_process_group, and leave --distributed-backend at nccl or gloo."
            )
        configs = given["config"], getattr(model[0], "ddp_config", None), getattr(optimizer, "config", None)
        setup.enable_mode(self.settings, self.args, *configs)
        with self.evaluations.training(model, optimizer, self.resume.begin(given["opt_param_scheduler"])):
            return call()

    def start_recording(self, model: Any, optimizer: Any, args: Any) -> setup.Recording:
        self.watch.is_recorded = True
        options = {"arguments": vars(args), "resumed_from": self.step}
        return setup.Recording(self.settings, model, optimizer, **options)

    def training_log(self, call: _Call, given: dict[str, Any]) -> Any:
        if (recording := self.evaluations.recording) is not None:
            counted = self.args.log_num_zeros_in_grad and given["num_zeros_in_grad"] is not None
            metrics = {
                **given["loss_dict"],
                "grad-norm": given["grad_norm"],
                "params-norm": given["params_norm"],
                "num-zeros": int(given["num_zeros_in_grad"]) if counted else None,
            }
            recording.step(given["iteration"], metrics)
        return call()


def run(script: str, argv: Sequence[str], nproc: int | None) -> int:
    """Run `script` on every rank, as `python script argv` would. Returns the exit status."""
    if not Path(script).is_file():
        raise InputError(f"There is no script {script}. Check the path; the script comes before its flags.")
    launcher.world_size(nproc)
    setup.prepare_environment(RunSettings.of(split_flags(argv)[0]))
    # Before Megatron is imported, because a checkout's scripts sit beside its `megatron` package.
    sys.path.insert(0, str(Path(script).resolve().parent))
    if not launcher.is_one_rank_of_a_job() and not stack.gpu_in_use():
        with Patches() as patches:
            scripts.load(patches)  # once, for the ranks to inherit
    return launcher.run_job(_rank_main, (script, list(argv)), nproc, backend=None)


def _rank_main(script: str, argv: list[str]) -> int:
    sys.argv = [script, *argv]
    attach()
    assert _attached is not None
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if ending.code == 2:  # argparse has said why
            raise InputError(f"{script} refused its arguments.") from None
        if ending.code:
            raise RuntimeError(f"{script} exited with {ending.code!r}") from None
    _attached.watch.verify()
    return 0
