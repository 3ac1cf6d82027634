"""Our guarantees and run record on a user's own script, built on `megatron.training`."""

import argparse
import contextlib
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megatron_det import determinism
from megatron_det.checkpoints import metadata_file
from megatron_det.compat import stack
from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.runtime import placement, setup
from megatron_det.runtime.invariant_script import InvariantScript
from megatron_det.runtime.script_evaluations import ScriptEvaluations
from megatron_det.runtime.script_outputs import ScriptOutputs
from megatron_det.runtime.settings import RunSettings

if TYPE_CHECKING:
    from megatron_det.runtime.program import Program

_Call = Callable[[], Any]


def take_guarantee(given: dict[str, Any]) -> Guarantee:
    """What the arguments of a call to `validate_args` ask for, the script's defaults included."""
    defaults = argparse.Namespace(**(given.get("defaults") or {}))
    for name in metadata_file.OURS:
        if getattr(given["args"], name, None) is None:
            setattr(given["args"], name, getattr(defaults, name, None))
    guarantee = max(Guarantee.of(given["args"]), Guarantee.of(defaults))
    # Megatron's own check of this flag disagrees with NCCL's grammar. Ours takes its place.
    given["args"].deterministic_mode = False
    return guarantee


class MegatronTraining:
    """Each method is a hook around the function of that name in `megatron.training`."""

    def __init__(self, flags: argparse.Namespace, program: "Program", patches: Patches) -> None:
        from megatron_det.compat.megatron import script_faults, trackers
        from megatron_det.runtime.script_resume import ScriptResume

        self.flags, self.settings, self.program = flags, RunSettings.of(flags), program
        scripts.hook(patches, "load_checkpoint", program.while_loading)
        self.args: Any = None
        self.evaluations = ScriptEvaluations(self.start_recording)
        self.step = 0
        self.resume = ScriptResume(patches)
        self._auxiliary: dict[str, Any] = {}
        trackers.listen(self._auxiliary, patches)
        for name in (
            "validate_args",
            "load_checkpoint",
            "train",
            "training_log",
            "evaluate_and_print_results",
            "save_checkpoint",
        ):
            scripts.hook(patches, name, getattr(self, name))
        ScriptOutputs().install(patches)
        script_faults.install(patches)
        self.evaluations.install(patches)
        self._patches = patches

    def validate_args(self, call: _Call, given: dict[str, Any]) -> Any:
        args = self.args = given["args"]
        self.program.is_on_megatron_training = True
        scripts.set_up_logging()
        guarantee = max(self.settings.guarantee, take_guarantee(given))
        self.settings = dataclasses.replace(self.settings, guarantee=guarantee)
        if getattr(args, "transformer_impl", None) == "transformer_engine":
            stack.refuse_a_hidden_engine()
        if guarantee:  # before validation derives values that the user never set
            determinism.warn_of_unknown_arguments(args, scripts.argument_defaults())

        def validate() -> Any:
            result = call()
            vars(args).update(ours)
            return result

        ours = vars(self.flags) | vars(guarantee.as_args())
        for name in metadata_file.OURS:  # the command line's, or else the script's
            ours[name] = getattr(args, name) if ours[name] is None else ours[name]
        if guarantee == Guarantee.LAYOUT:
            invariant = InvariantScript()
            invariant.install(self._patches)
            result = invariant.validate_args(validate, given)
        else:
            result = validate()
        if stack.gpu_in_use() and placement.started_by_us() and placement.ranks_outnumber_gpus():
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
        self.program.stand_down()
        options = {"arguments": vars(args), "resumed_from": self.step}
        return setup.Recording(self.settings, model, optimizer, **options)

    def training_log(self, call: _Call, given: dict[str, Any]) -> Any:
        self._auxiliary.clear()
        with self._leaving_no_trace():
            result = call()
        if (recording := self.evaluations.recording) is not None:
            args = self.args
            counted = args.log_num_zeros_in_grad and given["num_zeros_in_grad"] is not None
            metrics = {
                **given["loss_dict"],
                "grad-norm": given["grad_norm"],
                "params-norm": given["params_norm"],
                "num-zeros": int(given["num_zeros_in_grad"]) if counted else None,
                "learning-rate": given["learning_rate"],
                "loss-scale": given["loss_scale"],
                "batch-size": scripts.batch_size(),
            }
            if scripts.is_the_rank_that_logs():
                metrics |= self._auxiliary
                if getattr(args, "log_max_attention_logit", False):
                    metrics["max_attention_logit"] = given["max_attention_logit"]
            recording.step(given["iteration"], metrics)
        return result

    def evaluate_and_print_results(self, call: _Call, given: dict[str, Any]) -> Any:
        with self._leaving_no_trace(given["model"]):
            return call()

    def save_checkpoint(self, call: _Call, given: dict[str, Any]) -> Any:
        with self._leaving_no_trace():
            return call()

    def _leaving_no_trace(self, model: Any = ()) -> contextlib.AbstractContextManager[None]:
        from megatron_det.model_state import side_effects

        return side_effects.undone(model) if self.settings.guarantee else contextlib.nullcontext()
