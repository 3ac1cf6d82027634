"""`verify --resume-at`: a straight run, against one that saves, ends and resumes in new processes."""

import dataclasses
import sys
from pathlib import Path

from megatron_det.errors import InputError
from megatron_det.records.compare import Comparison
from megatron_det.records.run import load_run
from megatron_det.runtime import interruption
from megatron_det.verify import launches


def compare(recipe: launches.Recipe, folder: Path, nproc: int | None, step: int) -> Comparison:
    """Launch both runs under `folder`, and again with a trace if they differ."""

    def launch_both(suffix: str, flags: list[str]) -> Comparison:
        straight, resumed = launches.claim(folder, [f"straight{suffix}", f"resumed{suffix}"])
        _say("Launch 1 of 3, straight through")
        recipe.launch(straight, nproc, *flags)
        span = load_run(straight).span
        if suffix and span.last <= step:  # the difference came before the checkpoint
            recipe.launch(resumed, nproc, *flags, perturbed=True)
            return launches.compare(straight, resumed)
        if not (span and span.first <= step < span.last):
            raise InputError(
                f"--resume-at {step}: this run has {span}. Name one of them, other than the last."
            )
        _say(f"Launch 2 of 3, with perturbed timing, which saves after step {step} and ends")
        recipe.launch(resumed, nproc, *flags, perturbed=True, save_at=step)
        if (stopped := load_run(resumed).span).last != step:
            raise _not_interrupted(f"was to end after step {step}, and has {stopped}")
        _say("Launch 3 of 3, which resumes")
        recipe.launch(resumed, nproc, *flags, perturbed=True, resume=True)
        if (start := load_run(resumed).launches[-1].get("resumed_from")) != step:
            raise _not_interrupted(f"was to resume after step {step}, and began after step {start or 0}")
        return launches.compare(straight, resumed)

    found = launches.with_origin(launch_both("", []), launch_both)
    note = f"{found.b.path} saved after step {step}, ended, and resumed in new processes."
    if found.first and found.first.step > step:
        note += (
            " The runs agree up to there. If verify passes without --resume-at, the job keeps state that its "
            "checkpoint does not hold."
        )
    ours = {*interruption.CHANGED, *interruption.FINE_TUNING}
    arguments = {name: pair for name, pair in found.arguments.items() if name not in ours}
    return dataclasses.replace(found, arguments=arguments, notes=[note, *found.notes])


def _not_interrupted(problem: str) -> InputError:
    return InputError(
        f"--resume-at: a launch {problem}, so no resume was tested. The script must leave --save, --load and "
        "--exit-interval as Megatron's validate_args returns them."
    )


def _say(text: str) -> None:
    print(text, file=sys.stderr)
