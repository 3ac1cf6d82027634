"""Running captured calls again, in this process."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_det.compat import stack
from megatron_det.compat.megatron import random_state
from megatron_det.compat.patches import Patches
from megatron_det.cpu import startup
from megatron_det.errors import InputError
from megatron_det.kernels.replaying.comparison import differences
from megatron_det.kernels.replaying.stressors import STRESSORS
from megatron_det.runtime import placement
from megatron_det.text import count_of
from megatron_det.trace import capture
from megatron_det.trace.calls import tensors_in
from megatron_det.trace.stored_objects import Missing, NotStored, Reader, parameters_of

_OWN_MODULE = "Or build the module yourself, and call megatron_det.testing.replay_capture(FILE, module)."


@dataclasses.dataclass
class Replay:
    """What `replay` prints: `str()` for people, `to_json()` for programs."""

    module: str
    step: int
    runs: int
    calls: int = 0
    backward: bool = False
    varying: list[str] = dataclasses.field(default_factory=list)
    """How the first run that was unlike the first differed."""
    unlike_the_capture: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def repeats(self) -> bool:
        return not self.varying

    @property
    def matches(self) -> bool:
        return not self.unlike_the_capture

    def __bool__(self) -> bool:
        return self.repeats and self.matches

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": 1,
            "repeats": self.repeats,
            "matches": self.matches,
            **dataclasses.asdict(self),
        }

    def __str__(self) -> str:
        lines = [
            f"Ran {count_of(self.calls, 'call')} of {self.module or 'the model'} from step {self.step}, "
            f"{self.runs} times each, forward{' and backward' if self.backward else ' only'}.",
            "It repeats."
            if self.repeats
            else "It does not repeat: a kernel is racy, or this device is faulty.",
            *(f"  {line}" for line in self.varying),
            f"Its output {'matches' if self.matches else 'does not match'} the captured one.",
            *(f"  {line}" for line in self.unlike_the_capture),
        ]
        if self.repeats and not self.matches:
            lines.append(
                "Suspect the device that made the capture, a rare race, or state that a capture lacks."
            )
        return "\n".join(lines + self.notes)


def replay_capture(
    path: str | os.PathLike[str],
    module: nn.Module | None = None,
    *,
    runs: int = 20,
    trusted: Mapping[str, ModuleType] | None = None,
) -> Replay:
    """Run each call of a `--capture` file `runs` times. The result is true if they repeat and match the capture.

    Args:
        module: your own, in place of one rebuilt from the file. Its weights and buffers are overwritten.
            If it communicates, every rank of its groups calls this, each with its own file.
        trusted: Python modules, by the names that they had in the job, whose classes and functions may be used.
    """
    return replay(capture.load(path), module, runs, trusted or {})


def replay(
    content: dict[str, Any], own: nn.Module | None, runs: int, trusted: Mapping[str, ModuleType]
) -> Replay:
    if runs < 2:
        raise InputError(f"{count_of(runs, 'run')} leaves nothing to compare. Ask for 2 or more.")
    device = stack.device()
    try:
        result = Replay(content["module"], content["step"], runs)
        with contextlib.ExitStack() as exits:
            group = functools.cache(functools.partial(_group_of_one, exits, content["megatron"]))
            if own is None and content["megatron"]:
                group()
            exits.enter_context(_as_in_the_job(content))
            for stored in content["modules"]:
                module = _module(stored["object"], own, Reader(device, trusted, group))
                for call in stored["calls"]:
                    _repeat(module, call, lambda: Reader(device, trusted, group), result)
    except NotStored as missing:
        raise InputError(f"the call needs {missing}. {_OWN_MODULE * (own is None)}".strip()) from None
    except Exception as error:
        if own is not None or isinstance(error, InputError):
            raise
        raise InputError(
            f"the module cannot run by itself ({type(error).__name__}: {error}). {_OWN_MODULE}"
        ) from error
    if not result.calls:
        raise InputError("the capture has no call that returns a tensor, so nothing was compared.")
    if content["platform"] != capture.platform():
        result.notes.append(
            f"Captured on {content['platform']}. This is {capture.platform()}, whose bits may differ."
        )
    if own is None and not result.matches and any(each["had_hooks"] for each in content["modules"]):
        result.notes.append("The module had forward hooks, which a capture does not hold.")
    return result


def _group_of_one(exits: contextlib.ExitStack, for_megatron: bool) -> Any:
    """Megatron's layers want groups, and its global state, even with nobody to talk to."""
    if dist.is_initialized():
        return dist.group.WORLD if dist.get_world_size() == 1 else Missing("a job of one rank")
    if for_megatron:
        startup.prepare()
    with Patches() as patches:
        patches.set_item(os.environ, "GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(placement.native_backend(), store=dist.HashStore(), rank=0, world_size=1)
        exits.callback(dist.destroy_process_group)
        if for_megatron:
            from megatron_det.process_groups import ProcessGroupCollection

            exits.callback(ProcessGroupCollection.from_layout().destroy)
    return dist.group.WORLD


@contextlib.contextmanager
def _as_in_the_job(content: dict[str, Any]) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    with contextlib.ExitStack() as undo:
        undo.callback(random_state.save())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.set_num_threads(content["threads"])
        matmul.fp32_precision = content["tf32"]
        torch.use_deterministic_algorithms(content["deterministic"], warn_only=True)
        yield


def _module(stored: Any, own: nn.Module | None, read: Reader) -> nn.Module:
    if own is None:
        module = read(stored)
        list(module.parameters())  # what is missing objects here
        return module
    weights = parameters_of(stored, read)
    for name, parameter in own.named_parameters():
        if (
            name not in weights
            or weights[name].shape != parameter.shape
            or weights[name].dtype != parameter.dtype
        ):
            raise InputError(
                f"the capture has no {name} of that shape and type. Build the module as the job did."
            )
    with torch.no_grad():
        for name, parameter in own.named_parameters():
            parameter.copy_(weights[name])
    return own


def _repeat(module: nn.Module, call: dict[str, Any], reader: Callable[[], Reader], result: Replay) -> None:
    """Every run is made, so that a difference on one rank leaves no other waiting in a collective."""
    captured = {f"output {index}": reader()(each).detach() for index, each in enumerate(call["outputs"])}
    if not captured:
        return
    result.calls += 1
    first: dict[str, Tensor] = {}
    for run in range(result.runs):
        with contextlib.ExitStack() as conditions:
            for stressor in STRESSORS if run else ():
                conditions.enter_context(stressor(run))
            outputs, gradients = _run(module, call, reader())
        first = first or outputs | gradients
        result.backward |= bool(gradients)
        where = f"microbatch {call['microbatch']}, run {run + 1}"
        result.varying = result.varying or [
            f"{where}: {each}" for each in differences(outputs | gradients, first)
        ]
        result.unlike_the_capture = result.unlike_the_capture or [
            f"{where}: {each}" for each in differences(outputs, captured)
        ]


def _run(
    module: nn.Module, call: dict[str, Any], read: Reader
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    args, kwargs, carried = read(call["inputs"])
    for name, values in carried.items():
        for key, value in values.items():
            setattr(module.get_submodule(name), key, value)
    parameters = dict(module.named_parameters())
    for parameter in parameters.values():
        parameter.grad = None
        if (main_grad := getattr(parameter, "main_grad", None)) is not None:
            main_grad.zero_()
    inputs = {f"input {index}": each for index, each in enumerate(tensors_in([*args, *kwargs.values()]))}
    # A module may write into its input, which autograd allows for anything but a leaf.
    with torch.enable_grad():
        inner = {id(each): _Inner.apply(each) for each in inputs.values() if each.requires_grad}
    args, kwargs = torch.utils._pytree.tree_map(lambda each: inner.get(id(each), each), (args, kwargs))

    random_state.from_data(call["random"])
    autocast = torch.autocast(stack.device().type, call["autocast"], enabled=call["autocast"] is not None)
    with torch.set_grad_enabled(call["grad_enabled"]), autocast:
        outputs = tensors_in(module(*args, **kwargs))
    values = {f"output {index}": each.detach().clone() for index, each in enumerate(outputs)}
    if sent := {index: read(each).detach() for index, each in call["gradients"].items()}:
        torch.autograd.backward([outputs[index] for index in sent], list(sent.values()))
    gradients = {}
    for name, tensor in (inputs | parameters).items() if sent else ():
        is_fused = getattr(tensor, "grad_added_to_main_grad", False)  # `grad` is then never written
        if (gradient := vars(tensor)["main_grad"] if is_fused else tensor.grad) is not None:
            gradients[f"the gradient of {name}"] = gradient.clone()
    return values, gradients


class _Inner(torch.autograd.Function):
    """The same memory and strides, in a tensor that is neither a leaf nor a view."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
