"""The collective methods of a process group, under each name and overload that torch has had for them."""

import datetime
import time
from typing import Any

from torch import Tensor

from megatron_det.collectives import reductions
from megatron_det.collectives.arguments import Options, describe, listed, nested, require_dense
from megatron_det.collectives.communicator import Body, Communicator
from megatron_det.collectives.log import Call
from megatron_det.collectives.transports import Transport, wait
from megatron_det.collectives.work import CollectiveError, Done, NativeWork
from megatron_det.errors import InputError

Tensors = Tensor | list[Tensor]


class Collectives:
    """The base of `FixedOrderGroup`. Each method turns its arguments into a call, tensors and a body."""

    communicator: Communicator
    _backend_name: str
    _devices: tuple[str, ...]

    @property
    def _transport(self) -> Transport | None:
        self.communicator.raise_if_failed()
        return None if self.communicator.alone else self.communicator.transport

    @property
    def _limit(self) -> int:
        return self.communicator.settings.scratch_bytes

    def _issue(
        self, call: Call, inputs: list[Tensor], outputs: list[Tensor], body: Body, how: Options
    ) -> Done:
        require_dense(inputs + outputs, self._backend_name, self._devices)
        return self.communicator.collective(call, inputs, outputs, body, wait=how.wait, timeout=how.timeout)

    def _move(
        self, call: Call, inputs: list[Tensor], outputs: list[Tensor], start: Any, how: Options
    ) -> Done:
        """Data movement. `start(transport, inputs, outputs)` returns the transport's works."""
        transport = self._transport
        if transport is None:
            return self._issue(call, inputs, outputs, reductions.copy_unless_same, how)
        return self._issue(
            call, inputs, outputs, lambda *sides: transport.wait(start(transport, *sides)), how
        )

    def _root(self, how: Options) -> int:
        if not 0 <= how.root < self.communicator.size:
            raise InputError(f"The root {how.root} is not a rank of a group of {self.communicator.size}.")
        return self.communicator.ranks[how.root]

    def allreduce(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Done:
        return self.allreduce_coalesced(listed(tensors), *args, **kwargs)

    def allreduce_coalesced(self, tensors: list[Tensor], *args: Any, **kwargs: Any) -> Done:
        how, tensors = Options.parse(args, kwargs), list(tensors)
        body = reductions.all_reduce(self._transport, tensors, how.op, self._limit)
        return self._issue(Call("all_reduce", describe(tensors), how.reduction), tensors, tensors, body, how)

    def reduce(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Done:
        how, tensors = Options.parse(args, kwargs), listed(tensors)
        call = Call("reduce", describe(tensors), how.reduction, self._root(how))
        body = reductions.reduce(self._transport, tensors[0], how.op, self._limit, how.root)
        return self._issue(call, tensors, tensors if how.root == self.communicator.rank else [], body, how)

    def reduce_scatter(self, output_tensors: Tensors, input_tensors: Any, *args: Any, **kwargs: Any) -> Done:
        how, outputs, parts = Options.parse(args, kwargs), listed(output_tensors), nested(input_tensors)
        body = reductions.reduce_scatter_list(self._transport, outputs[0], parts, how.op, self._limit)
        return self._issue(Call("reduce_scatter", describe(parts), how.reduction), parts, outputs, body, how)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Done:
        return self.reduce_scatter_single_coalesced([output], [input], *args, **kwargs)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Done:
        how, outputs, inputs = Options.parse(args, kwargs), list(outputs), list(inputs)
        body = reductions.reduce_scatter(self._transport, outputs, inputs, how.op, self._limit)
        return self._issue(
            Call("reduce_scatter", describe(inputs), how.reduction), inputs, outputs, body, how
        )

    def broadcast(self, tensors: Tensors, *args: Any, **kwargs: Any) -> Done:
        how, tensors = Options.parse(args, kwargs), listed(tensors)
        inputs, outputs = (tensors, []) if how.root == self.communicator.rank else ([], tensors)

        def start(transport: Transport, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return transport.broadcast((inputs or outputs)[0], how.root)

        return self._move(
            Call("broadcast", describe(tensors), peer=self._root(how)), inputs, outputs, start, how
        )

    def allgather(self, output_tensors: Any, input_tensors: Tensors, *args: Any, **kwargs: Any) -> Done:
        outputs, inputs = nested(output_tensors), listed(input_tensors)
        return self.allgather_coalesced([[output] for output in outputs], inputs, *args, **kwargs)

    def allgather_coalesced(self, output_lists: Any, input_list: Any, *args: Any, **kwargs: Any) -> Done:
        """`output_lists[r][i]` receives rank r's `input_list[i]`."""
        inputs, outputs = list(input_list), [tensor for tensors in output_lists for tensor in tensors]
        count, owner = len(inputs), self.communicator
        for index, tensor in enumerate(inputs):
            reductions.require_list("all_gather", outputs[index::count], tensor, owner.rank, owner.size)

        def start(transport: Transport, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return [
                work
                for index, tensor in enumerate(inputs)
                for work in transport.all_gather_list(outputs[index::count], tensor)
            ]

        return self._move(
            Call("all_gather", describe(outputs)), inputs, outputs, start, Options.parse(args, kwargs)
        )

    def all_gather_single(self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Done:
        return self.all_gather_single_coalesced([output], [input], *args, **kwargs)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Done:
        outputs, inputs, size = list(outputs), list(inputs), self.communicator.size
        for whole, share in zip(outputs, inputs, strict=True):
            reductions.require_shares("all_gather", whole, share, size)

        def start(transport: Transport, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return [
                work
                for whole, share in zip(outputs, inputs, strict=True)
                if share.numel()
                for work in transport.all_gather(whole, share)
            ]

        return self._move(
            Call("all_gather", describe(inputs)), inputs, outputs, start, Options.parse(args, kwargs)
        )

    def gather(self, output_tensors: Any, input_tensors: Tensors, *args: Any, **kwargs: Any) -> Done:
        how, outputs, inputs = Options.parse(args, kwargs), nested(output_tensors), listed(input_tensors)

        def start(transport: Transport, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return transport.start("gather", [outputs] if outputs else [], inputs, rootRank=how.root)

        return self._move(Call("gather", describe(inputs), peer=self._root(how)), inputs, outputs, start, how)

    def gather_single(self, output: Tensor, input: Tensor, *args: Any, **kwargs: Any) -> Done:
        owner, parts = self.communicator, []
        if Options.parse(args, kwargs).root == owner.rank:
            reductions.require_shares("gather", output, input, owner.size)
            parts = list(output.data.view(owner.size, *input.shape).unbind())
        return self.gather(parts, input, *args, **kwargs)

    def scatter(self, output_tensors: Tensors, input_tensors: Any, *args: Any, **kwargs: Any) -> Done:
        how, outputs, inputs = Options.parse(args, kwargs), listed(output_tensors), nested(input_tensors)

        def start(transport: Transport, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return transport.start("scatter", outputs, [inputs] if inputs else [], rootRank=how.root)

        return self._move(
            Call("scatter", describe(outputs), peer=self._root(how)), inputs, outputs, start, how
        )

    def alltoall(self, output_tensors: Any, input_tensors: Any, *args: Any, **kwargs: Any) -> Done:
        outputs, inputs, owner = list(output_tensors), list(input_tensors), self.communicator
        if len(inputs) != owner.size:
            raise InputError(f"all_to_all over {owner.size} ranks got a list of {len(inputs)} inputs.")
        reductions.require_list("all_to_all", outputs, inputs[owner.rank], owner.rank, owner.size)

        def start(transport: Transport, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return transport.all_to_all_list(outputs, inputs)

        call = Call("all_to_all", ((inputs[0].dtype, None),))
        return self._move(call, inputs, outputs, start, Options.parse(args, kwargs))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Any,
        input_split_sizes: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Done:
        splits = [[int(size) for size in sizes] for sizes in (output_split_sizes, input_split_sizes)]

        def start(transport: Transport, inputs: list[Tensor], outputs: list[Tensor]) -> Any:
            return transport.start("alltoall_base", outputs[0], inputs[0], *splits)

        call = Call("all_to_all", ((input.dtype, None),))
        return self._move(call, [input], [output], start, Options.parse(args, kwargs))

    def barrier(self, *args: Any, **kwargs: Any) -> Done:
        how, owner = Options.parse(args, kwargs), self.communicator
        # Waiting for NCCL's barrier blocks the host, so an asynchronous one leaves that to the caller.
        deferred: list[Any] | None = [] if owner.enqueues and not how.wait else None

        def start(transport: Transport, *_: list[Tensor]) -> Any:
            # Left to itself, NCCL would guess the device from the global rank.
            device = transport.device()
            current = [device.index] if owner.enqueues and device.type == "cuda" else []
            works = transport.start("barrier", device_ids=how.device_ids or current)
            if deferred is None:
                return works
            deferred.extend(works)
            return []

        work = self._move(Call("barrier"), [], [], start, how)
        return NativeWork([], deferred, lambda timeout: wait(deferred, timeout)) if deferred else work

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Names all the ranks that did not arrive. The time counts from now, also behind a pending sum."""
        owner = self.communicator
        deadline = time.monotonic() + (owner.timeout if timeout is None else timeout).total_seconds()
        work = self.barrier(None if owner.enqueues else timeout)
        entry = next(entry for entry in reversed(owner.log.entries) if entry.is_collective)
        while not work.is_completed():
            if time.monotonic() > deadline:
                raise CollectiveError(owner.fail(entry))
            time.sleep(0.001)
        work.wait()

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    gather_into_tensor = gather_single
