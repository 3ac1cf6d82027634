"""ms-swift 4. Its steps come through `schedules.py`. Here are its settings, its loaders and its checkpoints."""

import dataclasses
import functools
import importlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from megatron_det.adapters import spelling
from megatron_det.adapters.swift_sampler import ExactSampler
from megatron_det.checkpoints.continuity import State
from megatron_det.compat.imports import when_imported
from megatron_det.compat.patches import Call, Given, Patches
from megatron_det.errors import DeterminismError, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.invariance.reference import ReferenceLayout
from megatron_det.runtime import configuration
from megatron_det.runtime.loop import Loop
from megatron_det.runtime.request_variable import Request

_RENAMED = {
    "output_dir": "save",
    "save_steps": "save_interval",
    "eval_steps": "eval_interval",
    "logging_steps": "log_interval",
    "dataset": "data_path",
    "fp8_format": "fp8",
    "fp4_format": "fp4",
}
_SIZES = {
    "tp": "tensor_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
}
# They say where the job starts from, which `load` does for us.
_STARTS = ("mcore_model", "mcore_adapter", "add_version")


def install(loop: Loop, patches: Patches) -> None:
    def wrap(package: Any) -> None:
        arguments = importlib.import_module(
            "swift.megatron.arguments.megatron_base_args"
        ).MegatronBaseArguments
        trainer = importlib.import_module("swift.megatron.trainers.base").BaseMegatronTrainer
        hooks = {
            arguments: (__post_init__, init_iters),
            trainer: (
                *(__init__, _load_checkpoint, _create_dataloader, setup_model_training),
                *(run_train_step, evaluate, save_checkpoint),
            ),
        }
        for owner, found in hooks.items():
            for hook in found:
                if not hasattr(owner, hook.__name__):
                    raise DeterminismError(
                        f"This ms-swift lacks {hook.__name__}, which we hook into. Use 4.6."
                    )
                patches.wrap(owner, hook.__name__, functools.partial(_spelled, hook, loop))

    when_imported(patches, "swift.megatron.trainers.base", wrap)


def _spelled(hook: Any, loop: Loop, call: Call, given: Given) -> Any:
    if not (loop.run.is_configured or hook is __post_init__):
        return call()
    args = getattr(given["self"], "args", given.get("args") or given["self"])
    with spelling.as_fields_of(args):
        return hook(loop, call, given)


def source_of(args: Any) -> configuration.Source:
    theirs = {_RENAMED.get(field.name, field.name): field.name for field in dataclasses.fields(args)}
    theirs = {ours: name for ours, name in theirs.items() if name not in _STARTS}
    theirs |= {
        name: name for name in ("deterministic_mode", "world_size", "data_parallel_size", "seq_length")
    }
    more: dict[str, Any] = {"transformer_impl": "transformer_engine"}

    def start() -> str:
        return "mcore_model" if args.tuner_type == "full" and not args.mcore_adapter else "mcore_adapter"

    def read() -> dict[str, Any]:
        found = {ours: getattr(args, name) for ours, name in theirs.items() if hasattr(args, name)}
        return more | found | {"load": getattr(args, start())}

    def write(changes: Mapping[str, Any]) -> None:
        for name, value in changes.items():
            if name == "load" and value:  # the folder of all its checkpoints, from which the job goes on
                saved = _checkpoints(value)
                vars(args).update({start(): str(saved[max(saved)]) if saved else value}, finetune=False)
            elif name in theirs and value is not None:
                setattr(args, theirs[name], value)
            elif name != "load":
                more[name] = value

    return configuration.Source(read, write, has_recipes=True)


def _checkpoints(output_dir: str) -> dict[int, Path]:
    found = (re.fullmatch(r"checkpoint-(\d+)", path.name) for path in Path(output_dir).glob("checkpoint-*"))
    return {int(match[1]): Path(output_dir, match[0]) for match in found if match}


def __post_init__(loop: Loop, call: Call, given: Given) -> None:
    args, source = given["self"], source_of(given["self"])

    def validate() -> None:
        """It makes the output folder and reads the checkpoint's arguments, so those are settled first."""
        if Request.current().prefix:
            args.output_dir, args.add_version = args.output_dir or "megatron_output", False
            with Patches() as patches:
                patches.set(args, "save_steps", args.save_steps)  # the evaluations follow it
                configuration.move_the_files(source)
        call()

    loop.run.configure(source, validate)
    if loop.run.job.guarantee == Guarantee.LAYOUT:
        _check_for_invariance(args, loop.run.job.reference_layout)


