"""`det_nccl`'s own code on the fake GPU, over a backend that uses streams and memory as `ProcessGroupNCCL` does."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from megatron_det.bench.streams import FakeGPU, Stream
from megatron_det.collectives import backends, captures, engines
from megatron_det.compat.patches import Patches
from megatron_det.cpu.devices import called_from
from megatron_det.numerics import fixed_point, ordered_sum

BACKEND = "det_fake"
_IN_PLACE = ("allreduce", "reduce", "broadcast")
_TWO_SIDED = ("_allgather_base", "allgather", "_reduce_scatter_base", "reduce_scatter", "gather", "scatter")
_ALL_TO_ALL = ("alltoall", "alltoall_base")
_ON_A_GPU = (
    *(
        f"megatron_det.collectives.{name}"
        for name in ("engines", "messages", "reductions", "sums", "transports")
    ),
    "megatron_det.numerics.ordered_sum",
)


def install(gpu: FakeGPU, patches: Patches, new_mover: Callable[..., Any] | None = None) -> None:
    """Register `BACKEND`. Data moves only if there is a mover: a backend for CPU tensors, made as the native one is."""

    def new_native(spec: Any, timeout: Any, options: Any) -> FakeNCCL:
        return FakeNCCL(gpu, spec.group_size, new_mover and new_mover(spec, timeout, options))

    def fused(rows: Tensor, out: Tensor, *, average: bool) -> None:
        def add() -> None:
            if not rows.is_meta:
                ordered_sum.ordered_sum_with_torch(rows.clone(), out, average=average)

        gpu.launch("kernels", [rows], [out], add)

    backends.register_backends()
    gpu.install(patches)
    captures.install(patches)
    patches.set(Tensor, "is_cuda", property(lambda tensor: called_from(_ON_A_GPU)))
    patches.set(ordered_sum, "_checked_kernel", lambda *variant: fused)
    patches.set(fixed_point, "_fused", lambda values: values.is_meta)
    patches.set(
        fixed_point, "_sum_rows_fused", lambda rows, out, _, peak: gpu.launch("kernels", [rows], [out, peak])
    )

    @patches.around(torch._C, "_construct_storage_from_data_pointer")
    def storage_at(construct: Callable[..., Any], address: int, device: torch.device, nbytes: int) -> Any:
        is_meta = device.type == "meta"  # which has no addresses
        return torch.UntypedStorage(nbytes, device=device) if is_meta else construct(address, device, nbytes)

    @patches.around(engines.StreamEngine, "run")
    def watched(run: Callable[..., Any], *args: Any) -> Any:
        with gpu.watching():
            return run(*args)

    backends.register_stream_backend(BACKEND, ("cpu", "meta"), new_native)


class FakeNCCL:
    def __init__(self, gpu: FakeGPU, size: int, mover: Any) -> None:
        self._gpu, self._size, self._mover, self._stream = gpu, size, mover, Stream(gpu)
        self._group: list[tuple[str, Tensor, int]] | None = None
        self.options = None
        for name in (*_IN_PLACE, *_TWO_SIDED, *_ALL_TO_ALL):
            setattr(self, name, functools.partial(self._collective, name))
        self.send, self.recv = (functools.partial(self._message, name) for name in ("send", "recv"))

    def _collective(self, name: str, *args: Any) -> Any:
        writes, reads = tree_leaves(args[0]), tree_leaves(args[name not in _IN_PLACE])
        if name in _ALL_TO_ALL:  # NCCL runs it as these, and copies the rank's own part.
            self._gpu.counts["sends and receives"] += 2 * (self._size - 1)
            self._gpu.counts["bytes sent"] += (
                sum(each.nbytes for each in reads) // self._size * (self._size - 1)
            )
        else:
            self._gpu.counts["native collectives"] += 1
        if args[-1].asyncOp:
            return self._on_its_stream(reads, writes, lambda: self._move(name, *args), holds=True)
        self._gpu.launch(None, reads, writes, lambda: self._move(name, *args))
        return None

    def _move(self, name: str, *args: Any) -> None:
        if self._mover is not None and (work := getattr(self._mover, name)(*args)) is not None:
            work.wait()

    def _on_its_stream(self, reads: list[Tensor], writes: list[Tensor], run: Any, *, holds: bool) -> Any:
        gpu, held = self._gpu, reads + writes if holds else []
        self._stream.wait_stream(gpu.current_stream())
        with gpu.on(self._stream):
            gpu.launch(None, reads, writes, run)
        event = self._stream.record_event()

        def wait(timeout: object = None) -> None:
            event.wait()
            held.clear()

        return types.SimpleNamespace(wait=wait, is_completed=event.query)

    def barrier(self, options: Any) -> Any:
        self._on_its_stream([], [], lambda: self._move("barrier", options), holds=False)
        return types.SimpleNamespace(wait=lambda *_: self._stream.synchronize(), is_completed=lambda: True)

    def _message(self, name: str, tensors: list[Tensor], peer: int, tag: int) -> Any:
        (tensor,), is_alone = tensors, self._group is None
        self._gpu.counts["sends and receives"] += 1
        self._gpu.counts["bytes sent"] += tensor.nbytes * (name == "send")
        self._gpu.record_stream(tensor, self._stream)
        self._group = [*(self._group or []), (name, tensor, peer)]
        return self._end_coalescing() if is_alone else None

    def _start_coalescing(self) -> None:
        self._group = []

    def _end_coalescing(self) -> Any:
        messages, self._group = self._group or [], None

        def move() -> None:
            self._move("_start_coalescing")
            for name, tensor, peer in messages:
                self._move(name, [tensor], peer, 0)
            self._move("_end_coalescing")

        sent, received = ([t for name, t, _ in messages if name == side] for side in ("send", "recv"))
        return self._on_its_stream(sent, received, move, holds=False)

    def shutdown(self) -> None:
        self._move("shutdown")
