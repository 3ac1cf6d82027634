"""Importing Megatron, over the CPU layer where there is no GPU."""

import gc
import logging
import multiprocessing.spawn
import sys
import warnings
from typing import Any

from megatron_det.compat import classes, extensions, probes, stack
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError

_patches = Patches()


def prepare() -> None:
    """Import Megatron, with the CPU layer when there is no GPU, and patch its known faults. Idempotent."""
    if _patches:
        return
    from megatron_det.compat.megatron import faults
    from megatron_det.cpu import devices, megatron_core
    from megatron_det.cpu.engine import loader

    try:
        if not stack.gpu_in_use():
            # Importing dynamo records torch's functions, which must still be the real ones.
            import torch._dynamo  # noqa: F401

            devices.install(_patches)
            megatron_core.run_fusions_eagerly(_patches)
            loader.install(_patches)
            if probes.engine_suits_the_stand_ins():
                _prepare_spawned_processes(_patches)
        with warnings.catch_warnings(), extensions.explaining_engine_failure():
            # Pages of warnings about absent optional packages. `doctor` reports those.
            warnings.simplefilter("ignore")
            _import_megatron()
        if not stack.gpu_in_use():
            megatron_core.install(_patches)
        faults.install(_patches)
        extensions.explain_missing_apex(_patches)
    except BaseException:
        _patches.undo()
        raise


def preload() -> None:
    """`prepare`, at the start of a process of our own, keeping the garbage collector off what it imports.

    Visiting those objects takes a fifth of the start-up, and in a forked rank it copies their pages.
    """
    if _patches:
        return
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        prepare()
        classes.freeze()
    finally:
        if was_enabled:
            gc.enable()


def restore() -> None:
    """Undo every patch that `prepare` made."""
    _patches.undo()


def _import_megatron() -> None:
    if not stack.gpu_in_use():
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # "No CUDA runtime is found"
    try:
        import megatron.core.models.gpt.gpt_layer_specs
        import megatron.core.optimizer  # noqa: F401
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        package = "megatron-core" if missing == "megatron" else missing
        raise InputError(
            f"Megatron cannot be imported: {error}. Run `{sys.executable} -m pip install {package}`."
        ) from error


class _Preparation:
    """Unpickling it prepares the process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepare, (sys.path,)


def _prepare(path: list[str]) -> None:
    sys.path[:] = path
    prepare()


def _prepare_spawned_processes(patches: Patches) -> None:
    """Saving a checkpoint spawns a process, which imports the script again, and with it Transformer Engine."""
    patches.around(multiprocessing.spawn, "get_preparation_data")(
        lambda get_data, name: {**get_data(name), __name__: _Preparation()}
    )
