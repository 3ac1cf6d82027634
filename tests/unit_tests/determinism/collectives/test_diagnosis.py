"""A lost operation is an error that names its cause, not a hang."""

import datetime
import logging
import multiprocessing
import os
import signal
import socket
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

from megatron_det import register_backends
from megatron_det.collectives.log import Call, Entry
from megatron_det.collectives.settings import CHECK_VARIABLE, SCRATCH_VARIABLE
from megatron_det.compat import stack
from megatron_det.testing import run_on_ranks
from megatron_det.text import name_ranks

from . import strict
from .reference import by_scenario, error_of, run_each

MEMBERS = [1, 2, 3]
TIMEOUT = datetime.timedelta(seconds=1)
on_the_host = pytest.mark.skipif(stack.gpu_in_use(), reason="the strict transport would take CUDA tensors")


def scenario(body, backend="det_gloo"):
    """Ranks 1 to 3 run `body(group, rank)` in a group with a short timeout. Its error is the result."""
    group, rank = dist.new_group(MEMBERS, backend=backend), dist.get_rank()
    outcome = None
    if rank:
        dist.barrier(group)
        group.set_timeout(TIMEOUT)
        outcome = error_of(body, group, rank)
    dist.barrier()
    return outcome


def stuck_elsewhere(name):
    store = dist.distributed_c10d._get_default_store()
    while not store.check([name]):
        time.sleep(0.05)


def release(name):
    dist.distributed_c10d._get_default_store().set(name, "")


def late():
    def body(group, rank):
        if rank == 3:
            stuck_elsewhere("late")
        try:
            dist.all_reduce(torch.ones(4), group=group)
        finally:
            release("late")

    return scenario(body)


def late_to_send():
    def body(group, rank):
        if rank == 1:
            stuck_elsewhere("send")
        elif rank == 2:
            try:
                dist.recv(torch.ones(4), 1, group)
            finally:
                release("send")

    return scenario(body)


def monitored_behind_a_sum():
    """Rank 3 stays away until the others have given up, which the sum's own timeout would never let them."""

    def body(group, rank):
        group.set_timeout(datetime.timedelta(minutes=5))
        dist.monitored_barrier(group, datetime.timedelta(minutes=1))
        if rank == 3:
            stuck_elsewhere("monitored")
        work = dist.all_reduce(torch.ones(4), group=group, async_op=True)
        try:
            if rank < 3:
                dist.monitored_barrier(group, TIMEOUT)
        finally:
            release("monitored")
            work.wait()

    return scenario(body)


def issue_differently(group, rank):
    if rank == 1:
        dist.broadcast(torch.ones(4), 1, group)
    else:
        dist.all_reduce(
            torch.ones(4 if rank == 2 else 8, dtype=[torch.float32, torch.bfloat16][rank - 2]), group=group
        )


def mismatched():
    return scenario(issue_differently)


