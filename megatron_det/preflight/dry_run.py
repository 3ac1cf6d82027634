"""Running a pretrain script as far as Megatron's `pretrain`, on a machine that is not the job's.

The patches are for megatron.training 0.16 to 0.21, and last for one call.
"""

import argparse
import contextlib
import importlib
import importlib.util
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from megatron_det.compat import probes
from megatron_det.compat.imports import when_imported
from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.cpu import startup
from megatron_det.errors import InputError
from megatron_det.preflight import command_lines, handover, read_only
from megatron_det.preflight.handover import Handover

_ARCHITECTURE = 10  # Megatron asks for no particular CUDA_DEVICE_MAX_CONNECTIONS on it
_ANSWERS = {
    "get_device_arch_version": _ARCHITECTURE,
    "is_te_min_version": True,
    "is_flashinfer_min_version": True,
}
_ASKERS = (
    "megatron.training.arguments",
    "megatron.core.transformer.transformer_config",
    "megatron.core.optimizer.optimizer_config",
)
# The configs test these for None, which they are without Transformer Engine.
_ENGINES_FUNCTIONS = {
    "megatron.core.models.common.embeddings.rope_utils": ("fused_apply_rotary_pos_emb",),
    "megatron.core.transformer.moe.moe_utils": (
        *("fused_permute", "fused_permute_with_probs", "fused_unpermute"),
        *("fused_sort_chunks_by_index", "fused_sort_chunks_by_index_with_probs"),
    ),
}
_OTHER = "Check its flags without the script, or call megatron_det.determinism.check in it."

_Call = Callable[[], Any]


class _Stop(BaseException):
    """Not an `Exception`, which the script might catch."""


def has_training() -> bool:
    startup.prepare()
    return importlib.util.find_spec("megatron.training") is not None


def assume_a_node(patches: Patches) -> None:
    """Have the rules take a GPU, Transformer Engine and Apex for present, as they are where the job runs."""
    if probes.transformer_engine_version() is None:  # a recent one, then
        patches.set(probes, "fused_aux_loss_is_deterministic", probes.megatron_orders_fused_aux_loss)
    for probe in ("transformer_engine_version", "apex_version"):
        version = getattr(probes, probe)() or "unknown"
        patches.set(probes, probe, lambda version=version: version)
    if not probes.cuda_chips():  # Hopper, on which the rules are strictest
        patches.set(probes, "cuda_chips", lambda: ("sm_90",))


def answer_for_a_node(patches: Patches) -> None:
    """Megatron's validation asks for the GPU's architecture and for library versions. This machine's do not count."""
    import torch

    for module in filter(None, map(sys.modules.get, _ASKERS)):
        for name in _ANSWERS.keys() & vars(module).keys():
            patches.set(module, name, lambda *args, name=name, **kwargs: _ANSWERS[name])
    for path, names in _ENGINES_FUNCTIONS.items():
        for name in names:
            patches.set(
                module := importlib.import_module(path), name, getattr(module, name, None) or object()
            )
    patches.set(torch.cuda, "get_device_capability", lambda *args: (_ARCHITECTURE, 0))


def run(script: str | None, argv: Sequence[str], validate: scripts.Hook, gaps: list[str]) -> Handover | None:
    """Run `script`, or else Megatron's own parser, with `validate` as a hook around `validate_args`.

    `gaps` gets a sentence for whatever could not be examined. If there is no result, one of them says why.
    """
    from megatron_det.adapters import megatron_training

    with Patches() as patches:
        megatron_training.load(patches)
        dry = _DryRun(script, validate, gaps, patches)
        patches.set(sys, "argv", [script or "megatron", *argv])
        try:
            if script:
                runpy.run_path(script, run_name="__main__")
            else:
                _training("arguments").validate_args(_training("arguments").parse_args())
        except _Stop:
            return dry.handover
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            if dry.args is None:
                raise InputError(
                    f"{script or 'Megatron'} ended before validate_args: {_describe(error)}"
                ) from None
            gaps.append(f"{script} fails here before its configs and model are known: {_describe(error)}")
            return None
    if dry.args is None:
        raise InputError(f"{script} never gave its settings to megatron.training or to Bridge. {_OTHER}")
    gaps.append(f"{script} never calls pretrain, so its configs and model were not judged.")
    return None


def _training(module: str) -> Any:
    return importlib.import_module(f"megatron.training.{module}")


