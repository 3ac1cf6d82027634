"""Modules and their arguments as tensors and plain data, which `torch.load(weights_only=True)` reads.

A class or function is stored as its name. Reading calls no constructor, and looks a name up only among
torch's layers, Megatron's, and the Python modules that the reader passes in. Anything else becomes `Missing`.
"""

import collections
import dataclasses
import enum
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_det.compat.torch import module_calls

_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.Size)
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_CLASSES = re.compile(
    r"(torch\.nn\.modules|megatron\.core|transformer_engine\.pytorch|megatron_det\.process_groups)(\.[a-z]\w*)*"
)
_FUNCTIONS = re.compile(
    r"torch\.nn\.functional|torch\.autograd\.grad_mode"
    r"|megatron\.core\.(fusions\.\w+|activations|transformer\.utils|tensor_parallel\.layers)"
)


class NotStored(Exception):
    """The call needs something that the capture does not hold."""


class Missing:
    """Most of what cannot be stored, such as an initialiser, is never used. This objects when it is."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise NotStored(self._what)

    __call__ = __getattr__ = __getitem__ = __iter__ = _refuse


def store_tensor(tensor: Tensor) -> Any:
    """A copy on the host, with the strides, since a kernel's bits can depend on them."""
    values = module_calls.plain(tensor)
    if values is not tensor or tensor.layout != torch.strided:
        return "missing", f"a {type(tensor).__name__} that is sharded, sparse or quantized"
    span = tensor.numel() and 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    if span * tensor.itemsize > tensor.untyped_storage().nbytes():
        return "missing", "a tensor whose memory was freed"
    flat = tensor.detach().as_strided((span,), (1,)).to("cpu", copy=True)
    return "tensor", flat, tuple(tensor.shape), tensor.stride(), tensor.is_cpu, tensor.requires_grad


