"""Faults to plant in a model, as a user's own hooks would."""

import torch

from megatron_det.model_state.parameters import global_modules
from megatron_det.records.run import load_run
from megatron_det.trace import compare_with_traces


def compare(a, b):
    return compare_with_traces(load_run(a), load_run(b))


def where(origin):
    return origin and (origin.step, origin.rank, origin.module, origin.phase, origin.cause)


def flip_(tensor):
    """Flip the last bit of one element, behind the back of autograd and of the version counter."""
    words = tensor.data.view({2: torch.int16, 4: torch.int32}[tensor.element_size()])
    words[(0,) * words.dim()] ^= 1
    return tensor


def flipped(tensor):
    return flip_(tensor.clone())


def first_tensor(output):
    return output if isinstance(output, torch.Tensor) else output[0]


class FlipInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return flipped(gradient)


def flip_output(module, args, output):
    flip_(first_tensor(output))


def nudge_output(module, args, output):
    """A change that rounding cannot absorb before it reaches another rank."""
    first_tensor(output).data.mul_(1.01)


def flip_recomputed_output(module, args, output):
    if torch.is_grad_enabled():
        flip_(first_tensor(output))


def flip_output_gradient(module, args, output):
    if first_tensor(output).requires_grad:
        first_tensor(output).register_hook(flipped)


def flip_in_a_backward_kernel(module, args, output):
    wrapped = FlipInBackward.apply(first_tensor(output))
    return wrapped if isinstance(output, torch.Tensor) else (wrapped, *output[1:])


def find(model, name):
    return next((module for found, module in global_modules(model) if found == name), None)


def on_call(number, hook):
    """`hook`, for one call of the module only."""
    calls = iter(range(10**6))
    return lambda *args: hook(*args) if next(calls) == number else None