class _DryRun:
    """Each public method is a hook around the function of that name in `megatron.training`.

    A script validates its arguments and then calls `pretrain`, or in older versions `pretrain` validates them.
    """

    def __init__(self, script: str | None, validate: scripts.Hook, gaps: list[str], patches: Patches) -> None:
        import torch.distributed as dist

        from megatron_det.adapters import attachment, bridge

        self._script, self._validate, self._gaps, self._patches = script, validate, gaps, patches
        self._start = len(gaps)
        self._pretrain: dict[str, Any] | None = None
        self.args: Any = None
        self.handover: Handover | None = None
        scripts.hook(patches, "parse_args", self.parse_args, module="arguments")
        scripts.hook(patches, "validate_args", self.validate_args)
        scripts.hook(patches, "set_global_variables", self.set_global_variables, module="global_vars")
        scripts.hook(patches, "pretrain", self.pretrain)
        scripts.hook(patches, "load_args_from_checkpoint", lambda call, given: None, module="checkpointing")
        bridge.when_in_use(patches, {"training.config.runtime_config_update": self.runtime_config_update})
        # It would open a store on the job's first node.
        restart = _training("inprocess_restart")
        patches.set(restart, "maybe_wrap_for_inprocess_restart", lambda pretrain: (pretrain, None))
        scripts.skip_help_texts(patches)
        patches.set(dist, "init_process_group", self._start_no_rank)
        when_imported(patches, "ray", lambda ray: patches.wrap(ray, "init", self._start_no_rank))
        patches.set(attachment, "current", self._cannot_read)
        answer_for_a_node(patches)
        for name in [name for name in vars(_training("global_vars")) if name.startswith("_GLOBAL_")]:
            patches.set(_training("global_vars"), name, None)
        experimental = importlib.import_module("megatron.core.config")
        patches.set(experimental, "ENABLE_EXPERIMENTAL", experimental.ENABLE_EXPERIMENTAL)

    def parse_args(self, call: _Call, given: dict[str, Any]) -> Any:
        add_flags = given.get("extra_args_provider") or (lambda parser: parser)

        def forgiving(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
            def parse(*, skip_unknown: bool = False) -> argparse.Namespace:
                del self._gaps[self._start :]  # a script may parse twice
                args = command_lines.parse(parser, sys.argv[1:], self._gaps, skip_unknown=skip_unknown)
                if getattr(args, "yaml_cfg", None):
                    raise InputError(
                        "--yaml-cfg goes around validate_args, and our checks. Give flags instead."
                    )
                return args

            parser = add_flags(parser)
            vars(parser).update(parse_args=parse, parse_known_args=lambda: (parse(skip_unknown=True), []))
            return parser

        given["extra_args_provider"] = forgiving
        return call()

    def validate_args(self, call: _Call, given: dict[str, Any]) -> Any:
        args = self.args = given["args"]
        if getattr(args, "use_checkpoint_args", False):
            self._gaps.append(
                "--use-checkpoint-args: no checkpoint was opened, so its settings were not judged."
            )

        def validate() -> None:
            with self._or_stop(
                "Megatron's own validation stops here, so later derived values were not judged"
            ):
                try:
                    call()
                finally:
                    for name, value in (given.get("defaults") or {}).items():
                        if getattr(args, name, None) is None:
                            setattr(args, name, value)

        self._validate(validate, given)
        read_only.install(self._stop_before, self._patches)
        if self._pretrain is not None or not self._script:
            self._finish()
        return args

    def runtime_config_update(self, call: _Call, given: dict[str, Any]) -> NoReturn:
        """Megatron-Bridge's validation, with which its `pretrain` begins."""
        from megatron_det.adapters import bridge

        source = bridge.source_of(given["cfg"])
        args = argparse.Namespace(**source.read())

        def validate() -> None:
            os.environ["WORLD_SIZE"] = str(args.world_size)
            source.write({"deterministic_mode": False})
            call()
            vars(args).update(source.read())

        self.validate_args(validate, {"args": args})
        self.handover = Handover(bridge.configs_of(given["cfg"]), handover.of_a_provider(given["cfg"].model))
        raise _Stop

    def set_global_variables(self, call: _Call, given: dict[str, Any]) -> None:
        """It would open the tokenizer and the loggers. No rule reads the vocabulary's size."""
        args = _training("global_vars")._GLOBAL_ARGS = given["args"]
        if not getattr(args, "padded_vocab_size", None):
            args.padded_vocab_size = args.make_vocab_size_divisible_by * args.tensor_model_parallel_size

    def pretrain(self, call: _Call, given: dict[str, Any]) -> None:
        self._pretrain = given
        call() if self.args is None else self._finish()

    def _finish(self) -> NoReturn:
        with self._or_stop("The configs and the model cannot be set up here, and were not judged"):
            self.set_global_variables(lambda: None, {"args": self.args})
            if self._pretrain is None:
                self.handover = handover.of_arguments(self.args, sys.argv[1:])
            else:
                self.handover = handover.of_pretrain(self._pretrain)
        raise _Stop

    @contextlib.contextmanager
    def _or_stop(self, gap: str) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self._gaps.append(f"{gap}: {_describe(error)}")
            raise _Stop from None

    def _stop_before(self, action: str) -> NoReturn:
        self._gaps.append(
            f"{self._script or 'Megatron'} {action} before pretrain. It was stopped there, so its configs and "
            "model were not judged."
        )
        raise _Stop

    def _start_no_rank(self, *args: Any, **kwargs: Any) -> NoReturn:
        if self.args is not None:
            self._stop_before("starts its ranks")
        raise InputError(
            f"{self._script} starts its ranks before it gives its settings to megatron.training, so check cannot "
            f"read them. {_OTHER}"
        )

    def _cannot_read(self) -> NoReturn:
        raise InputError(
            f"{self._script} has an adapter of its own, whose settings check cannot read. {_OTHER}"
        )


def _describe(error: BaseException) -> str:
    """Many of Megatron's assertions have no message."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split()) if error.args and error.args[0] is not None else frame.line
    return f"{type(error).__name__} in {frame.name}: {text}"
