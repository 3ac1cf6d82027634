"""A rank's spot checks, from its first step to its last."""

import collections
import contextlib
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from megatron_det.compat.classes import is_a
from megatron_det.compat.megatron import random_state
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError, SpotCheckError, SpotCheckUnfinished
from megatron_det.invariance.hooks import ddp
from megatron_det.model_state import step_points
from megatron_det.model_state.parameters import SHARDS, Model, chunks_of
from megatron_det.model_state.shards import Shard, owned_shards
from megatron_det.records.exchange import Exchange
from megatron_det.spot_checks import messages, updates, votes
from megatron_det.spot_checks.inputs import KeptCall
from megatron_det.spot_checks.passes import Passes
from megatron_det.spot_checks.report import Failure
from megatron_det.spot_checks.votes import Event, Fault
from megatron_det.text import name_ranks
from megatron_det.trace.capture import Capture

_PASSES_TO_SETTLE, _NEIGHBOURS, _SECONDS_TO_ANSWER = 3, 2, 5


class Checker:
    """Every rank makes each call. A step that is a multiple of one of `intervals` is prepared for a check.

    Checks are due at the multiples of the first. `done` is the number of steps that the job has made before.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Any,
        intervals: Sequence[int],
        folder: Path,
        done: int,
        patches: Patches,
    ) -> None:
        self._chunks, self._intervals, self._folder, self._step = chunks_of(model), intervals, folder, done
        self._shards = owned_shards(model, optimizer)
        _refuse_what_cannot_be_checked(self._chunks, self._shards, intervals[0])
        self._kept = [KeptCall(chunk, patches) for chunk in self._chunks]
        self._passes, self._updates = (
            Passes(self._chunks, self._kept, self._shards),
            updates.Updates(self._shards, patches),
        )
        self._replicas: list[list[int]] = []
        self._passed: int | None = None
        self.passed_checkpoint: int | None = None
        self._prepare()

    def meet(self) -> None:
        """Find each rank's replicas, and say how each is covered."""
        self._exchange, self._group = Exchange(), _data_parallel_group(self._chunks)
        expert = next((shard.of for shard in self._shards if shard.of.is_expert), None)
        among_experts = expert and [step_points.place_of(self._chunks)["ep"][0], expert.tp_rank]
        first = dist.get_global_rank(self._group, 0) if self._group else self._exchange.rank
        is_covered = all(updates.can_be_repeated(each.optimizer) for each in self._shards if each.optimizer)
        keys, covered = zip(*self._exchange([str((first, among_experts)), is_covered]), strict=True)
        alike = collections.defaultdict(list)
        for rank, key in enumerate(keys):
            alike[key].append(rank)
        self._replicas, self._mine = list(alike.values()), alike[keys[self._exchange.rank]]
        if self._exchange.rank == 0:
            print(_coverage(self._intervals[0], self._replicas, covered), file=sys.stderr, flush=True)

    def after_step(self, step: int | None = None) -> None:
        self._step = self._step + 1 if step is None else step
        if self._step % self._intervals[0] == 0:
            self._check()
        self._prepare()

    def before_saving(self) -> bool:
        """Whether a check has passed at this step. None can before the first forward pass."""
        if self._passed != self._step and all(kept.has_one for kept in self._kept):
            self._check()
        return self._passed == self._step

    def _prepare(self) -> None:
        self._updates.is_due = is_due = any((self._step + 1) % each == 0 for each in self._intervals)
        for kept in self._kept:
            kept.is_due = is_due or not kept.has_one
        self._slices = self._updates.take()

    def _check(self) -> None:
        if not all(kept.has_one for kept in self._kept):
            raise InputError(
                "--spot-check saw no call of the model in this step. Call the model itself, and not its parts."
            )
        if not self._replicas:
            self.meet()
        with _naming_the_silent(self._step):
            unlike = self._repeat_the_updates()
            streams = self._agree_on_a_microbatch()
            passes = [self._passes.run(streams) for _ in range(1 if len(self._mine) > 1 else 2)]
            mine = hash(tuple(event.digest for event in passes[0]))
            agrees = (
                messages.around(mine, self._mine) == mine if len(self._mine) > 1 else passes[0] == passes[1]
            )
            if messages.is_true_anywhere(not agrees or any(each is not None for each in unlike)):
                passes += [self._passes.run(streams) for _ in range(_PASSES_TO_SETTLE - len(passes))]
                self._fail(self._vote(passes, unlike), streams)
        self._passed = self._step

    def _repeat_the_updates(self) -> list[str | None]:
        """This rank's own, and those of the ranks before it."""
        slices, ring = self._updates.take() or self._slices, list(range(self._exchange.size))
        others = (messages.around(slices, ring, distance) for distance in ring[1 : _NEIGHBOURS + 1])
        return [self._updates.first_unlike(each) for each in (slices, *others)]

    def _agree_on_a_microbatch(self) -> dict[str, Any]:
        """Returns the random generators' states to run it with."""
        for chunk in filter(step_points.gathers_late, self._chunks):
            with torch.no_grad():
                chunk.start_param_sync(force_sync=True)  # type: ignore[operator]  # as before an evaluation
        if not self._group:
            return random_state.as_data()
        for kept in self._kept:
            kept.take_the_firsts(self._group)
        return messages.from_the_first(random_state.as_data(), self._group)

    def _vote(self, passes: list[list[Event]], unlike: list[str | None]) -> Fault:
        if fault := votes.of_updates(self._exchange(unlike)):
            return fault
        everyones = [[[Event(*each) for each in events] for events in its] for its in self._exchange(passes)]
        fault = votes.of_passes(everyones, self._replicas)
        assert fault
        return fault

    def _fail(self, fault: Fault, streams: dict[str, Any]) -> NoReturn:
        """A capture from a sound replica holds the right output, which the suspect machine then fails to give."""
        rank, capture = self._exchange.rank, None
        if fault.phase in ("forward", "backward"):
            taker = fault.ranks[0] if fault.witness is None else fault.witness
            look = Capture(f"{self._step}:{fault.module}") if rank == taker else None
            with contextlib.suppress(InputError):  # the verdict matters more
                self._passes.run(streams, look, self._folder / "trace" / "spot-check" / f"rank-{taker}")
            capture = self._folder / "captures" / f"step-{self._step}-rank-{taker}.pt"
        found = self._exchange([socket.gethostname(), _device(), bool(capture and capture.exists())])
        hosts, devices = ([found[each][column] for each in fault.ranks] for column in (0, 1))
        path = str(capture) if any(has_it for *_, has_it in found) else None
        where = fault.module, fault.phase, fault.repeats
        failure = Failure(
            self._step, fault.ranks, hosts, devices, *where, self._passed, self.passed_checkpoint, path
        )
        if rank == 0:
            with contextlib.suppress(InputError):
                failure.write(self._folder)
        self._exchange(None)  # the first rank to end has the others killed
        raise SpotCheckError(str(failure))


