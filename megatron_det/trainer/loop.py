"""The built-in trainer's loop: resume, step, record, report, save."""

import argparse
import contextlib
import functools
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from megatron_det.checkpoints import every_rank, save_folder
from megatron_det.compat import stack
from megatron_det.errors import DeterminismWarning, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.rules.job import Job
from megatron_det.trainer import checkpoints, limits
from megatron_det.trainer.trainer import Trainer


def train(given: argparse.Namespace) -> None:
    """Run `megatron-det pretrain` as one rank of the default group."""
    with limits.memory_refusals(), contextlib.ExitStack() as exits:
        job = Job.of(vars(given))
        checkpoint = every_rank.on_rank_zero(lambda: save_folder.to_load(job), "cannot read the checkpoints")
        trainer = Trainer(given)
        exits.push(lambda kind, error, _: trainer.close(error))
        args = trainer.args
        if checkpoint:
            trainer.run.load(trainer.state, lambda: checkpoints.load(trainer, checkpoint))
        if trainer.iteration >= args.train_iters:
            _say(f"Nothing to do: {checkpoint} is at step {trainer.iteration} of {args.train_iters}.")
            return
        trainer.start()
        log = exits.enter_context(_tensorboard(args.tensorboard_dir if dist.get_rank() == 0 else None))
        _say(_heading(trainer))

        stop = False
        while not stop:
            start = time.perf_counter()
            metrics = trainer.step()
            trainer.run.step(step := trainer.iteration, metrics)
            seconds = time.perf_counter() - start
            log(step, {**metrics, "iteration-time": seconds})
            stop = step == args.train_iters or _due(step, args.exit_interval)
            if stop or _due(step, args.log_interval):
                _say(
                    f"step {step:>{len(str(args.train_iters))}}/{args.train_iters}  loss {metrics['lm loss']:.6f}  "
                    f"grad-norm {metrics['grad-norm']:.4f}  {seconds:.2f} s"
                )
            if args.save and (stop or _due(step, args.save_interval)):
                trainer.run.save(trainer.state, step, functools.partial(checkpoints.save, trainer))
                _say(f"saved {save_folder.step_folder(args.save, step)}")


def train_quietly(args: argparse.Namespace) -> None:
    """`train`, without Megatron's advice on choices that the trainer made, and with our warnings said once."""
    logging.getLogger("megatron").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    if dist.get_rank() == 0:
        warnings.simplefilter("once", DeterminismWarning)
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr, flush=True)
    train(args)


def _due(step: int, interval: int | None) -> bool:
    return interval is not None and step % interval == 0


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def _heading(trainer: Trainer) -> str:
    args, groups = trainer.args, trainer.groups
    sizes = {"DP": groups.dp.size(), "TP": groups.tp.size(), "PP": groups.pp.size(), "EP": groups.ep.size()}
    layout = " x ".join(f"{axis} {size}" for axis, size in sizes.items() if size > 1 or axis == "DP")
    resumed = f", resumed after step {trainer.iteration}" if trainer.iteration else ""
    where = f"{stack.device().type} over {dist.get_backend()}"
    return f"GPT on {where}, {layout}, guarantee: {Guarantee.of(args).label}{resumed}"


@contextlib.contextmanager
def _tensorboard(directory: str | None) -> Iterator[Callable[[int, dict[str, Any]], None]]:
    if directory is None:
        yield lambda step, metrics: None
        return
    try:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(directory)
    except (ImportError, OSError) as error:
        raise InputError(
            f"--tensorboard-dir {directory}: {error}. Install tensorboard, and give a writable folder."
        ) from None

    def log(step: int, metrics: dict[str, Any]) -> None:
        try:
            for name, value in metrics.items():
                writer.add_scalar(name, value, step)
            writer.flush()
        except OSError as error:
            raise InputError(every_rank.failure(f"cannot write to {directory}", error)) from None

    try:
        yield log
    finally:
        with contextlib.suppress(OSError):  # each step was flushed, so `log` has reported it
            writer.close()
