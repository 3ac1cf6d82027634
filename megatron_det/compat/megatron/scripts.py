"""Hooks into `megatron.training`, the package that users' pretrain scripts are built on.

It has no plug-in interface in common between versions. The functions wrapped here have kept their names, and
the parameters that we read, from 0.16 to 0.21. Both are checked before anything is wrapped.
"""

import argparse
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import logging
import sys
import warnings
from typing import Any

from megatron_det.compat import stack
from megatron_det.compat.patches import Hook, Patches
from megatron_det.errors import DeterminismError

# Function: its module in megatron.training, and the parameters that we read.
_HOOKS = {
    "validate_args": ("arguments", "args"),
    "load_checkpoint": ("checkpointing", "ddp_model optimizer opt_param_scheduler"),
    "save_checkpoint": ("checkpointing", "iteration model optimizer opt_param_scheduler"),
    "build_train_valid_test_datasets": ("training", ""),
    "setup_model_and_optimizer": ("training", ""),
    "train": ("training", "model optimizer opt_param_scheduler config"),
    "pretrain": ("training", ""),
    "evaluate": ("training", "model"),
    "evaluate_and_print_results": ("training", "prefix model iteration"),
    "train_step": ("training", "forward_backward_func"),
    "training_log": ("training", "loss_dict iteration learning_rate loss_scale grad_norm params_norm"),
    "calc_params_l2_norm": ("training", ""),
    "build_train_valid_test_data_loaders": ("training", ""),
}


_logging: dict[str, Any] = {}
"""What importing `megatron.training` has asked of `logging.basicConfig`."""


def _module(name: str) -> Any:
    return importlib.import_module(f"megatron.training.{name}")


def exists() -> bool:
    return importlib.util.find_spec("megatron.training") is not None


def load(patches: Patches) -> None:
    """Import `megatron.training`, and refuse it if its hooks are unknown."""
    import megatron.core

    where = f"megatron-core {megatron.core.__version__} (at {megatron.core.__path__[0]})"
    if not exists():
        raise DeterminismError(
            f"{where} comes without megatron.training, which the script must be built on. Put a Megatron-LM "
            "checkout on PYTHONPATH, or install megatron-core 0.21 or later on Python 3.12."
        )
    unknown = []
    for name, (module, parameters) in _HOOKS.items():
        with warnings.catch_warnings(), Patches() as importing:
            warnings.simplefilter("ignore")
            importing.set(logging, "basicConfig", _logging.update)
            function = getattr(_module(module), name, None)
        if function is None or not set(parameters.split()) <= inspect.signature(function).parameters.keys():
            unknown.append(f"{module}.{name}({', '.join(parameters.split())})")
    if unknown:
        raise DeterminismError(
            f"{where} is not a version that we can hook into: megatron.training lacks {'; '.join(unknown)}. "
            "Use 0.16 to 0.21, or call enable_deterministic_mode and Recorder from the script itself."
        )
    _use_built_helpers(patches)
    know_our_backends(_module("dist_signal_handler"), patches)


def set_up_logging() -> None:
    """Once a program turns out to be on Megatron. In any other, this would silence its own `basicConfig`."""
    if _logging:
        logging.basicConfig(**_logging)


def parsed_arguments() -> Any:
    return _module("global_vars").get_args()


def hook(patches: Patches, name: str, around: Hook, *, module: str | None = None) -> None:
    """Wrap one of `_HOOKS`, or a function of `module`, there and wherever it has been imported by name."""
    patches.wrap(_module(module or _HOOKS[name][0]), name, around)


def argument_defaults() -> dict[str, Any]:
    """Megatron's own arguments, without a script's extra ones, as an empty command line gives them."""
    add_arguments = _module("arguments").add_megatron_arguments
    with Patches() as patches:
        skip_help_texts(patches)
        return vars(add_arguments(argparse.ArgumentParser()).parse_args([]))


def skip_help_texts(patches: Patches) -> None:
    """Megatron parses its own source for them, which takes nine tenths of the time to build its parser."""
    factory = getattr(sys.modules.get("megatron.training.argument_utils"), "ArgumentGroupFactory", None)
    if hasattr(factory, "_get_field_docstrings"):
        patches.set(factory, "_get_field_docstrings", lambda *args: {})


def _use_built_helpers(patches: Patches) -> None:
    """Start-up runs `make` for the datasets' C++ helpers, but the wheel has the binary and no Makefile.

    A checkout that cannot build them, for want of pybind11, borrows the installed wheel's.
    """
    from megatron.core.datasets import utils

    name = "megatron.core.datasets.helpers_cpp"
    if importlib.util.find_spec(name) is None:
        if importlib.util.find_spec("pybind11") is not None:
            return
        folders = [
            str(d.locate_file("megatron/core/datasets"))
            for d in importlib.metadata.distributions(name="megatron-core")
        ]
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
        if spec is None or spec.loader is None:
            return
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    patches.wrap(utils, "compile_helpers", lambda call, given: None)


def know_our_backends(handler: Any, patches: Patches) -> None:
    """The signal handler picks a device by the backend's name, and raises on any name but nccl and gloo."""
    import torch
    import torch.distributed as dist

    @patches.around(handler, "get_device")
    def device(get_device: Any, local_rank: int | None = None) -> torch.device:
        return stack.device() if "det_" in dist.get_backend() else get_device(local_rank)
