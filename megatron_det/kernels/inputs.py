"""Descriptions of a replay case's arguments. torch is imported only when one is made."""

import importlib
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Setting:
    """Where a case runs. `half` is the dtype of activations, and `tokens` the value of `TOKENS`."""

    device: str
    half: str
    tokens: int

    def make(self, value: Any) -> Any:
        """`value`, with each `Input` in it replaced by what it describes."""
        if isinstance(value, Input):
            return value.make(self)
        if isinstance(value, tuple | list):
            return type(value)(map(self.make, value))
        if isinstance(value, dict):
            return {key: self.make(item) for key, item in value.items()}
        return value


@dataclass(frozen=True)
class Input:
    make: Callable[[Setting], Any]

    def then(self, change: Callable[..., Any], *args: Any) -> "Input":
        return Input(lambda setting: change(self.make(setting), *setting.make(args)))

    def __mul__(self, factor: int) -> "Input":
        return self.then(lambda value: value * factor)

    def __floordiv__(self, divisor: int) -> "Input":
        return self.then(lambda value: value // divisor)

    @property
    def grad(self) -> "Input":
        """The same tensor, with its gradient compared too."""
        return self.then(lambda tensor: tensor.requires_grad_())


#: Many on a GPU, so that several blocks can race, and few elsewhere.
TOKENS = Input(lambda setting: setting.tokens)
HALF = Input(lambda setting: load(f"torch:{setting.half}"))
DEVICE = Input(lambda setting: setting.device)
Size = int | Input


def load(name: str) -> Any:
    """The object `module:attribute.attribute`."""
    module, _, path = name.partition(":")
    found = importlib.import_module(module)
    for attribute in path.split("."):
        found = getattr(found, attribute)
    return found


def ref(name: str) -> Input:
    return Input(lambda setting: load(name))


def call(name: str, /, *args: Any, **kwargs: Any) -> Input:
    return Input(lambda setting: load(name)(*setting.make(args), **setting.make(kwargs)))


def _placed(values: Input, dtype: str | None) -> Input:
    return Input(lambda s: values.make(s).to(device=s.device, dtype=load(f"torch:{dtype or s.half}")))


def normal(*shape: Size, dtype: str | None = None) -> Input:
    return _placed(call("torch:randn", shape), dtype)


def uniform(*shape: Size, dtype: str | None = "float32") -> Input:
    return _placed(call("torch:rand", shape), dtype)


def fp32(*shape: Size) -> Input:
    return normal(*shape, dtype="float32")


def zeros(*shape: Size, dtype: str | None = None) -> Input:
    return _placed(call("torch:zeros", shape), dtype)


def below(limit: Size, *shape: Size, dtype: str = "int64") -> Input:
    """Random integers. With a low limit they collide often, which is what exposes an atomic sum."""
    return _placed(call("torch:randint", limit, shape), dtype)


def integers(*values: Size, dtype: str = "int32") -> Input:
    return _placed(call("torch:tensor", values), dtype)


def distinct(count: int, limit: Size, *shape: Size, dtype: str = "int64") -> Input:
    """For each element of `shape`, `count` different integers below `limit`: a router's choices."""
    return _placed(call("torch:rand", (*shape, limit)).then(lambda scores: scores.topk(count)[1]), dtype)


def permutation(*shape: Size, dtype: str = "int64") -> Input:
    return _placed(call("torch:rand", shape).then(lambda x: x.flatten().argsort().view(x.shape)), dtype)


def routing_map(tokens: Size, experts: int, topk: int) -> Input:
    """True for `topk` experts of each token."""
    return permutation(tokens, experts).then(lambda scores: scores >= scores.topk(topk)[0][:, -1:])


def module(name: str, /, *args: Any, **kwargs: Any) -> Input:
    """A torch module, on the device and in the dtype of activations."""
    return call(name, *args, **kwargs).then(lambda built, device, half: built.to(device, half), DEVICE, HALF)


def stub(**attributes: Any) -> Input:
    """An object with only these attributes."""
    return call("types:SimpleNamespace", **attributes)


def bare(cls: str, /, **attributes: Any) -> Input:
    """An instance with only these attributes: the `self` of one of its methods."""

    def make(setting: Setting) -> Any:
        instance, base = object.__new__(load(cls)), load("torch.nn:Module")
        if isinstance(instance, base):
            base.__init__(instance)
        for name, value in setting.make(attributes).items():
            setattr(instance, name, value)
        return instance

    return Input(make)


def one_rank_group() -> Any:
    """What a kernel asks of a process group that it never communicates over."""
    return types.SimpleNamespace(size=lambda: 1, rank=lambda: 0)
