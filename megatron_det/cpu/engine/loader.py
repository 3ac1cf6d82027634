"""Importing Transformer Engine over the stand-ins. It applies to version 2.21, whose calls they follow."""

import importlib
import importlib.util
import os
import sys
import types
import warnings
from typing import Any

import torch

from megatron_det.compat import probes
from megatron_det.compat.patches import Patches
from megatron_det.cpu import devices
from megatron_det.cpu.engine import (  # noqa: F401  (they fill `tex`)
    activations,
    apex,
    attention_backends,
    gemm,
    mamba,
    multi_tensor,
    norms,
    operands,
    permutation,
    quantization,
    rope,
    router,
    scaling,
    softmax,
    triton_kernels,
)
from megatron_det.cpu.engine.extension import tex
from megatron_det.errors import InputError

_PACKAGE = "transformer_engine"
_CALLERS = (_PACKAGE, "megatron.core.extensions")


def install(patches: Patches) -> None:
    """Call it before Megatron is imported. The imports cannot be undone, but the patches can."""
    if not probes.engine_suits_the_stand_ins():
        if probes.transformer_engine_version():
            # Megatron would give its optimizer to that version's kernels, even with --transformer-impl local.
            patches.set_item(sys.modules, _PACKAGE, None)
        return
    hopper = types.SimpleNamespace(name="CPU", major=9, minor=0, multi_processor_count=132, total_memory=0)
    devices.answer(patches, "get_device_properties", hopper, _CALLERS)
    devices.answer(patches, "get_device_capability", (9, 0), _CALLERS)
    is_cuda: Any = torch._C.TensorBase.is_cuda
    patches.set(
        torch.Tensor, "is_cuda", property(lambda self: devices.called_from(_PACKAGE) or is_cuda.__get__(self))
    )
    for module in (tex, *apex.MODULES, *mamba.MODULES):
        patches.set_item(sys.modules, module.__name__, module)
    if _PACKAGE not in sys.modules:
        _import()
    elif sys.modules[f"{_PACKAGE}.pytorch.constants"].tex is not tex:
        raise InputError(
            "Transformer Engine was imported with its own kernels, and there is no GPU. "
            "Call megatron_det.attach() before importing it."
        )
    # Only now: on import it would look for a GPU's attention packages.
    devices.answer(patches, "is_available", True, f"{_PACKAGE}.pytorch.module")
    # It would ask for torch's CUDA version or for a Blackwell GPU, which decide nothing here.
    for recipe in ("FP8_BLOCK_SCALING", "MXFP8", "NVFP4"):
        patches.set(sys.modules[f"{_PACKAGE}.pytorch.quantization"], f"_{recipe}_SUPPORT", (True, ""))
    # They would first move the tensor to a GPU, which inside torch's dispatcher dequantizes it again.
    for storage, name in (("mxfp8", "_FromMXFP8Func"), ("nvfp4", "_FromNVFP4Func")):
        owner = getattr(sys.modules[f"{_PACKAGE}.pytorch.tensor.storage.{storage}_tensor_storage"], name)
        patches.set(
            owner, "forward", staticmethod(lambda _, tensor, dtype: operands.widened(tensor).to(dtype))
        )
    attention_backends.install(patches)
    for name in permutation.launchers.__all__:
        patches.set(sys.modules[permutation.launchers.__name__], name, getattr(permutation.launchers, name))
    # Scratch memory for one kernel, which it would look up by CUDA device.
    routers = importlib.import_module(f"{_PACKAGE}.pytorch.router")
    patches.set(routers, "_get_moe_aux_loss_workspace", lambda device: None)
    triton_kernels.install(patches)


def _import() -> None:
    spec: Any = importlib.util.find_spec(_PACKAGE)
    package = importlib.util.module_from_spec(spec)
    with Patches() as patches, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patches.set_item(os.environ, "NVTE_PROJECT_BUILDING", "1")  # so that it loads no library
        patches.set_item(sys.modules, f"{_PACKAGE}.jax", None)
        # The package's own code comes last: it would load the compiled extension, and hide any error.
        sys.modules[_PACKAGE] = package
        try:
            patches.set(
                importlib.import_module(f"{_PACKAGE}.common"),
                "load_framework_extension",
                lambda framework: None,
            )
            importlib.import_module(f"{_PACKAGE}.pytorch")
            spec.loader.exec_module(package)
        except ModuleNotFoundError as error:
            del sys.modules[_PACKAGE]
            raise InputError(
                f"Transformer Engine cannot be imported: {error}. Install the te-cpu extra, which has what it needs."
            ) from error