def _check_for_invariance(args: Any, reference_layout: str | None) -> None:
    layout = ReferenceLayout.parse(reference_layout)
    own_batches = [name for name in ("streaming", "rlhf_type", "enable_channel_loss") if getattr(args, name)]
    own_batches += ["task_type"] * (args.task_type != "causal_lm")
    if own_batches:
        raise DeterminismError(
            f"With --{own_batches[0]} {getattr(args, own_batches[0])}, ms-swift's ranks share out their data or add "
            "their losses in a way that we cannot repeat on other ranks. Ask for --deterministic-collectives."
        )
    if args.global_batch_size % (args.micro_batch_size * (layout.dp or 1)):
        raise DeterminismError(
            f"ms-swift gives each of {layout.dp} ranks as many microbatches. Change dp= or --global_batch_size."
        )
    for axis, name in _SIZES.items():
        if (size := getattr(layout, axis) or (axis == "ep" or getattr(args, name))) != getattr(args, name):
            raise DeterminismError(
                "ms-swift cuts its weights, adapters and padding to the sizes of the launch, so only its "
                f"data-parallel and pipeline sizes can differ from the reference layout's. Pass --{name} {size:d}"
                + ", or --reference-layout current" * (axis == "ep" and not layout.ep)
                + ", with ranks enough for that."
            )


def _ranks_that_sample(loop: Loop) -> int:
    """The data-parallel size whose order of samples the run has."""
    job = loop.run.job
    is_invariant = job.guarantee == Guarantee.LAYOUT
    return (ReferenceLayout.parse(job.reference_layout).dp or 1) if is_invariant else job.data_parallel_size


def init_iters(loop: Loop, call: Call, given: Given) -> None:
    """The steps in an epoch follow the data-parallel size."""
    from megatron.core import parallel_state

    with Patches() as patches:
        patches.set(parallel_state, "get_data_parallel_world_size", lambda: _ranks_that_sample(loop))
        call()


def _state(trainer: Any) -> State:
    return State(trainer.wrapped_models, trainer.optimizer, trainer.opt_param_scheduler)


def __init__(loop: Loop, call: Call, given: Given) -> None:
    with loop.run.building():
        call()
    loop.run.built(_state(given["self"]))


def _load_checkpoint(loop: Loop, call: Call, given: Given) -> None:
    trainer = given["self"]
    loop.run.load(_state(trainer), lambda: call() or trainer.state.iteration)


def _create_dataloader(loop: Loop, call: Call, given: Given) -> Any:
    from megatron.core import parallel_state

    run, args, sampler = loop.run, given["self"].args, given["batch_sampler"]
    if not run.job.guarantee:
        return call()
    dp, microbatches = parallel_state.get_data_parallel_group(), run.job.microbatches
    if hasattr(sampler, "shuffle"):
        mine, consumed = run.microbatches(dp), sampler.consumed_samples
    else:  # a validation set, in which ms-swift does not keep its place
        evaluations = given["self"].state.iteration // args.eval_steps if args.eval_steps else 0
        mine = range(dp.rank(), microbatches, dp.size())
        consumed = evaluations * args.eval_iters * args.global_batch_size
    given["batch_sampler"] = ExactSampler(sampler, _ranks_that_sample(loop), microbatches, mine, consumed)
    loader = call()
    loader.generator = torch.Generator().manual_seed(args.seed)  # or its workers' seeds come from dropout's
    return loader


def setup_model_training(loop: Loop, call: Call, given: Given) -> None:
    trainer = given["self"]
    step, saved = trainer.state.iteration, _checkpoints(trainer.args.output_dir)
    if loop.run.job.guarantee and max(saved, default=0) > step:
        raise InputError(
            f"This job starts after step {step}, and would save over {saved[max(saved)]}. Resume from that, or "
            "choose another --output_dir."
        )
    loop.begin(_state(trainer), step)
    call()


def run_train_step(loop: Loop, call: Call, given: Given) -> Any:
    goes_on, trainer = call(), given["self"]
    if trainer.state.iteration == loop.run.job.settings.get("exit_interval"):
        trainer.finalize_training()
        raise SystemExit(0)
    return goes_on


def evaluate(loop: Loop, call: Call, given: Given) -> Any:
    with loop.run.aside(given["self"].wrapped_models):
        return call()


def save_checkpoint(loop: Loop, call: Call, given: Given) -> None:
    trainer = given["self"]
    step = trainer.state.iteration
    folder = Path(trainer.args.output_dir, f"checkpoint-{step}")
    loop.run.save(_state(trainer), step, lambda _: call(), save=str(folder))
