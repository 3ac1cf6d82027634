"""Sends and receives. They go straight to the native backend, and never queue behind a collective."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_det.collectives.communicator import Communicator, needs_staging, stage
from megatron_det.collectives.log import Call
from megatron_det.collectives.transports import wait
from megatron_det.collectives.work import Done, NativeWork


class Message:
    """One send or receive. `peer` is a rank of the group, or None to receive from any."""

    def __init__(self, owner: Communicator, name: str, tensor: Tensor, peer: int | None, tag: int) -> None:
        owner.raise_if_failed()
        self.owner, self.name, self.tensor, self.peer = owner, name, tensor, peer
        self.tag = 0 if owner.enqueues else tag  # NCCL ignores tags.
        call = Call(name, ((tensor.dtype, tensor.shape),), peer=None if peer is None else owner.ranks[peer])
        self.entry = owner.log.message(call, self.tag)
        sides = ([tensor], []) if name == "send" else ([], [tensor])
        self.watchers, self.operation = owner.notify_observers(self.entry, *sides)
        for watcher in self.watchers:
            watcher.started(self.operation)
        self.staged = stage(tensor, owner.transport.host_only, read=name == "send")
        self.delivered = False

    def launch(self) -> Any:
        native = self.owner.transport.native
        if self.peer is None:
            return native.recv_anysource([self.staged], self.tag)
        return getattr(native, self.name)([self.staged], self.peer, self.tag)

    def deliver(self, work: Any) -> None:
        """After the native wait. On a GPU, that has only made the current stream wait."""
        owner, tensor = self.owner, self.tensor
        if self.name == "recv" and needs_staging(tensor, owner.transport.host_only):
            with torch.inference_mode():
                tensor.data.copy_(self.staged)
        if self.peer is None:
            source = owner.ranks[work._source_rank()]
            sequence = owner.log.count_message("recv", source, self.tag)
            if self.watchers:
                self.operation.peer, self.operation.sequence = source, sequence
        if owner.enqueues and tensor.is_cuda and not torch.cuda.is_current_stream_capturing():
            self.entry.probe = torch.cuda.current_stream(tensor.device).record_event().query
        else:
            self.entry.finished = True
        self.delivered = True
        for watcher in self.watchers:
            watcher.finished(self.operation)


def launch(messages: list[Message], *, together: bool = False) -> Done:
    """Start the messages, as one NCCL group if `together`."""
    first = messages[0]
    owner, native = first.owner, first.owner.transport.native

    def guarded(action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:
            try:
                owner.explain(first.entry, error)
            finally:
                for message in messages:
                    message.entry.finished = first.entry.finished
            raise

    def start() -> list[Any]:
        if not together:
            return [message.launch() for message in messages]
        native._start_coalescing()
        try:
            for message in messages:
                message.launch()
        finally:
            work = native._end_coalescing()
        return [work]

    def finish(timeout: Any) -> None:
        # A second wait on gloo would wait for a second message. On NCCL it may be for another stream.
        if not first.delivered or owner.enqueues:
            guarded(lambda: wait(works, owner.native_timeout(timeout)))
        for message in messages:
            if not message.delivered:
                message.deliver(works[0])

    works = guarded(start)
    if owner.enqueues:
        for message in messages:
            if works[0] is None or (first.tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
                message.entry.finished = True
            else:
                message.entry.probe = works[0].is_completed
    return NativeWork([message.tensor for message in messages], works, finish)
