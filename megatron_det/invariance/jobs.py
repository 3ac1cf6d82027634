"""What layout invariance asks of a job's settings, before any model is built. Nothing here imports torch."""

import dataclasses
import math

from megatron_det.errors import DeterminismError
from megatron_det.invariance import batches, reference
from megatron_det.rules.job import Job


def check_given(job: Job) -> None:
    """Refuse a batch that the ranks cannot share, before the trainer's own validation says less about it."""
    if not job.global_batch_size:
        raise DeterminismError(
            "Megatron's default batch size depends on the number of ranks. Pass --global-batch-size."
        )
    if job.settings.get("eval_context_parallel_size"):
        raise DeterminismError(
            "Layout invariance evaluates on the training's groups. Unset eval_context_parallel_size."
        )
    model_size = job.tensor_model_parallel_size * job.pipeline_model_parallel_size * job.context_parallel_size
    for size in job.batch_sizes:
        if job.micro_batch_size and size % job.micro_batch_size == job.world_size % model_size == 0:
            batches.check_data_parallel_size(
                job.world_size // model_size, size // job.micro_batch_size, multiple=1
            )


def defaults(job: Job) -> dict[str, object]:
    """For the trainer's settings, before it derives any from the number of ranks."""
    found: dict[str, object] = {
        "dist_ckpt_optim_fully_reshardable": True
    }  # the one form that any layout can load
    if job.settings.get("step_batch_size_schedule") and not job.settings.get("global_batch_size"):
        # It still decides the size of the datasets and of an evaluation's batch.
        found |= {
            "global_batch_size": job.global_batch_size,
            "_is_global_batch_size_explicitly_specified": False,
        }
    return found


def settle(job: Job, given: Job) -> dict[str, object]:
    """Refuse what `LayoutInvariance` would. Returns our settings, with the sizes that `current` stands for.

    `given` has the settings before the trainer derived any. At TP=1 it switches sequence parallelism off.
    """
    grid = batches.DEFAULT_GRID if job.gradient_grid is None else job.gradient_grid
    batches.check_grid(grid)
    if not (job.global_batch_size and job.data_parallel_size):
        return {"gradient_grid": grid}
    launch, size = reference.Launch.of(job), job.data_parallel_size
    layout = reference.ReferenceLayout.for_launch(job.reference_layout, launch)
    is_given = given.reference_layout not in (None, reference.CURRENT)  # a checkpoint's says all
    layout.check_model(job.config, launch, etp_is_fixed=is_given and bool(given.expert_tensor_parallel_size))
    for batch in job.batch_sizes:
        later = dataclasses.replace(launch, microbatches=batch // job.micro_batch_size)
        reference.ReferenceLayout.for_launch(str(layout) or None, later)
        if job.virtual_pipeline_model_parallel_size:
            batches.check_virtual_stages(layout, later, job.pipeline_model_parallel_size)
    placement = layout.placement(launch)
    if placement.is_in_lockstep and size * launch.cp > 1 and job.iterations_to_skip:
        raise DeterminismError(
            "--iterations-to-skip skips the same number of microbatches on each rank, and here they read others than "
            "their own. Run at the reference layout's CP and EP sizes, or with DP=1 and CP=1."
        )
    if (layout.dp or size) % size and job.iterations_to_skip:
        raise DeterminismError(
            "--iterations-to-skip skips the same number of microbatches on each rank, and here they have unequal "
            f"numbers. Use a data-parallel size that divides {layout.dp}."
        )
    split = {"reference_sequence_parallel": given.sequence_parallel} if (layout.tp or 1) > 1 else {}
    return {"gradient_grid": grid, "reference_layout": str(layout) or None, **split}


def padding(job: Job) -> dict[str, object]:
    """For a job that is settled. Megatron-Bridge has derived these from the launch's sizes, not the reference's."""
    whole = reference.ReferenceLayout.parse(job.reference_layout).sizes(reference.Launch.of(job))
    is_split = whole.tp > 1 and (job.sequence_parallel or job.reference_sequence_parallel)
    multiple = math.lcm(2 * whole.cp if whole.cp > 1 else 1, whole.cp * whole.tp if is_split else 1)
    name = "in_batch_packing_" * bool(job.settings.get("enable_in_batch_packing")) + "pad_to_multiple_of"
    return {
        name: math.lcm(job.settings.get(name) or 1, multiple),
        "pad_to_max_length": job.settings.get("pad_to_max_length") or whole.ep > 1,
    }
