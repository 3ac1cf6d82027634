"""The path of every collective of a fixed-order group: log, schedule, stage, compare, run, explain."""

import contextlib
import datetime
import functools
import os
import re
import uuid
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_det.collectives import captures, diagnosis, monitor, nodes, observers, shared_memory
from megatron_det.collectives.engines import Engine, Job, StreamEngine
from megatron_det.collectives.log import Call, Entry, Log, format_site
from megatron_det.collectives.settings import Settings
from megatron_det.collectives.symmetric_memory import NVLink
from megatron_det.collectives.transports import Transport
from megatron_det.collectives.work import CollectiveError, DeferredWork, Done, Several
from megatron_det.errors import DeterminismError
from megatron_det.text import name_ranks

#: Takes the inputs and outputs, contiguous and on the transport's device, and returns when they are written.
Body = Callable[[list[Tensor], list[Tensor]], None]

# gloo reports a lost peer and a bad argument alike, as RuntimeError.
_LOST = re.compile(r"timed? ?out|connection|socket|pair closure|broken pipe|/transport/", re.IGNORECASE)


class Communicator:
    """One rank's end of a group."""

    def __init__(
        self,
        name: str,
        ranks: tuple[int, ...],
        rank: int,
        store: dist.Store,
        timeout: datetime.timedelta,
        connect: Callable[[], Transport],
        engine: Engine,
    ) -> None:
        self.name, self.ranks, self.rank, self.size = name, ranks, rank, len(ranks)
        self.store, self.timeout, self.engine, self._connect = store, timeout, engine, connect
        self.log = Log()
        #: A group of one copies its inputs to its outputs, and never connects.
        self.alone = self.size == 1
        #: Whether the host goes on while operations run, so that only the monitor can see one stall.
        self.enqueues = isinstance(engine, StreamEngine)
        self.settings = Settings.from_environment(gpus=self.size if self.enqueues else 0)
        #: Whether all streams share one queue, where a kernel that awaits a transfer holds up every later one.
        self.has_one_queue = (
            self.enqueues and os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"
        )
        self._launch_deferred: Callable[[], Done] | None = None
        #: Set for good when an operation is lost: the ranks no longer agree on what is in flight.
        self.failure: str | None = None
        #: Collects the work of a coalescing block.
        self.block: Several | None = None
        #: Tells this group from an earlier one of the same name on the same store.
        self.token = ""
        if not self.alone:
            self._join()

    @functools.cached_property
    def transport(self) -> Transport:
        return self._connect()

    def connect(self) -> Transport:
        return self.transport

    @property
    def is_connected(self) -> bool:
        return "transport" in vars(self)

    def _join(self) -> None:
        mine = str(self.settings)
        posted = self.store.compare_set("settings", "", f"{uuid.uuid4().hex} {mine}")
        self.token, first = posted.decode().split(" ", 1)
        limit, per_node = self.settings.scratch_bytes, self.settings.ranks_per_node
        self.node = node = nodes.node_of(self.ranks[self.rank], per_node, over_nvlink=self.enqueues)
        find_radices = nodes.announce(self.store, self.rank, self.size, node)
        transport = self.connect()
        if self.enqueues:
            transport.find_radices = find_radices
            if self.settings.symmetric_memory:
                transport.nvlink = NVLink(transport, self.store, node, limit, self.has_one_queue)
        else:  # gloo has waited for every rank already, and the store may be busy when its worker asks.
            transport.radices = find_radices()
            transport.find_shared_memory = functools.partial(shared_memory.connect, node=node, limit=limit)
        if first != mine:
            raise DeterminismError(
                f"Rank {self.ranks[self.rank]} has {mine}, but another rank of its group has {first}. "
                "They would send messages that do not match. Set the same values on every rank."
            )
        monitor.watch(self)
        captures.communicators.add(self)

    def collective(
        self,
        call: Call,
        inputs: list[Tensor],
        outputs: list[Tensor],
        body: Body,
        *,
        wait: bool,
        timeout: datetime.timedelta | None = None,
    ) -> Done:
        self.raise_if_failed()
        self.catch_up()
        # A graph repeats only what the device does: nothing that is put off, and no comparison on the host.
        captured = captures.current is not None
        if captured and not (self.alone or self.enqueues) and any(t.is_cuda for t in inputs + outputs):
            raise DeterminismError(
                "A CUDA graph cannot hold a collective that goes through the host. Pass --distributed-backend nccl, "
                "with a GPU for each rank, or --cuda-graph-impl none."
            )
        entry = self.log.collective(call)
        watchers, operation = self.notify_observers(entry, inputs, outputs)
        # Nothing may have to follow what is deferred: an observer, a copy back, or another tensor's sum.
        defers = self.has_one_queue and not (wait or watchers or captured) and len(outputs) == 1
        deferred: list[Job] | None = [] if defers and not needs_staging(outputs[0], False) else None

        def job() -> None:
            self.raise_if_failed()
            try:
                for watcher in watchers:
                    watcher.started(operation)
                with torch.inference_mode():
                    if not self.alone:
                        if self.settings.check and not captured:
                            self._compare(entry, inputs or outputs)
                        self.transport.begin(call.on_the_wire, self.native_timeout(timeout))
                        self.transport.deferred = deferred
                    run_staged(body, inputs, outputs, host=not self.alone and self.transport.host_only)
            except Exception as error:
                self.explain(entry, error)
                raise
            for watcher in watchers:
                watcher.finished(operation)

        if self.alone:
            job()
            entry.finished, work = True, Done(outputs or inputs)
        else:
            work = self.engine.run(job, entry, inputs + outputs, outputs or inputs, wait)
        if deferred:
            work = self._defer(deferred, entry, outputs, work)
        if self.block is not None:
            self.block.add(work)
        return work

    def _defer(self, deferred: list[Job], entry: Entry, outputs: list[Tensor], begun: Done) -> Done:
        def rest() -> None:
            with torch.inference_mode():
                deferred.pop()()  # and its scratch is freed

        @functools.cache
        def launch() -> Done:
            # Nobody waits for `begun`, so it would hold the input for as long as the device is behind the host.
            return self.engine.run(rest, entry, outputs + begun.take_held(), outputs, False)

        self._launch_deferred = launch
        return DeferredWork(outputs, self._launch_deferred)

    def catch_up(self) -> None:
        """Launch what the latest collective deferred, since the next may read its result."""
        if self._launch_deferred is not None:
            launch, self._launch_deferred = self._launch_deferred, None
            launch()

    def native_timeout(self, timeout: datetime.timedelta | None) -> datetime.timedelta | None:
        """The timeout to pass to the native backend. gloo's sends and receives ignore its `set_timeout`."""
        return timeout or (None if self.enqueues else self.timeout)

    def notify_observers(
        self, entry: Entry, inputs: list[Tensor], outputs: list[Tensor]
    ) -> tuple[tuple[observers.Observer, ...], observers.Operation]:
        if not observers.active:
            return (), _UNOBSERVED
        watchers, call = tuple(observers.active), entry.call
        operation = observers.Operation(
            call.name, self.name, self.ranks, entry.sequence, call.peer, inputs, outputs
        )
        try:
            for watcher in watchers:
                watcher.issued(operation)
        except BaseException:
            self.log.retract(entry)
            raise
        return watchers, operation

    def _compare(self, entry: Entry, tensors: list[Tensor]) -> None:
        transport = self.transport
        device = torch.device("cpu")
        if not transport.host_only:
            device = tensors[0].device if tensors else transport.device()
        mine = diagnosis.encode_call(entry).to(device)
        rows = mine.new_empty((self.size, len(mine)))
        transport.begin(lambda: "compare")
        transport.wait(transport.all_gather(rows, mine))
        if problem := diagnosis.compare_calls(rows.cpu(), self.ranks):
            raise CollectiveError(f"{self._headline(entry)} was stopped before any data moved.\n{problem}")

    def raise_if_failed(self) -> None:
        if self.failure is not None:
            raise CollectiveError(self.failure)

    def explain(self, entry: Entry, error: Exception) -> None:
        """Raise the diagnosis if `error` means that the operation was lost. Otherwise return."""
        lost = isinstance(error, dist.DistError) or (type(error) is RuntimeError and _LOST.search(str(error)))
        if lost and not isinstance(error, CollectiveError):
            raise CollectiveError(self.fail(entry)) from error
        entry.finished = self.failure is None

    def fail(self, entry: Entry) -> str:
        if self.failure is None:
            self.failure = f"{self._headline(entry)} did not complete.\n{monitor.investigate(self, entry)}"
        return self.failure

    def _headline(self, entry: Entry) -> str:
        return (
            f"On rank {self.ranks[self.rank]}, {entry.call} at {format_site(entry.site)} "
            f"(number {entry.sequence} in the group of {name_ranks(self.ranks)})"
        )

    def close(self, *, abort: bool = False) -> None:
        if abort and self.is_connected:
            self.failure = self.failure or f"The group of {name_ranks(self.ranks)} was aborted."
            self.transport.native.abort()
        elif not abort:
            self.catch_up()
            self.engine.close()
            if self.is_connected:
                self.transport.native.shutdown()
        if self.failure is not None and self.token:
            with contextlib.suppress(dist.DistError):
                self.store.delete_key("settings")
        monitor.forget(self)
        self.failure = self.failure or f"The group of {name_ranks(self.ranks)} was destroyed."
        if not abort:
            vars(self).pop("transport", None)


