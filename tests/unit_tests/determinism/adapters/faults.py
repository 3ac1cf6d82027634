"""What is planted in every trainer's forward pass. The variable FAULT chooses."""

import itertools
import json
import os
import signal
import sys
import types
from pathlib import Path

import torch

_PACKAGES = (
    "megatron.",
    "own_loop",
    "torch.distributed",
    "torch.optim",
    "torch.nn",
    "torch.autograd",
    "torch._tensor",
)


_calls = itertools.count()


def functions():
    """Every function of the trainers' modules and of their classes, by name."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.startswith(_PACKAGES):
            for key, value in list(vars(module).items()):
                members = vars(value) if issubclass(type(value), type) else {"": value}
                found |= {
                    f"{name}.{key}.{member}".rstrip("."): each
                    for member, each in members.items()
                    if callable(each) and not issubclass(type(each), type | types.BuiltinFunctionType)
                }
    return found | {"sys.exit": sys.exit}


def our_wrappers(function):
    """Our own among it and the functions that it wraps. torch and Megatron wrap some of theirs too."""
    function, found = getattr(function, "func", getattr(function, "__func__", function)), set()
    while type(function) is types.FunctionType:
        if function.__globals__.get("__name__", "").startswith("megatron_det."):
            found.add(function)
        function = vars(function).get("__wrapped__")
    return found


def _before(module):
    fault, rank = os.environ.get("FAULT"), torch.distributed.get_rank()
    if fault == "drift" and rank == 1:
        next(module.parameters()).data.add_(1e-3)
    elif fault == "sigterm" and rank == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    elif fault == "count wrappers" and not Path("wrappers.json").exists():
        wrapped = (each for each in functions().values() if type(each) is types.FunctionType)
        counts = {f"{each.__module__}.{each.__qualname__}": len(our_wrappers(each)) for each in wrapped}
        Path("wrappers.json").write_text(json.dumps(counts))


def _forward(forward):
    def planted(module, *args, **kwargs):
        _before(module)
        result = forward(module, *args, **kwargs)
        fault = os.environ.get("FAULT")
        if fault == "bad device" and torch.distributed.get_rank() == 1:
            scale = 1.01
        elif fault == "state outside the checkpoint":
            scale = 1 + next(_calls) / 64
        elif fault not in ("racing kernel", "wrong scale") or torch.are_deterministic_algorithms_enabled():
            return result
        else:  # the second as a kernel with atomic additions does, on a GPU
            scale = 1.25 if fault == "wrong scale" else 1 + int.from_bytes(os.urandom(4)) / 2**36
        return (result[0] * scale, *result[1:]) if isinstance(result, tuple) else result * scale

    return planted


def plant(patches):
    from megatron.core.transformer.mlp import MLP

    for kind in (MLP, torch.nn.Linear):
        patches.set(kind, "forward", _forward(kind.forward))
