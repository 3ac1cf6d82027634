"""`megatron.training`, on which `pretrain_gpt.py` and most users' pretrain scripts are built.

It has no plug-in interface in common between versions. Each hook is named as the function that it wraps.
"""

import functools
import importlib
import importlib.util
from collections.abc import Mapping
from typing import Any

from megatron_det.adapters import loops
from megatron_det.checkpoints import sharded
from megatron_det.checkpoints.continuity import State
from megatron_det.compat import stack
from megatron_det.compat.megatron import run_config, scripts
from megatron_det.compat.patches import Call, Given, Patches
from megatron_det.cpu import startup
from megatron_det.runtime import outputs, placement
from megatron_det.runtime.configuration import Source
from megatron_det.runtime.run import Run

# From 0.21 on, the run config and not the arguments says where a run reads and writes.
_IN_THE_RUN_CONFIG = (
    *outputs.NAMES,
    "load",
    "ckpt_step",
    "pretrained_checkpoint",
    "non_persistent_ckpt_type",
)


def load(patches: Patches) -> None:
    """Import `megatron.training`, make it ready for this machine, and refuse it if its hooks are unknown."""
    startup.prepare()
    scripts.load(patches)
    if not stack.gpu_in_use():
        from megatron_det.cpu import megatron_core

        megatron_core.pretend_a_gpu(patches)
        sharded.save_without_a_server(patches)  # --async-save is refused here


def install(run: Run, patches: Patches) -> None:
    load(patches)
    for hook in (
        *(validate_args, loops.pretrain, setup_model_and_optimizer, load_checkpoint, train, train_step),
        *(loops.build_train_valid_test_datasets, loops.build_train_valid_test_data_loaders),
        *(
            loops.calc_params_l2_norm,
            training_log,
            evaluate_and_print_results,
            loops.evaluate,
            save_checkpoint,
        ),
    ):
        scripts.hook(patches, hook.__name__, functools.partial(hook, run))
    run_config.when_set(patches, lambda: run.is_configured and run.current_job())
    if importlib.util.find_spec("megatron.training.gpu_sniff_test"):
        hook = functools.partial(loops.aside, run)
        scripts.hook(patches, "run_gpu_sniff_test", hook, module="gpu_sniff_test")


def source_of(args: Any) -> Source:
    def read() -> dict[str, Any]:
        found = dict(vars(args))
        for section in map(vars, run_config.sections()):
            found |= {name: section[name] for name in _IN_THE_RUN_CONFIG if name in section}
        return found

    def write(changes: Mapping[str, Any]) -> None:
        vars(args).update(changes)
        for section in run_config.sections():
            vars(section).update({name: value for name, value in changes.items() if name in vars(section)})

    return Source(read, write, scripts.argument_defaults)


def validate_args(run: Run, call: Call, given: Given) -> Any:
    scripts.set_up_logging()
    result = run.configure(source_of(given["args"]), call, given.get("defaults"))
    if stack.gpu_in_use() and placement.started_by_us() and placement.ranks_outnumber_gpus():
        given["args"].local_rank = stack.device().index
    return result


def setup_model_and_optimizer(run: Run, call: Call, given: Given) -> Any:
    with run.building(given.get("pg_collection"), pads_the_vocabulary=None):
        model, optimizer, scheduler, *_ = result = call()
    run.built(State(model, optimizer, scheduler))
    return result


def load_checkpoint(run: Run, call: Call, given: Given) -> Any:
    if not run.is_configured or (
        given["optimizer"] is None and not run.job.skip_train
    ):  # such as a teacher's
        return call()
    return loops.load(run, State(given["ddp_model"], given["optimizer"], given["opt_param_scheduler"]), call)


def train(run: Run, call: Call, given: Given) -> Any:
    run.start(State(given["model"], given["optimizer"], given["opt_param_scheduler"]), given["config"])
    return call()


def train_step(run: Run, call: Call, given: Given) -> Any:
    if run.recording:
        done = (
            scripts.parsed_arguments().curr_iteration
            if given.get("iteration") is None
            else given["iteration"]
        )
        given["forward_backward_func"] = run.schedule(given["forward_backward_func"], done)
    return call()


def training_log(run: Run, call: Call, given: Given) -> Any:
    is_logged = run.is_configured and run.job.settings.get("log_max_attention_logit")
    more = {"max_attention_logit": given["max_attention_logit"]} if is_logged else {}
    return loops.log(run, given["iteration"], call, given, more)


def evaluate_and_print_results(run: Run, call: Call, given: Given) -> Any:
    return loops.evaluation(run, given["iteration"], call, given)


def save_checkpoint(run: Run, call: Call, given: Given) -> None:
    if not run.is_configured:
        return call()
    if given.get("save"):
        given["save"] = outputs.moved("ckpt_convert_save", given["save"])
    state = State(given["model"], given["optimizer"], given["opt_param_scheduler"])
    where = {"save": given.get("save"), "non_persistent": given.get("non_persistent_ckpt")}
    run.save(state, given["iteration"], lambda _: call(), **where)
