"""Watching a program that does not know of us. For every version of torch."""

import contextlib
import datetime
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from megatron_det.compat.patches import Patches, SharedPatches

# These step an optimizer on zeros, only so that it has state to load into.
_ALLOCATING = ("sharded_state_dict", "load_state_dict", "dummy_step")


def after_construction(patches: Patches, kind: type, see: Callable[[Any], None]) -> None:
    """Call `see(instance)` after the part of its construction that is `kind`'s."""

    @patches.around(kind, "__init__")
    def __init__(construct: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        see(self)


def when_modules_get_tensors(patches: Patches, see: Callable[[nn.Module], None]) -> None:
    """Call `see(module)` when it is given a parameter or a buffer, is copied or is unpickled.

    `see` runs outside the program's modes, such as `torch.device("meta")`.
    """

    def notice(module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                see(module)

    @patches.around(nn.Module, "__setstate__")
    def __setstate__(restore: Any, self: nn.Module, state: Any) -> None:
        restore(self, state)
        notice(self)

    patches.keep(nn.modules.module.register_module_parameter_registration_hook(notice))
    patches.keep(nn.modules.module.register_module_buffer_registration_hook(notice))


def close_connections(gloo: Any) -> None:
    """Have whoever waits for this rank in that gloo backend fail. gloo has no call for it, but a timeout does it."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:  # some may have left
        with contextlib.suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, 2**31 - 1).wait(
                datetime.timedelta(milliseconds=1)
            )


def before_module_calls(patches: Patches, see: Callable[[nn.Module], None]) -> None:
    """Call `see(module)` before any module's call.

    torch's global forward pre-hook runs inside the call, too late for a trace to surround it.
    """
    call = nn.Module.__call__

    def __call__(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            see(self)
        return call(self, *args, **kwargs)

    patches.set(nn.Module, "__call__", __call__)


def before_backward(patches: Patches, see: Callable[[torch.Tensor], None]) -> None:
    """Call `see(loss)` when `loss.backward()` is called on a scalar. torch has no hook for that."""

    @patches.around(torch.Tensor, "backward")
    def backward(original: Any, self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.numel() == 1 and self.is_floating_point():
            see(self.detach().clone())
        return original(self, *args, **kwargs)


def _tell_each_user(optimizer: Any, *_: Any) -> None:
    for see in list(_STEP_HOOK.users):
        see(optimizer)


_STEP_HOOK = SharedPatches(lambda patches: patches.keep(register_optimizer_step_post_hook(_tell_each_user)))


def after_torch_steps(patches: Patches, see: Callable[[Any], object]) -> None:
    """Call `see(optimizer)`. All share one global hook, since torch lets no hook add or remove another."""
    patches.enter(_STEP_HOOK.used_by(see))


def after_steps(patches: Patches, see: Callable[[Any, Any], None], known: Iterable[Any] = ()) -> None:
    """Call `see(optimizer, result)` after each step of torch's or Megatron's that is not a part of another.

    Megatron's optimizers have no hooks, and update the model only after their torch optimizer has stepped.
    A `known` one may have a `step` of its own by now, as under a trace, which goes past its class's.
    """
    from megatron.core.optimizer.optimizer import MegatronOptimizer

    def surrounded(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            ended(self, result)
            return result

        return step

    # The stack says which steps are under way. A counter would stay too high after a step that raises.
    steps = surrounded(print).__code__, torch.optim.Optimizer.profile_hook_step(print).__code__

    @torch.compiler.disable
    def ended(optimizer: Any, result: Any) -> None:
        frame: Any = sys._getframe()
        depth = 0
        while frame := frame.f_back:
            depth += frame.f_code in steps
            if frame.f_code.co_name in _ALLOCATING and frame.f_globals["__name__"].startswith("megatron."):
                return
        if depth <= 1:
            see(optimizer, result)

    after_torch_steps(patches, lambda optimizer: ended(optimizer, None))
    for kind in dict.fromkeys(_descendants(MegatronOptimizer)):
        if "step" in vars(kind):
            patches.set(kind, "step", surrounded(vars(kind)["step"]))
    for each in known:
        if isinstance(each, MegatronOptimizer) and (own := vars(each).get("step")):
            unbound = surrounded(lambda _, *args, own=own, **kwargs: own(*args, **kwargs))
            patches.set(each, "step", functools.partial(unbound, each))


def _descendants(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [each for child in children for each in (child, *_descendants(child))]
