"""Launching the built-in trainer. What can be refused is refused here, before torch is imported."""

import argparse
import contextlib

from megatron_det.checkpoints import metadata_file, save_folder
from megatron_det.launch import launcher
from megatron_det.rules.job import Job
from megatron_det.runtime import interruption, outputs, setup
from megatron_det.runtime.request_variable import Request
from megatron_det.runtime.settings import RunSettings
from megatron_det.trainer import arguments


def pretrain(args: argparse.Namespace) -> int:
    """Returns the exit status."""
    vars(args).update(Request.current().layout)  # as each rank will
    ranks = launcher.world_size(args.nproc)
    job = Job.of(vars(args) | {"world_size": ranks})
    job = job.changed(metadata_file.to_fit(job)[0])
    settled = argparse.Namespace(**vars(job.config) | metadata_file.to_adopt(job))
    setup.prepare_environment(RunSettings.of(args), arguments.complete(settled, ranks))
    interruption.apply(args)
    outputs.redirect(args)
    save_folder.to_load(Job.of(vars(args)))
    return launcher.run_job(_rank_main, (args,), args.nproc, backend=None)


def _rank_main(args: argparse.Namespace) -> None:
    from megatron_det.trainer.loop import train_quietly

    setup.init_process_group(RunSettings.of(args))
    with contextlib.suppress(SystemExit):  # how the run ends a launch of `compare`
        train_quietly(args)
