"""On a GPU a step's line is written while the next step runs. `CountedDevice` sends the record down that path."""

import datetime
import os
import threading
import time
import types

import pytest
import torch
import torch.distributed as dist

from megatron_det.bench import record
from megatron_det.bench.counted_device import CountedDevice, Counts, Event
from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.errors import InputError
from megatron_det.numerics import digest
from megatron_det.records import background
from megatron_det.records.run import load_run
from megatron_det.records.state import StateDigest
from megatron_det.runtime.late_recorder import LateRecorder
from megatron_det.testing import run_on_ranks
from tests.unit_tests.determinism.trainer import runs

SMALL = (
    "--deterministic-mode --hidden-size 16 --seq-length 8 --global-batch-size 2 --micro-batch-size 1 --bf16"
)
MODELS = {"dense": runs.SHARDED, "moe": "--num-experts 4 --disable-bias-linear"}


def _slow_device(patches):
    """It is still busy with a step when the host has gone on."""

    @patches.around(Event, "synchronize")
    def slowly(synchronize, event):
        time.sleep(0.03 * (threading.current_thread() is not threading.main_thread()))
        synchronize(event)


def _counts(model, layers):
    return record.measure(runs.arguments(f"{SMALL} {MODELS[model]} --num-layers {layers}"))


def _with_megatron(folder):
    from megatron_det.trainer import checkpoints
    from megatron_det.trainer.trainer import Trainer

    seen = {(model, layers): _counts(model, layers) for model in MODELS for layers in (1, 3)}
    with Patches() as patches:
        patches.set(LateRecorder, "step_later", LateRecorder.step)
        patches.set(digest, "_by_address", lambda parts: torch.cat([_one(*part) for part in parts]))
        seen["control"] = _counts("dense", 1)

    def train(name, flags=""):
        return runs.train(
            f"{SMALL} {MODELS['moe']} --num-layers 1 --train-iters 4 --run-dir {folder / name} {flags}"
        )

    with Patches() as patches:  # the data has another digest on a GPU
        patches.around(Trainer, "start")(
            lambda start, each: _bound_for_a_device(each.run.seen) or start(each)
        )
        train("host")
    with CountedDevice() as device:
        _slow_device(device)

        @device.around(checkpoints, "save")
        def noting_the_lines(save, trainer, *args):
            seen.setdefault("saved", []).append((trainer.iteration, len(runs.steps(folder / "device"))))
            save(trainer, *args)

        train("device", f"--save {folder / 'saves'} --save-interval 3")
    return seen


def _one(tensor, offset, by_address=digest._by_address):
    return by_address([(tensor, offset)])


def _bound_for_a_device(seen):
    seen.are_bound_for_a_device = True


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    return folder, run_on_ranks(_with_megatron, 2, folder)


@pytest.mark.parametrize("model", MODELS)
def test_a_recorded_step_adds_no_wait_and_as_few_kernels_at_any_size(megatron, model):
    for rank in megatron[1]:
        small, large = rank[model, 1], rank[model, 3]
        assert large.tensors > 2 * small.tensors and small.without.host_waits
        assert small.added == large.added
        assert large.added.host_waits == 0 and 0 < large.added.kernels <= 20


def test_the_counts_show_a_record_that_waits_and_reads_each_tensor_alone(megatron):
    added = megatron[1][0]["control"].added
    assert added.host_waits > 0 and added.kernels > 20


def test_late_lines_are_those_that_were_waited_for(megatron):
    host, device = (load_run(megatron[0] / name) for name in ("host", "device"))
    assert runs.steps(megatron[0] / "device") == runs.steps(megatron[0] / "host")
    assert len({line["state"] for line in device.steps.values()}) == 4 and "data" in device.steps[4]
    assert device.finished and device.launches[0]["final"] == host.launches[0]["final"]


def test_a_checkpoint_is_never_ahead_of_the_record(megatron):
    assert megatron[1][0]["saved"] == [(3, 3), (4, 4)]


def _train(folder, *, late=True, at_step_3=lambda recorder, model: None):
    """Four steps of replicas, with buffers, data and losses on the device. Returns the error, and the counts."""
    torch.manual_seed(0)
    counts = []
    with CountedDevice() as device:
        _slow_device(device)
        layers = torch.nn.Sequential(torch.nn.Linear(70, 70), torch.nn.BatchNorm1d(70)).to(stack.device())
        model = torch.nn.parallel.DistributedDataParallel(layers)
        optimizer = torch.optim.Adam(model.parameters())
        try:
            with LateRecorder(folder, model, optimizer) as recorder:
                for step in (1, 2, 3, 4):
                    metrics = at_step_3(recorder, layers) if step == 3 else None
                    batches = iter([torch.full((2, 70), float(step), device=stack.device()).cumsum(0)])
                    batch = next(recorder._microbatches.reading(batches, lambda n: dist.get_rank()))
                    (loss := layers[:2](batch).square().sum().mul(step)).backward()
                    optimizer.step()
                    recorder._microbatches.trained([{"mean": loss}])
                    call = recorder.step_later if late else recorder.step
                    counts.append(device.count(lambda: call(step, metrics or {"loss": loss})))  # noqa: B023
                    loss.detach().zero_()
        except (Exception, KeyboardInterrupt) as error:
            return f"{type(error).__name__}: {error}", counts
    return None, counts


