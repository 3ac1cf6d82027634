"""The part of the CPU layer that patches Megatron itself. It applies to every version."""

import functools
import inspect
import logging
import sys
import types
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat.megatron import faults
from megatron_det.compat.patches import Patches
from megatron_det.cpu import devices


def run_fusions_eagerly(patches: Patches) -> None:
    """`jit_fuser` is `torch.compile`, which on a CPU takes tens of seconds and a C++ compiler.

    Functions that Megatron has already decorated are unwrapped, so the order of imports does not matter.
    """
    real_compile = torch.compile

    @functools.wraps(real_compile)
    def compile_unless_megatron(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile_unless_megatron, **options)
        if inspect.isfunction(model) and model.__module__.startswith(("megatron.", "transformer_engine.")):
            return model
        return real_compile(model, **options)

    patches.set(torch, "compile", compile_unless_megatron)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            classes = [value for value in vars(module).values() if issubclass(type(value), type)]
            for owner in [module, *(cls for cls in classes if cls.__module__ == name)]:
                _unwrap_compiled(patches, owner, real_compile)


def _unwrap_compiled(patches: Patches, owner: object, real_compile: object) -> None:
    for name, value in list(vars(owner).items()):
        function = value.__func__ if type(value) is staticmethod else value
        if function is real_compile:
            patches.set(owner, name, torch.compile)
        elif type(function) is types.FunctionType and hasattr(function, "_torchdynamo_orig_callable"):
            eager = function._torchdynamo_orig_callable
            patches.set(owner, name, eager if function is value else staticmethod(eager))


def install(patches: Patches) -> None:
    _share_one_generator(patches)
    _count_a_device_for_whoever_seeds(patches)
    _split_sizes_as_arrays(patches)
    _scale_fsdp_gradients_first(patches)
    _tell_offloaded_parameters_apart(patches)


def _share_one_generator(patches: Patches) -> None:
    from megatron.core.tensor_parallel import random

    # Bound by name when Megatron was imported, which may have been before the CPU layer.
    patches.set(random, "_lazy_call", torch.cuda._lazy_call)
    # The tracker warns of each draw from the CPU generator, which here is the one that it manages.
    logger = logging.getLogger(random.__name__)
    patches.set(logger, "filters", [*logger.filters, lambda record: "CPU RNG state" not in str(record.msg)])


def _count_a_device_for_whoever_seeds(patches: Patches) -> None:
    """Trainers copy Megatron-LM's `_set_random_seed`, which seeds the RNG tracker only if it counts a device."""
    devices.answer(
        patches, "device_count", 1, lambda code: "model_parallel_cuda_manual_seed" in code.co_names
    )


def _split_sizes_as_arrays(patches: Patches) -> None:
    """The MoE dispatcher turns split sizes into arrays only while it moves them off a GPU."""
    from megatron.core.transformer.moe import token_dispatcher

    def on_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor

    patches.set(token_dispatcher, "maybe_move_tensor_to_cpu", on_host)


def _scale_fsdp_gradients_first(patches: Patches) -> None:
    """In fp32, Megatron-FSDP scales with NCCL's PREMUL_SUM, which gloo lacks."""
    if (buffers := faults.fsdp_buffers()) is None:
        return

    @patches.around(buffers, "gradient_reduce_preprocessing")
    def scale_first_on_gloo(
        preprocess: Any, grad_data: torch.Tensor, scaling_factor: Any, *args: Any, **kwargs: Any
    ) -> Any:
        op = preprocess(grad_data, scaling_factor, *args, **kwargs)
        if op == dist.ReduceOp.PREMUL_SUM:
            grad_data.data.mul_(scaling_factor)
            return dist.ReduceOp.SUM
        return op


class _OnTheDevice(torch.overrides.TorchFunctionMode):
    """`is_cuda` is true of every tensor but those that come from a call to `cpu`."""

    def __init__(self) -> None:
        super().__init__()
        self._on_host: dict[int, object] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_on_host = bool(args) and id(args[0]) in self._on_host
        if func == torch.Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return not is_on_host
        result = func(*args, **kwargs or {})
        if is_on_host or func is torch.Tensor.cpu:
            self._on_host[id(result)] = result
        return result


def _tell_offloaded_parameters_apart(patches: Patches) -> None:
    """`--optimizer-cpu-offload` makes host copies of what is on a GPU, and then needs one of all that is not."""
    from megatron.core.optimizer.cpu_offloading.hybrid_optimizer import HybridDeviceOptimizer

    @patches.around(HybridDeviceOptimizer, "_get_sub_optimizer_param_groups")
    def as_on_a_gpu(split: Any, *args: Any, **kwargs: Any) -> Any:
        with _OnTheDevice():
            return split(*args, **kwargs)


def pretend_a_gpu(patches: Patches) -> None:
    """Without a GPU, `megatron.training.initialize` refuses to start, and skips the groups and seeds."""
    starters = "megatron.training.initialize", "megatron.bridge.training.initialize"
    devices.answer(patches, "is_available", True, starters)
    devices.answer(patches, "device_count", 1, starters)
    # An architecture on which Megatron asks for no particular CUDA_DEVICE_MAX_CONNECTIONS.
    chip = types.SimpleNamespace(name="CPU", major=10, minor=0, total_memory=0)
    devices.answer(patches, "get_device_properties", chip, "megatron.training")
    devices.answer(patches, "get_device_capability", (chip.major, chip.minor), "megatron.training")
    devices.answer(patches, "mem_get_info", (0, 0), "megatron.")
    counters = ("reserved_bytes.all.current", "allocated_bytes.all.current", "allocated_bytes.all.peak")
    devices.answer(
        patches, "memory_stats", dict.fromkeys((*counters, "allocation.all.current"), 0), "megatron."
    )
