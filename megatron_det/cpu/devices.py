"""The CPU layer: what unmodified Megatron needs from torch in order to train without a GPU.

Megatron names CUDA throughout. These patches send each such request to the CPU. They apply to every Megatron
version, and are never installed when a GPU is in use. They are attribute patches because a
TorchFunctionMode is several times slower, and is off inside a custom backward.
"""

import contextlib
import functools
import sys
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from megatron_det.compat.patches import Patches
from megatron_det.cpu.generators import DeviceGenerator

_CPU = torch.device("cpu")

Callers = str | tuple[str, ...] | Callable[[types.CodeType], bool]
"""How their modules' names start, or a test of their code."""

_FACTORIES = (
    *("tensor", "as_tensor", "empty", "zeros", "ones", "full", "empty_strided", "eye"),
    *("arange", "linspace", "rand", "randn", "randint", "randperm"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"),
)
_TENSOR_FACTORIES = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")
_DOES_NOTHING = (
    *("synchronize", "set_device", "set_stream", "empty_cache", "init", "_lazy_init"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated"),
)
_MEMORY_COUNTERS = (
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
    "device_memory_used",
)


def install(patches: Patches) -> None:
    _map_devices(patches)
    _map_random_state(patches)
    _stand_in_for_streams(patches)
    _answer_device_queries(patches)


def called_from(packages: str | tuple[str, ...]) -> bool:
    """Whether the caller of the function that asks is in a module whose name starts so."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(packages)


def answer(patches: Patches, query: str, value: Any, callers: Callers) -> None:
    """Have a function of torch.cuda return `value` to those callers. One wrapper serves all: they cannot nest."""
    current = getattr(torch.cuda, query)
    real, answers = getattr(current, "answers", (current, []))
    answers = [*answers, (callers, value)]

    @functools.wraps(real)
    def ask(*args: Any, **kwargs: Any) -> Any:
        for asker, found in answers:
            if asker(sys._getframe(1).f_code) if callable(asker) else called_from(asker):
                return found
        return real(*args, **kwargs)

    vars(ask)["answers"] = real, answers
    patches.set(torch.cuda, query, ask)


def _is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.startswith("cuda"))


def _on_cpu(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            if _is_cuda(kwargs.get("device")):
                kwargs["device"] = _CPU
            kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


def _moves_to_cpu(to: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(to)
    def move(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and _is_cuda(args[0]):
            args = (_CPU, *args[1:])
        elif _is_cuda(kwargs.get("device")):
            kwargs["device"] = _CPU
        return to(self, *args, **kwargs)

    return move


def _map_devices(patches: Patches) -> None:
    # torch builds these tables of its factories on first use, by identity: let it see the real ones.
    from torch.jit._builtins import _get_builtin_table
    from torch.utils._device import _device_constructors

    _device_constructors()
    for name in _FACTORIES:
        patches.set(torch, name, _on_cpu(getattr(torch, name)))
        patches.set_item(_get_builtin_table(), id(getattr(torch, name)), f"aten::{name}")
    for name in _TENSOR_FACTORIES:
        patches.set(torch.Tensor, name, _on_cpu(getattr(torch.Tensor, name)))
    patches.set(torch.Tensor, "to", _moves_to_cpu(torch.Tensor.to))
    patches.set(torch.nn.Module, "to", _moves_to_cpu(torch.nn.Module.to))
    patches.set(torch.Tensor, "cuda", lambda self, *args, **kwargs: self)
    patches.set(torch.Tensor, "pin_memory", lambda self, *args, **kwargs: self)
    patches.set(torch.Tensor, "record_stream", lambda self, stream: None)

    # Megatron's optimizers tell dtypes apart by names such as "torch.cuda.FloatTensor".
    real_type = torch.Tensor.type

    def tensor_type(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = real_type(self, *args, **kwargs)
        if isinstance(result, str) and called_from("megatron."):
            return result.replace("torch.", "torch.cuda.")
        return result

    patches.set(torch.Tensor, "type", tensor_type)

    # Megatron's FSDP adapters ask for a "cuda" mesh.
    from torch.distributed.device_mesh import DeviceMesh

    @patches.around(DeviceMesh, "from_group")
    def mesh_from_group(
        from_group: Any, group: Any, device_type: str, *args: Any, **kwargs: Any
    ) -> DeviceMesh:
        return from_group(group, "cpu", *args, **kwargs)


def _map_random_state(patches: Patches) -> None:
    """Megatron's RNG tracker swaps the CUDA generator's state. Here, that is the CPU generator."""
    generator = torch.default_generator
    for module in (torch.cuda, torch.cuda.random):
        patches.set(module, "get_rng_state", lambda device="cuda": generator.get_state())
        patches.set(module, "set_rng_state", lambda new_state, device="cuda": generator.set_state(new_state))
        patches.set(module, "manual_seed", lambda seed: generator.manual_seed(int(seed)))
    patches.set(torch.cuda, "default_generators", (DeviceGenerator(),))
    lazy_call = torch.cuda._lazy_call

    def call_now(callback: Callable[[], Any], **kwargs: Any) -> Any:
        return (
            callback() if called_from(("megatron.", "transformer_engine.")) else lazy_call(callback, **kwargs)
        )

    patches.set(torch.cuda, "_lazy_call", call_now)

    # A loader with no generator draws its seed from the dropout stream, and a resume is then one draw off.
    create_loader = torch.utils.data.DataLoader.__init__

    @functools.wraps(create_loader)
    def with_own_generator(self: Any, *args: Any, **kwargs: Any) -> None:
        create_loader(self, *args, **kwargs)
        if self.generator is None and called_from("megatron."):
            self.generator = torch.Generator().manual_seed(torch.initial_seed())

    patches.set(torch.utils.data.DataLoader, "__init__", with_own_generator)


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.time = time.perf_counter()

    def record(self, stream: object = None) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        return 1e3 * (end.time - self.time)

    def wait(self, stream: object = None) -> None: ...
    def synchronize(self) -> None: ...
    def query(self) -> bool:
        return True


class _Stream(contextlib.nullcontext[None]):
    """Work on the CPU is done when its call returns, so there is never anything to wait for."""

    cuda_stream, device = 0, _CPU

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()

    def wait_stream(self, stream: object) -> None: ...
    def wait_event(self, event: object) -> None: ...
    def synchronize(self) -> None: ...
    def query(self) -> bool:
        return True


def _stand_in_for_streams(patches: Patches) -> None:
    # Each stand-in is a function of its own, because dynamo keys its rules on their identity.
    stream = _Stream()
    patches.set(torch.cuda, "Stream", _Stream)
    patches.set(torch.cuda, "Event", _Event)
    patches.set(torch.cuda, "current_stream", lambda device=None: stream)
    patches.set(torch.cuda, "default_stream", lambda device=None: stream)
    patches.set(torch.cuda, "stream", lambda stream: contextlib.nullcontext())
    patches.set(torch.cuda, "is_current_stream_capturing", lambda: False)
    for name in _DOES_NOTHING:
        patches.set(torch.cuda, name, lambda *args, **kwargs: None)
    patches.set(torch.cuda.nvtx, "range_push", lambda message: 0)
    patches.set(torch.cuda.nvtx, "range_pop", lambda: 0)


def _answer_device_queries(patches: Patches) -> None:
    # An index, as on a GPU: Megatron's RoPE and FSDP break on a CPU device here.
    patches.set(torch.cuda, "current_device", lambda: 0)
    for name in _MEMORY_COUNTERS:
        patches.set(torch.cuda, name, lambda device=None: 0)