def _on_three_ranks(folder):
    rank, seen = dist.get_rank(), {}

    def both(name, action):
        seen[name] = [
            _train(folder / f"{name}-{late}", late=late, at_step_3=action) for late in (False, True)
        ]

    def evaluate(recorder, _):
        recorder.evaluation(2, {"loss": 0.5})

    def grow(_, layers):
        layers.append(torch.nn.Linear(3, 3, device=stack.device()))

    def interrupt(*_):
        raise KeyboardInterrupt

    def fill_the_disk(recorder, _):
        recorder._catch_up()
        if rank == 0:
            os.dup2(os.open("/dev/full", os.O_WRONLY), recorder._writer._steps.fileno())

    def fail_alone(*_):
        """The others wait for it in their next step, until they are stopped."""
        if rank != 2:
            dist.barrier()
        raise RuntimeError("out of memory")

    both("evaluation", evaluate)
    both("growth", grow)
    both("interrupt", interrupt)
    seen["metric"] = _train(folder / "metric", at_step_3=lambda *_: {"x": [] if rank == 2 else 1})
    seen["full"] = _train(folder / "full", at_step_3=fill_the_disk)
    seen["alone"] = _train(folder / "alone", at_step_3=fail_alone)
    if rank == 2:
        seen["when it had failed"] = runs.steps(folder / "alone")
        dist.barrier()
    return seen


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, run_on_ranks(_on_three_ranks, 3, folder, timeout=120)


@pytest.mark.parametrize(("case", "lines"), [("evaluation", 4), ("growth", 4), ("interrupt", 2)])
def test_no_line_is_lost_or_changed(ranks, case, lines):
    waited, late = (runs.steps(ranks[0] / f"{case}-{each}") for each in (False, True))
    assert late == waited and len({line["state"] for line in late}) == lines
    assert {"data", "mean", "loss", "aux-state"} < late[1].keys() and late[1]["loss"] > 0
    assert ("validation loss" in late[1]) == (case == "evaluation")
    assert load_run(ranks[0] / f"{case}-True").finished == (case != "interrupt")


def test_only_the_first_step_waits(ranks):
    for rank in ranks[1]:
        (_, waited), (_, late) = rank["evaluation"]
        assert all(each.host_waits for each in [*waited, late[0]])
        assert [each.host_waits for each in late[1:]] == [0, 0, 0]


def test_a_rank_that_fails_alone_leaves_only_when_the_last_line_is_written(ranks):
    assert ranks[1][2]["when it had failed"] == runs.steps(ranks[0] / "interrupt-False")


@pytest.mark.parametrize(("case", "message"), [("metric", "'x' is a list"), ("full", "No space left")])
def test_a_fault_on_one_rank_reaches_them_all_at_the_next_step(ranks, case, message):
    assert all(message in rank[case][0] and len(rank[case][1]) == 3 for rank in ranks[1])
    assert list(load_run(ranks[0] / case).steps) == [1, 2]


def test_shares_of_the_state_that_no_rank_has_read_give_no_digest():
    halves = [({"a": (5, 2)}, 0), ({"a": (6, 2)}, 0)]
    whole = StateDigest.combine([(11, 0)])
    assert StateDigest.combine_shares(halves) == whole
    assert StateDigest.combine_shares([halves[0], ({"a": (11, 1)}, 0)]) == whole
    assert StateDigest.combine_shares([halves[0], ({"b": (11, 1)}, 0)]) is None


def test_a_rank_that_never_reports_is_named_and_does_not_hold_up_a_failure(monkeypatch):
    monkeypatch.setattr(background, "PATIENCE_AFTER_A_FAILURE", 0.01)
    mailbox = types.SimpleNamespace(rank=0, size=2, store=dist.HashStore())
    with Patches() as patches:
        waiting = background.Background(mailbox, patches)
        waiting.start(list, list)
        waiting.give_up()
        assert not waiting._thread.is_alive()
        mailbox.store.set_timeout(datetime.timedelta(seconds=0.05))
        waiting = background.Background(mailbox, patches)
        waiting.start(list, list)
        with pytest.raises(InputError, match="for rank 1 to report"):
            waiting.reply()


def test_a_graph_is_not_captured_while_a_line_waits_for_the_device(monkeypatch):
    order = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", lambda _: order.append("capture"))
    with Patches() as patches:
        background.Background(None, patches).start(lambda: time.sleep(0.05), lambda _: order.append("line"))
        torch.cuda.CUDAGraph.capture_begin(None)
    assert order == ["line", "capture"]


def _each_kind():
    with CountedDevice() as device:
        there, here = torch.ones(3, device=stack.device()), torch.ones(3)
        return [
            device.count(call)
            for call in (
                *(there[0].item, there.tolist, there.cpu, torch.cuda.synchronize, there.nonzero),
                lambda: here.to(stack.device()),
                lambda: here.pin_memory().to(stack.device(), non_blocking=True),
                lambda: (there + 1).view(-1),
                lambda: (here + torch.ones(3, device=here.device)).tolist(),
            )
        ]


def test_each_kind_of_wait_is_counted():
    expected = [(1, 1), (0, 1), (1, 1), (0, 1), (1, 1), (1, 1), (1, 0), (1, 0), (0, 0)]
    assert run_on_ranks(_each_kind, 1)[0] == [Counts(*each) for each in expected]