_UNOBSERVED = observers.Operation("", "", (), 0, None, [], [])


def run_staged(body: Body, inputs: list[Tensor], outputs: list[Tensor], *, host: bool) -> None:
    """Call `body` on contiguous tensors, on the host if asked. Call this in inference mode.

    As with a native collective, autograd sees nothing: `.data` does not share the version counter.
    """
    if not any(needs_staging(tensor, host) for tensor in (inputs if inputs is outputs else inputs + outputs)):
        sources = [tensor.data for tensor in inputs]
        return body(sources, sources if inputs is outputs else [tensor.data for tensor in outputs])
    staged = {id(tensor): stage(tensor, host) for tensor in inputs}
    for tensor in outputs:
        if id(tensor) not in staged:
            staged[id(tensor)] = stage(tensor, host, read=False)
    body([staged[id(tensor)] for tensor in inputs], [staged[id(tensor)] for tensor in outputs])
    for tensor in outputs:
        if needs_staging(tensor, host):
            tensor.data.copy_(staged[id(tensor)])


def needs_staging(tensor: Tensor, host: bool) -> bool:
    # A wrapper subclass, such as a functional collective's result, has no memory of its own to send.
    wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return wrapper or not tensor.is_contiguous() or (host and not tensor.is_cpu)


def stage(tensor: Tensor, host: bool, *, read: bool = True) -> Tensor:
    if not needs_staging(tensor, host):
        return tensor.data
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu" if host else tensor.device)
    return copy.copy_(tensor.data) if read else copy
