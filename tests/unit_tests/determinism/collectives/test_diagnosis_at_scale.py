"""The diagnosis with many ranks and long queues, simulated in one process."""

import datetime
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from megatron_det.collectives import monitor
from megatron_det.collectives.log import LENGTH, Call, Log


def test_the_log_keeps_an_operation_until_it_has_finished():
    log, ended = Log(), threading.Event()
    stuck = log.collective(Call("barrier"))
    stuck.probe = ended.is_set
    for _ in range(3 * LENGTH):
        log.collective(Call("barrier")).probe = lambda: True
    assert log.entries[0] is stuck and len(log.entries) <= LENGTH + 2
    ended.set()
    for _ in range(2):
        log.collective(Call("barrier"))
    assert stuck not in log.entries


class CountingStore:
    def __init__(self):
        self.inner, self.moved = dist.HashStore(), []

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def get(self, key):
        return self.multi_get([key])[0]

    def multi_get(self, keys):
        values = self.inner.multi_get(keys)
        self.moved += map(len, values)
        return values

    def multi_set(self, keys, values):
        self.moved += map(len, values)
        self.inner.multi_set(keys, values)


def group_of(rank, ranks, *, name="group", age=0):
    log = Log()
    for _ in range(8):
        log.collective(Call("barrier")).finished = True
    if rank != 1:
        log.collective(Call("barrier")).issued -= age
    timeout = datetime.timedelta(seconds=5)
    return types.SimpleNamespace(
        name=name, token="", ranks=ranks, rank=rank, log=log, enqueues=True, failure=None, timeout=timeout
    )


def diagnosed(size):
    """Rank 1 is late, and every other rank of the group times out at once. The last rank is outside it."""
    store, monitors = CountingStore(), [monitor._Monitor(rank) for rank in range(size + 1)]
    for rank, each in enumerate(monitors):
        each.stop()
        each._store, each.groups = store, [group_of(rank, tuple(range(size)))]
    waiting = [each for each in monitors[:-1] if each.rank != 1]
    with ThreadPoolExecutor(size) as pool:
        asked = [
            pool.submit(each.verdict, each.groups[0], each.groups[0].log.entries[-1]) for each in waiting
        ]
        while not all(future.done() for future in asked):
            monitors[1]._answer()
            monitors[-1]._answer()
            threading.Event().wait(0.05)
    assert not store.check([f"megatron_det/report/{size}"])
    (verdict,) = {future.result() for future in asked}
    assert verdict.startswith("Not arrived: rank 1 ")
    return sum(store.moved)


def test_the_bytes_through_the_store_grow_linearly_with_the_ranks():
    assert diagnosed(64) < 9 * diagnosed(8)


def test_the_oldest_stall_is_reported_first(caplog):
    watcher = monitor._Monitor(0)
    watcher.stop()
    for name, age in [("behind", 10), ("cause", 20), ("in time", 0)]:
        group = group_of(0, (0, 1), name=name, age=age)
        group.fail = lambda entry, name=name: name
        watcher.groups.append(group)
    watcher._look_for_stalls()
    assert caplog.messages == ["cause", "behind"]
