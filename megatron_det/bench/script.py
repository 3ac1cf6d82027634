"""One rank's part of the benchmark, for a script on `megatron.training`, which owns the loop."""

import contextlib
import logging
import os
import sys
import time
import warnings
from pathlib import Path
from typing import Any

from megatron_det.adapters import attachment
from megatron_det.bench import measure
from megatron_det.bench.interleaving import Interleaving
from megatron_det.bench.plan import Plan, Variant
from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Call, Given, Patches
from megatron_det.errors import InputError
from megatron_det.launch import interpreter


def measure_script(plan: Plan, variant: Variant, interleaving: Interleaving, run_dir: Path) -> dict[str, Any]:
    """A step lasts until the next begins, so it includes the script's logging, and the record."""
    found: dict[str, Any] = {"seconds": [], "profiles": []}
    turns, steps, start = interleaving.rounds(plan.rounds), 0, 0.0

    def train_step(call: Call, given: Given) -> Any:
        nonlocal steps, start
        measure.wait_for_the_device()
        if (steps := steps + 1) > plan.warmup + 1:
            found["seconds"].append(time.perf_counter() - start)
        if steps <= plan.warmup or next(turns, None) is not None:
            start = time.perf_counter()
            return call()
        results: list[Any] = []
        found.update(measure.memory(lambda: results.append(call())))
        found["parameters"] = sum(each.numel() for chunk in given["model"] for each in chunk.parameters())
        found["tokens"] = (args := scripts.parsed_arguments()).global_batch_size * args.seq_length
        return results[0]

    sys.argv = [*plan.script, "--train-iters", str(plan.warmup + plan.rounds + 1), "--eval-iters", "0"]
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere), Patches() as patches:
        attachment.attach(*variant.flags(run_dir))
        scripts.load(patches)
        scripts.hook(patches, "train_step", train_step)
        interpreter.run_as_main(plan.script[0], is_module=False)
    attachment.detach()
    if "parameters" not in found:
        raise InputError(f"{plan.script[0]} did not train through megatron.training, so no step was timed.")
    return found
