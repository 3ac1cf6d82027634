"""Getting torch and Megatron ready to run on this machine."""

import functools
import gc
import logging
import sys
import warnings
from typing import TYPE_CHECKING

from megatron_det.compat import extensions, probes
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError

if TYPE_CHECKING:
    import torch

_patches = Patches()


@functools.cache
def gpu_in_use() -> bool:
    """Whether this process can see a CUDA or ROCm device. It does not initialise one."""
    import torch

    return torch.cuda.device_count() > 0


def uses_stand_ins() -> bool:
    """Whether Transformer Engine runs here over torch versions of its kernels."""
    return not gpu_in_use() and probes.engine_suits_the_stand_ins()


def refuse_a_hidden_engine() -> None:
    """For a job that asks for Transformer Engine. Without a GPU, a version that has no stand-ins is hidden."""
    if (version := probes.transformer_engine_version()) and not gpu_in_use() and not uses_stand_ins():
        raise InputError(
            f"--transformer-impl transformer_engine: version {version} needs a GPU. "
            "Install the `te-cpu` extra, whose version runs without one, or pass --transformer-impl local."
        )


def device() -> "torch.device":
    """Where this rank computes."""
    import torch

    return torch.device("cuda", torch.cuda.current_device()) if gpu_in_use() else torch.device("cpu")


def prepare() -> None:
    """Import Megatron, with the CPU layer when there is no GPU, and patch its known faults. Idempotent."""
    if _patches:
        return
    from megatron_det.compat.cpu import devices, megatron_core
    from megatron_det.compat.cpu.engine import loader
    from megatron_det.compat.megatron import faults

    try:
        if not gpu_in_use():
            # Importing dynamo records torch's functions, which must still be the real ones.
            import torch._dynamo  # noqa: F401

            devices.install(_patches)
            megatron_core.run_fusions_eagerly(_patches)
            loader.install(_patches)
        with warnings.catch_warnings(), extensions.explaining_engine_failure():
            # Pages of warnings about absent optional packages. `doctor` reports those.
            warnings.simplefilter("ignore")
            _import_megatron()
        if not gpu_in_use():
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
        gc.freeze()
    finally:
        if was_enabled:
            gc.enable()


def restore() -> None:
    """Undo every patch that `prepare` made."""
    _patches.undo()


def _import_megatron() -> None:
    if not gpu_in_use():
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
