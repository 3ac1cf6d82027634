"""Any loop on Megatron's schedules, optimizers and checkpoints, as those of miles, slime and verl are."""

import functools
from pathlib import Path
from typing import Any

from megatron_det.adapters import spelling
from megatron_det.compat.patches import Call, Given, Patches
from megatron_det.model_state.parameters import chunks_of
from megatron_det.runtime.loop import Loop

_SCHEDULES = ("no_pipelining", "pipelining_without_interleaving", "pipelining_with_interleaving")


def install(loop: Loop, patches: Patches) -> None:
    from megatron.core.dist_checkpointing import serialization
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.tensor_parallel import random

    patches.on_undo(lambda: setattr(loop, "is_detached", True))  # a later import by name keeps the wrapper
    for name in _SCHEDULES:
        patches.wrap(schedules, f"forward_backward_{name}", functools.partial(forward_backward, loop))
    patches.wrap(random, "model_parallel_cuda_manual_seed", functools.partial(manual_seed, loop))
    for hook in (load, save):
        patches.wrap(serialization, hook.__name__, functools.partial(hook, loop))


def forward_backward(loop: Loop, call: Call, given: Given) -> Any:
    def schedule(**arguments: Any) -> Any:
        given.update(arguments)
        return call()

    if not loop.is_in_charge:
        return call()
    with spelling.as_fields_of_a_config(getattr(chunks_of(given["model"])[0], "config", None)):
        return loop.forward_backward(schedule, dict(given))


def manual_seed(loop: Loop, call: Call, given: Given) -> None:
    loop.seeded(given["seed"])
    call()


def load(loop: Loop, call: Call, given: Given) -> Any:
    has_an_optimizer = _has_an_optimizer(given)  # the call takes the dict apart
    result = call()
    if loop.is_in_charge and has_an_optimizer:
        loop.loaded(Path(given["checkpoint_dir"]))
    return result


def save(loop: Loop, call: Call, given: Given) -> Any:
    results = []
    folder, has_an_optimizer = Path(given["checkpoint_dir"]), _has_an_optimizer(given)
    loop.save(folder, lambda: results.append(call()), has_an_optimizer=has_an_optimizer)
    return results[0]


def _has_an_optimizer(given: Given) -> bool:
    """We write no file of our own to object storage."""
    is_local = "://" not in str(given["checkpoint_dir"])
    return is_local and any("optim" in str(key) for key in given["sharded_state_dict"])
