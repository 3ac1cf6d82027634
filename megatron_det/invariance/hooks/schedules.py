"""The hooks into Megatron's pipeline schedules that layout invariance needs. They suit 0.16 to 0.21."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron_det.compat.patches import Patches

AroundBackward = Callable[[Any], contextlib.AbstractContextManager[None]]


def hook(divisor: int, around_backward: AroundBackward, patches: Patches) -> None:
    """Divide each loss by `divisor` and not by the rank's microbatches, and run each backward pass in a context.

    `around_backward` is given the chunk, which the schedules name only in the forward pass.
    """
    from megatron.core.pipeline_parallel import combined_1f1b, schedules

    names = list(inspect.signature(schedules.forward_step_calc_loss).parameters)
    chunks: dict[int, Any] = {}

    @patches.around(schedules, "forward_step_calc_loss")
    def with_the_divisor(calculate: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs) | {"num_microbatches": divisor}
        result = calculate(**given)
        chunks[id(_first(result[0]))] = given["model"]
        return result

    @patches.around(schedules, "backward_step")
    def in_its_context(
        backward: Any, input_tensor: Any, output_tensor: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with around_backward(chunks.pop(id(_first(output_tensor)))):
            return backward(input_tensor, output_tensor, *args, **kwargs)

    # With overlapped expert communication, one call runs a backward pass beside another microbatch's forward pass.
    parameters = list(inspect.signature(combined_1f1b.combined_forward_backward_step).parameters)

    @patches.around(combined_1f1b, "combined_forward_backward_step")
    def both_in_its_context(both: Any, *args: Any, **kwargs: Any) -> Any:
        chunk = dict(zip(parameters, args, strict=False), **kwargs)["b_model"]
        with contextlib.nullcontext() if chunk is None else around_backward(chunk):
            return both(*args, **kwargs)


def after_each_pass(action: Callable[[], None], patches: Patches) -> None:
    from megatron.core.pipeline_parallel import schedules

    def then(run: Any, *args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        action()
        return result

    for name in ("forward_step_calc_loss", "backward_step"):
        patches.around(schedules, name)(then)


def replace(call: Callable[..., Any], patches: Patches) -> None:
    """Have `get_forward_backward_func` return a function that calls `call(schedule, **arguments)`."""
    from megatron.core.pipeline_parallel import schedules

    patches.wrap(schedules, "get_forward_backward_func", lambda choose, _: functools.partial(call, choose()))


def _first(output: Any) -> Any:
    return _first(output[0]) if isinstance(output, list) else output


def config_of(model: Sequence[Any]) -> Any:
    from megatron.core.utils import get_model_config

    return get_model_config(model[0])


@contextlib.contextmanager
def without_reduction(model: Sequence[Any], tokens: list[Any]) -> Iterator[None]:
    """A schedule that runs inside leaves its gradients in `main_grad`, and its count of tokens in `tokens`."""
    config = config_of(model)
    with Patches() as patches, contextlib.ExitStack() as exits:
        patches.set(config, "finalize_model_grads_func", lambda _, count, **unused: tokens.append(count))
        patches.set(config, "no_sync_func", None)
        patches.set(config, "grad_sync_func", None)
        for chunk in model:
            exits.enter_context(chunk.no_sync())
        yield


def count_earlier_tokens(model: Sequence[Any], tokens: list[Any], patches: Patches) -> None:
    """Have per-token averaging also divide by the tokens of schedules that ran `without_reduction`."""
    config = config_of(model)
    finalize = config.finalize_model_grads_func
    if tokens and config.calculate_per_token_loss and finalize is not None:
        patches.set(
            config,
            "finalize_model_grads_func",
            lambda model, count, **options: finalize(model, count + sum(tokens), **options),
        )