def under_ddp():
    def body(group, rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
        if rank == 2:
            stuck_elsewhere("ddp")
            return
        try:
            model(torch.ones(2)).sum().backward()
        finally:
            release("ddp")

    return scenario(body)


def checked():
    errors = []

    def body(group, rank):
        group.set_timeout(datetime.timedelta(minutes=5))
        errors.append(error_of(issue_differently, group, rank))
        x = torch.ones((2, 3) if rank < 3 else (3, 2))
        work = dist.all_reduce(x, group=group, async_op=True)
        errors.extend([error_of(work.get_future().wait), error_of(work.wait), x.sum().item()])
        dist.all_reduce(x.view(-1), group=group)
        errors.append(x.sum().item())

    os.environ[CHECK_VARIABLE] = "1"
    assert not scenario(body)
    del os.environ[CHECK_VARIABLE]
    return errors


def stalled_on_a_stream():
    """Where the host does not wait, only the monitor can report. Rank 3 stays away until it has."""
    if stack.gpu_in_use():
        return None
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: (messages.append(record.getMessage()), release("stream"))
    logging.getLogger("megatron_det").addHandler(handler)

    def body(group, rank):
        group.communicator.timeout = TIMEOUT
        if rank == 3:
            stuck_elsewhere("stream")
        dist.all_reduce(torch.ones(4), group=group)
        time.sleep(0.3)
        dist.all_reduce(torch.ones(4), group=group) if messages else None

    group = dist.new_group([2, 3], backend=strict.register())
    outcome = error_of(body, group, dist.get_rank()) if dist.get_rank() > 1 else None
    dist.barrier()
    return messages, outcome


def settings_differ():
    os.environ[SCRATCH_VARIABLE] = str(dist.get_rank() + 1)
    outcome = error_of(dist.new_group, [0, 1], backend="det_gloo")
    dist.barrier()
    return outcome


def _run(scenarios):
    register_backends()
    return run_each(scenarios)


@pytest.fixture(scope="module")
def results():
    scenarios = [
        checked,
        late,
        late_to_send,
        monitored_behind_a_sum,
        mismatched,
        under_ddp,
        stalled_on_a_stream,
        settings_differ,
    ]
    return by_scenario(run_on_ranks(_run, 4, scenarios, timeout=60))


def line_of(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


def test_a_late_rank_is_named_with_where_it_is_also_to_itself(results):
    for rank in MEMBERS:
        error = results["late"][rank]
        assert error.startswith(
            f"CollectiveError: On rank {rank}, all_reduce(float32[4], SUM) at {line_of(late, 5)}"
        )
        assert "Not arrived: rank 3 " in error and "Died" not in error and "Mismatch" not in error
        assert any(f"rank 3: now at {line_of(stuck_elsewhere, line)}" in error for line in (2, 3))


def test_a_monitored_barrier_keeps_its_timeout_behind_a_pending_sum(results):
    for error in results["monitored_behind_a_sum"][1:3]:
        assert "barrier()" in error and "Not arrived: rank 3 " in error


def test_a_receive_names_the_rank_that_has_not_sent(results):
    error = results["late_to_send"][2]
    assert "recv(float32[4], from rank 1)" in error and "Not arrived: rank 1 " in error


@pytest.mark.parametrize("when", ["after the timeout", "before data moves"])
def test_a_mismatch_says_on_every_rank_what_each_issued(results, when):
    for rank in MEMBERS:
        error = results["mismatched"][rank] if when == "after the timeout" else results["checked"][rank][0]
        assert "Mismatch" in error and "Not arrived" not in error and "Died" not in error
        assert f"rank 1: broadcast(float32[4], from rank 1) at {line_of(issue_differently, 2)}" in error
        assert "rank 2: all_reduce(float32[4], SUM)" in error
        assert "rank 3: all_reduce(bfloat16[8], SUM)" in error


def test_a_checked_mismatch_reaches_futures_moves_no_data_and_leaves_the_group_usable(results):
    for rank in MEMBERS:
        _, by_future, by_wait, untouched, summed = results["checked"][rank]
        assert "ranks 1, 2: all_reduce(float32[2, 3], SUM)" in by_wait
        assert "rank 3: all_reduce(float32[3, 2], SUM)" in by_future
        assert (untouched, summed) == (6, 18)


def test_the_error_reaches_the_caller_through_ddp(results):
    assert "Not arrived: rank 2 " in results["under_ddp"][1]


@on_the_host
def test_a_stall_on_a_stream_is_logged_and_fails_the_next_call(results):
    (message,), error = results["stalled_on_a_stream"][2]
    assert "Not arrived: rank 3 " in message and error == f"CollectiveError: {message}"


def test_asking_whether_an_operation_has_ended_frees_no_device_event():
    entry, event = Entry(Call("barrier"), 1), threading.Event()
    event.set()
    entry.probe, alive = event.is_set, weakref.ref(event)
    del event
    assert entry.is_finished() and alive()
    del entry
    assert not alive()


def test_ranks_with_different_settings_are_refused(results):
    (error,) = filter(None, results["settings_differ"])
    assert f"{SCRATCH_VARIABLE}=1" in error and f"{SCRATCH_VARIABLE}=2" in error


def _rank_of_a_job_that_loses_one(rank, victim, port, answers):
    """Not on `run_on_ranks`, which ends every rank as soon as one dies. Rank 0 serves the store."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    register_backends()
    if rank == 0:
        listener = socket.create_server(("127.0.0.1", 0))
        number = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", number, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        port.put(number), port.put(number)
    else:
        store = dist.TCPStore("127.0.0.1", port.get())
    dist.init_process_group(
        "det_gloo", store=store, rank=rank, world_size=3, timeout=datetime.timedelta(minutes=5)
    )
    dist.barrier()
    if rank == victim:
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGKILL)
    answers.put(error_of(lambda: dist.all_reduce(torch.ones(4), async_op=True).wait()))
    signal.pause()


def _errors_after_killing(victim):
    context = multiprocessing.get_context("forkserver")
    port, answers = context.Queue(), context.Queue()
    ranks = [
        context.Process(target=_rank_of_a_job_that_loses_one, args=(rank, victim, port, answers))
        for rank in range(3)
    ]
    try:
        for process in ranks:
            process.start()
        return [answers.get(timeout=120) for _ in range(2)]
    finally:
        for process in ranks:
            process.kill()
            process.join()


@pytest.mark.parametrize(("victim", "finding"), [(2, "Died: rank 2 "), (0, "Died: the rendezvous store")])
def test_a_killed_rank_is_named_long_before_the_timeout(results, victim, finding):
    for error in _errors_after_killing(victim):
        assert finding in error and "Not arrived" not in error


def test_ranks_are_listed_briefly():
    assert name_ranks([3]) == "rank 3"
    assert name_ranks([8, 0, 1, 2, 3, 5, 6]) == "ranks 0-3, 5, 6, 8"
    assert len(name_ranks(range(0, 4096, 8))) < 100
