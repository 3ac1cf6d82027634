"""Megatron-Bridge 0.6. Each hook is named as the function that it wraps."""

import dataclasses
import functools
import importlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from megatron_det.adapters import loops
from megatron_det.checkpoints.continuity import State
from megatron_det.compat.imports import when_imported
from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Call, Given, Hook, Patches
from megatron_det.errors import DeterminismError
from megatron_det.rules import features
from megatron_det.runtime.configuration import Source
from megatron_det.runtime.run import Run

# The sections of its config. Of two with one name for a setting, the later that sets it decides.
_SECTIONS = (
    *("profiling", "logger", "rerun_state_machine", "tokenizer", "dataset", "dist", "rng", "checkpoint"),
    *("scheduler", "train", "validation", "ddp", "optimizer", "model"),
)
_RENAMED = {
    "num_moe_experts": "num_experts",
    "create_attention_mask": "create_attention_mask_in_dataloader",
    "inter_document_masking": "dataloader_inter_document_masking",
}
_NEGATED = {name: f"no_{name}" for name in ("load_optim", "load_rng", "save_optim", "save_rng")}
# What Bridge puts into its config as it sets up, and no user chooses.
_NO_SETTINGS = ("timers", "tokenizer", "no_sync_func", "grad_sync_func", "param_sync_func", "grad_scale_func")


def when_in_use(patches: Patches, hooks: Mapping[str, Hook]) -> None:
    """Wrap Bridge's functions, named as "module.function", if and when the program imports its `pretrain`."""

    def wrap(_: object) -> None:
        for path, hook in hooks.items():
            module, _, name = f"megatron.bridge.{path}".rpartition(".")
            if not hasattr(owner := importlib.import_module(module), name):
                raise DeterminismError(
                    f"This Megatron-Bridge lacks {path}, which we hook into. Use version 0.6."
                )
            patches.wrap(owner, name, hook)
        scripts.know_our_backends(
            importlib.import_module("megatron.bridge.training.utils.sig_utils"), patches
        )

    when_imported(patches, "megatron.bridge.training.pretrain", wrap)


def install(run: Run, patches: Patches) -> None:
    def once_configured(hook: Callable[..., Any]) -> Hook:
        """A program that calls parts of Bridge from a loop of its own is watched as any other."""
        return lambda call, given: hook(run, call, given) if run.is_configured else call()

    hooks: dict[str, Callable[..., Any]] = {
        "training.pretrain._pretrain": loops.pretrain,
        "training.setup._build_distributed_model": _build_distributed_model,
        "training.optim.setup_optimizer": setup_optimizer,
        "training.checkpointing.load_checkpoint": load_checkpoint,
        "data.loaders.build_train_valid_test_datasets": loops.build_train_valid_test_datasets,
        "data.loaders.build_train_valid_test_data_loaders": loops.build_train_valid_test_data_loaders,
        "training.train.train": train,
        "training.train.train_step": train_step,
        "training.utils.train_utils.calc_params_l2_norm": loops.calc_params_l2_norm,
        "training.utils.train_utils.training_log": training_log,
        "training.eval.evaluate_and_print_results": evaluate_and_print_results,
        "training.eval.evaluate": loops.evaluate,
        "training.checkpointing.save_checkpoint": save_checkpoint,
    }
    first = {"training.config.runtime_config_update": functools.partial(runtime_config_update, run)}
    when_in_use(patches, first | {path: once_configured(hook) for path, hook in hooks.items()})


def configs_of(config: Any) -> list[Any]:
    """Megatron's own configs among its sections."""
    return [getattr(config.model, "transformer", config.model), config.ddp, config.optimizer]


def _fields(config: Any) -> Iterator[tuple[Any, str, str]]:
    """Each setting's section, its name there, and ours for it."""
    sections = [getattr(config, name, None) for name in _SECTIONS]
    for section in filter(dataclasses.is_dataclass, [*sections, getattr(config.model, "transformer", None)]):
        for name in (field.name for field in dataclasses.fields(section)):  # type: ignore[arg-type]
            if name not in (*_NO_SETTINGS, "transformer") and not name.startswith("_"):
                yield section, name, (_RENAMED | _NEGATED).get(name, name)


def source_of(config: Any) -> Source:
    def read() -> dict[str, Any]:
        found = {name: getattr(config.comm_overlap, name, False) for name in features.DEFERRED.names}
        for section, name, ours in _fields(config):
            value = not getattr(section, name) if name in _NEGATED else getattr(section, name, None)
            found[ours] = value or found.get(ours) or value
        ranks = int(os.environ.get("WORLD_SIZE", "1"))
        return found | {"world_size": ranks, "data_parallel_size": getattr(config, "data_parallel_size", 0)}

    def write(changes: Mapping[str, Any]) -> None:
        for section, name, ours in _fields(config) if changes else ():
            if ours in changes:
                setattr(section, name, not changes[ours] if name in _NEGATED else changes[ours])
        for name in changes.keys() & features.DEFERRED.names if config.comm_overlap else ():
            setattr(config.comm_overlap, name, changes[name])  # it overrides the model's

    return Source(read, write, has_recipes=True)


def runtime_config_update(run: Run, call: Call, given: Given) -> None:
    scripts.set_up_logging()
    run.configure(source_of(given["cfg"]), call)


def _build_distributed_model(run: Run, call: Call, given: Given) -> Any:
    with run.building(given["pg_collection"], pads_the_vocabulary=given["cfg"].model.should_pad_vocab):
        return call()


def setup_optimizer(run: Run, call: Call, given: Given) -> Any:
    result = call()
    run.built(State(given["model"], *result))
    return result


def load_checkpoint(run: Run, call: Call, given: Given) -> Any:
    with Patches() as patches:
        if run.invariance:  # It needs none of the streams, whose place in the checkpoint follows the layout.
            patches.set(given["state"].cfg.checkpoint, "load_rng", False)
        return loops.load(run, State(given["model"], given["optimizer"], given["opt_param_scheduler"]), call)


def train(run: Run, call: Call, given: Given) -> None:
    state = State(given["model"], given["optimizer"], given["scheduler"])
    run.start(state, configs_of(given["global_state"].cfg)[0])
    call()


def train_step(run: Run, call: Call, given: Given) -> Any:
    done = given["global_state"].train_state.step
    given["forward_backward_func"] = run.schedule(given["forward_backward_func"], done)
    losses, _, _, is_leaving, _, grad_norm, *_ = result = call()
    if given["global_state"].cfg.logger.skip_train_metrics_log and not is_leaving:
        run.step(done + 1, {**losses, "grad-norm": grad_norm})
    return result


def training_log(run: Run, call: Call, given: Given) -> Any:
    more = {"max-attention-logit": given.get("log_max_attention_logit")}
    return loops.log(run, given["global_state"].train_state.step, call, given, more)


def evaluate_and_print_results(run: Run, call: Call, given: Given) -> Any:
    return loops.evaluation(run, given["state"].train_state.step, call, given)


def save_checkpoint(run: Run, call: Call, given: Given) -> None:
    state = State(given["model"], given["optimizer"], given["opt_param_scheduler"])
    step = given["state"].train_state.step
    run.save(state, step, lambda _: call(), non_persistent=given.get("non_persistent_ckpt"))