def _device() -> str:
    return f"GPU-{torch.cuda.get_device_properties().uuid}" if torch.cuda.is_initialized() else "CPU"


def _data_parallel_group(chunks: Sequence[nn.Module]) -> Any:
    """None if nothing says that other ranks hold the same model."""
    if any(vars(chunk).get("parameters_to_ignore") for chunk in chunks):  # by torch's DDP
        return None
    groups = {vars(chunk).get("dp_group") or vars(chunk).get("process_group") for chunk in chunks}
    return group if len(groups) == 1 and (group := groups.pop()) and group.size() > 1 else None


def _refuse_what_cannot_be_checked(chunks: Sequence[Any], shards: Sequence[Shard], interval: int) -> None:
    megatrons = [chunk for chunk in chunks if "bucket_groups" in vars(chunk)]
    is_replay = any(
        is_a(each, SHARDS) or "is_in_lockstep" in vars(each) for chunk in chunks for each in chunk.modules()
    )
    reasons = {
        "FSDP, whose backward pass always reduces": any(map(step_points.is_fully_sharded, shards)),
        "a rank that stands for several of its reference layout": is_replay,
        "parameters that are gathered through the gradient buffer": any(
            map(ddp.gathers_in_gradients, megatrons)
        ),
        "--tp-only-amax-red, under which replicas have other FP8 scales": any(
            chunk.config.fp8 and chunk.config.tp_only_amax_red for chunk in megatrons
        ),
        "DDP's static_graph after step 1, where it counts the gradients": interval == 1
        and any(vars(chunk).get("static_graph") for chunk in chunks),
    }
    if found := [reason for reason, applies in reasons.items() if applies]:
        raise InputError(f"--spot-check cannot run an extra microbatch with {found[0]}. Drop one of the two.")


def _coverage(interval: int, replicas: list[list[int]], has_updates_covered: Sequence[bool]) -> str:
    ways = {
        "outvoted by replicas": [rank for ranks in replicas if len(ranks) > 2 for rank in ranks],
        "compared with one replica, so a fault that repeats names both": [
            rank for ranks in replicas if len(ranks) == 2 for rank in ranks
        ],
        "no replica, so a fault that repeats goes unseen": [
            ranks[0] for ranks in replicas if len(ranks) == 1
        ],
        "an optimizer whose step no neighbour can repeat": [
            rank for rank, is_covered in enumerate(has_updates_covered) if not is_covered
        ],
    }
    lines = [f"  {name_ranks(ranks)}: {way}" for way, ranks in ways.items() if ranks]
    return "\n".join([f"Spot checks at each multiple of step {interval}:", *lines])


@contextlib.contextmanager
def _naming_the_silent(step: int) -> Iterator[None]:
    """A collective fails when a rank dies or the group's timeout passes. Those who notice sign in at the store."""
    try:
        yield
    except SpotCheckError:
        raise
    except RuntimeError as error:
        silent: list[int] = []
        with contextlib.suppress(RuntimeError, ValueError):  # the store may have died too
            store, key = dist.distributed_c10d._get_default_store(), f"megatron_det/spot-check/{step}"
            store.append(key, f"{dist.get_rank()} ")  # type: ignore[attr-defined]
            time.sleep(_SECONDS_TO_ANSWER)
            answered = {*map(int, store.get(key).split())}
            if 2 * len(answered) >= dist.get_world_size():  # or the error is ours, and the others still wait
                silent = sorted({*range(dist.get_world_size())} - answered)
        who = f", and {name_ranks(silent)} did not answer" if silent else ""
        raise SpotCheckUnfinished(f"The spot check at step {step} did not finish{who}: {error}") from error