class Writer:
    """What one writer meets twice is stored once, so tied weights stay tied."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return "plain", value
        if isinstance(value, enum.Enum):
            return "enum", _name(kind), value.name
        if isinstance(value, list | tuple | set):
            return next(n for n, each in _CONTAINERS.items() if isinstance(value, each)), [*map(self, value)]
        if kind in (dict, collections.OrderedDict):
            return "dict", [(self(key), self(item)) for key, item in value.items()]
        if kind is torch.device:
            return "device", value.type == "cpu"
        if kind is functools.partial:
            return "partial", self(value.func), self(value.args), self(value.keywords)
        if isinstance(value, dist.ProcessGroup):
            alone = value.size() == 1
            return ("group",) if alone else ("missing", f"a group of {value.size()} ranks, to communicate in")
        if inspect.isclass(value) or inspect.isfunction(value) or inspect.isbuiltin(value):
            return "named", _name(value)
        if not (isinstance(value, Tensor | nn.Module) or dataclasses.is_dataclass(value)):
            return "missing", f"a {kind.__qualname__}, which a capture cannot hold"
        if id(value) in self._seen:
            return "again", self._seen[id(value)][0]
        self._seen[id(value)] = (number := len(self._seen)), value
        attributes = getattr(value, "__dict__", {})
        if isinstance(value, Tensor):
            marks = {name: each for name, each in attributes.items() if type(each) in _PLAIN}
            main_grad = getattr(attributes.get("main_grad"), "dtype", None)
            return "values", number, store_tensor(value), isinstance(value, nn.Parameter), marks, main_grad
        left_out = {*_OF_EVERY_MODULE, "_compiled_call_impl"} if isinstance(value, nn.Module) else ()
        return "object", number, _name(kind), {k: self(v) for k, v in attributes.items() if k not in left_out}


def _name(value: Any) -> tuple[str, str]:
    if value.__name__ in vars(nn.functional) and vars(nn.functional)[value.__name__] is value:  # or built in
        return "torch.nn.functional", value.__name__
    return str(value.__module__), value.__qualname__


class Reader:
    """Reads what one `Writer` wrote. `group` gives a process group of this rank alone."""

    def __init__(
        self, device: torch.device, trusted: Mapping[str, ModuleType], group: Callable[[], Any]
    ) -> None:
        self._device, self._trusted, self._group = device, trusted, group
        self._seen: dict[int, Any] = {}

    def __call__(self, stored: Any) -> Any:
        match stored:
            case "plain", value:
                return value
            case (("list" | "tuple" | "set") as kind, items):
                return _CONTAINERS[kind](map(self, items))
            case "dict", items:
                return {self(key): self(item) for key, item in items}
            case "device", on_host:
                return torch.device("cpu") if on_host else self._device
            case "partial", function, args, keywords:
                return functools.partial(self(function), *self(args), **self(keywords))
            case ("group",):
                return self._group()
            case "missing", what:
                return Missing(what)
            case "again", number:
                return self._seen[number]
            case "named", (module, name):
                return self._find(module, name, _FUNCTIONS) or _not_imported(module, name)
            case "enum", (module, name), member:
                kind = self._find(module, name, _CLASSES)
                return kind[member] if isinstance(kind, enum.EnumMeta) else _not_imported(module, name)
            case "tensor", flat, shape, strides, on_host, requires_grad:
                flat = flat.to("cpu" if on_host else self._device, copy=True)
                return flat.as_strided(shape, strides).detach().requires_grad_(requires_grad)
            case "values", number, values, is_parameter, marks, main_grad:
                self._seen[number] = tensor = self(values)
                if isinstance(tensor, Tensor):
                    if is_parameter:
                        self._seen[number] = tensor = nn.Parameter(tensor, tensor.requires_grad)
                    vars(tensor).update(marks)
                    if main_grad:
                        vars(tensor)["main_grad"] = torch.zeros_like(tensor, dtype=main_grad)
                return tensor
            case "object", number, (module, name), attributes:
                return self._object(number, module, name, attributes)
        raise ValueError("an entry of an unknown kind")

    def _object(self, number: int, module: str, name: str, attributes: dict[str, Any]) -> Any:
        kind = self._find(module, name, _CLASSES)
        is_known = inspect.isclass(kind) and (issubclass(kind, nn.Module) or dataclasses.is_dataclass(kind))
        self._seen[number] = made = object.__new__(kind) if is_known else _not_imported(module, name)
        if is_known and isinstance(made, nn.Module):
            nn.Module.__init__(made)
        values = {key: self(value) for key, value in attributes.items()}  # later entries may refer to these
        if is_known:
            vars(made).update(values)
        return made

    def _find(self, module: str, name: str, allowed: re.Pattern[str]) -> Any:
        owner: Any = self._trusted.get(module)
        if owner is None and allowed.fullmatch(module):
            try:
                owner = importlib.import_module(module)
            except ImportError:
                return None
        for part in name.split("."):
            owner = getattr(owner, "__dict__", {}).get(part)
        # Not what that module has itself imported from elsewhere.
        is_own = hasattr(owner, "__qualname__") and (
            _name(owner)[0] in (module, getattr(self._trusted.get(module), "__name__", None))
        )
        return owner if is_own else None


def _not_imported(module: str, name: str) -> Missing:
    if "<" in name:
        return Missing(f"{module}.{name}, which is defined inside a function")
    return Missing(f"{module}.{name}. If you trust that code, pass --import {_argument_for(module)}")


def _argument_for(module: str) -> str:
    return "SCRIPT.py" if module.endswith("_main__") else module


def parameters_of(stored: Any, read: Reader) -> dict[str, Any]:
    """A stored module's parameters by name, whether or not its class is known."""
    read(stored)

    def walk(entry: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        if entry[0] == "object":
            for (_, name), value in entry[3]["_parameters"][1]:
                if value[0] == "values":
                    yield prefix + name, read(("again", value[1]))
                elif value[0] == "again":
                    yield prefix + name, read(value)
            for (_, name), value in entry[3]["_modules"][1]:
                yield from walk(value, f"{prefix}{name}.")

    return dict(walk(stored, ""))
