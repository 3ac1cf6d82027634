"""A stand-in for `ProcessGroupNCCL` that enforces the NCCL rules that gloo forgives.

- A group runs one launch at a time, in order. So an ungrouped send blocks until it is received.
- A collective with `asyncOp=False` is ordered on the current stream, and returns no work.
- Tags are ignored, and there is no receive from any rank.
- Ranks must launch the same collectives in the same order, on contiguous tensors.

CUDA results land late, on a stream of their own, and `wait` blocks only the current stream. Code that
misses a dependency, or frees a tensor early, then reads or corrupts the wrong data.
"""

import datetime
import zlib
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from megatron_det.collectives.backends import register_backends, register_stream_backend
from megatron_det.collectives.transports import GlooTransport
from megatron_det.compat.torch.c10d import call_native, reduction_name

#: About 2 ms on a recent GPU.
DELAY_CYCLES = 3_000_000


def register(name="det_strict"):
    register_backends()
    register_stream_backend(name, ("cuda",) if torch.cuda.device_count() else ("cpu",), StrictBackend)
    return name


class _HostWork:
    def __init__(self, future):
        self.is_completed, self._future = future.done, future

    def wait(self, timeout=None):
        self._future.result()


class _DeviceWork:
    def __init__(self, event, held):
        self.is_completed, self._event, self._held = event.query, event, held

    def wait(self, timeout=None):
        torch.cuda.current_stream().wait_event(self._event)
        self._held = None


class StrictBackend:
    def __init__(self, spec, timeout, options):
        self.options, self._size = options, spec.group_size
        # As with NCCL's watchdog, the backend gives up later than the group does.
        late = spec.timeout + datetime.timedelta(seconds=2)
        self._gloo = dist.ProcessGroupGloo(spec.store, spec.group_rank, spec.group_size, timeout=late)
        self._lists = GlooTransport(self._gloo, spec.group_rank, spec.group_size)
        self._lists.begin(lambda: "lists")
        self._queue, self._stream, self._group = ThreadPoolExecutor(1), None, None

    def _launch(self, run, outputs, inputs):
        """Queue `run(outputs, inputs)` on host tensors."""
        tensors = tree_leaves((outputs, inputs))
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise ValueError("NCCL takes contiguous tensors")
        if not any(tensor.is_cuda for tensor in tensors):
            return _HostWork(self._queue.submit(torch.inference_mode()(run), outputs, inputs))
        self._stream = self._stream or torch.cuda.Stream()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), torch.inference_mode():
            copies = tree_map_only(torch.Tensor, lambda tensor: tensor.cpu(), (outputs, inputs))
            self._queue.submit(torch.inference_mode()(run), *copies).result()
            arrived = [copy.cuda() for copy in tree_leaves(copies[0])]
            torch.cuda._sleep(DELAY_CYCLES)
            for tensor, copy in zip(tree_leaves(outputs), arrived, strict=True):
                tensor.data.copy_(copy)
        return _DeviceWork(self._stream.record_event(), tensors)

    def _collective(self, name, outputs, inputs, run, options, *agreed):
        if hasattr(options, "reduceOp") and tree_leaves(outputs)[0].is_floating_point():
            exact = ("MIN", "MAX", "SUM") if self._size <= 2 else ("MIN", "MAX")
            assert reduction_name(options.reduceOp) in exact, "a native floating-point sum"
        header = torch.tensor([zlib.crc32(repr((name, getattr(options, "rootRank", 0), agreed)).encode())])

        def checked(outputs, inputs):
            headers = header.new_empty(self._size, 1)
            self._lists.wait(self._lists.all_gather(headers, header))
            if (headers != header).any():
                raise RuntimeError(f"another rank did not launch {name}{agreed}")
            run(outputs, inputs)

        work = self._launch(checked, outputs, inputs)
        return work if options.asyncOp else work.wait()

    def _in_place(self, name, tensors, options):
        def run(tensors, _):
            getattr(self._gloo, name)(tensors, options).wait()

        return self._collective(name, tensors, [], run, options, tensors[0].nbytes)

    def _two_sided(self, name, outputs, inputs, options, *agreed):
        def run(outputs, inputs):
            getattr(self._gloo, name)(outputs, inputs, options).wait()

        return self._collective(name, outputs, inputs, run, options, *agreed)

    def allreduce(self, tensors, options):
        return self._in_place("allreduce", tensors, options)

    def reduce(self, tensors, options):
        return self._in_place("reduce", tensors, options)

    def broadcast(self, tensors, options):
        return self._in_place("broadcast", tensors, options)

    def gather(self, outputs, inputs, options):
        return self._two_sided("gather", outputs, inputs, options, inputs[0].nbytes)

    def scatter(self, outputs, inputs, options):
        return self._two_sided("scatter", outputs, inputs, options, outputs[0].nbytes)

    def barrier(self, options):
        return self._collective("barrier", [], [], lambda *_: None, options)

    def _allgather_base(self, output, mine, options):
        def run(output, mine):
            self._lists.wait(self._lists.all_gather(output.view(self._size, -1), mine))

        return self._collective("all_gather", output, mine, run, options, mine.nbytes)

    def allgather(self, outputs, inputs, options):
        def run(outputs, inputs):
            self._lists.wait(self._lists.all_gather_list(outputs[0], inputs[0]))

        return self._collective("all_gather", outputs, inputs, run, options, [t.nbytes for t in outputs[0]])

    def alltoall(self, outputs, inputs, options):
        def run(outputs, inputs):
            self._lists.wait(self._lists.all_to_all_list(outputs, inputs))

        return self._collective("all_to_all", outputs, inputs, run, options)

    def alltoall_base(self, output, sent, output_splits, input_splits, options):
        assert not output.numel() or output.data_ptr() != sent.data_ptr(), "NCCL's all-to-all is not in place"

        def run(output, sent):
            call_native(self._gloo, "alltoall_base", output, sent, output_splits, input_splits).wait()

        return self._collective("all_to_all", output, sent, run, options, 0 if input_splits else sent.nbytes)

    def reduce_scatter(self, outputs, inputs, options):
        def run(outputs, inputs):
            self._lists.exact_reduce_scatter(outputs[0], inputs[0], options.reduceOp)

        return self._collective("reduce_scatter", outputs, inputs, run, options)

    def _reduce_scatter_base(self, output, whole, options):
        return self.reduce_scatter([output], [list(whole.view(self._size, len(output)))], options)

    def send(self, tensors, peer, tag):
        return self._messages([("send", peer, tensors[0])])

    def recv(self, tensors, peer, tag):
        return self._messages([("recv", peer, tensors[0])])

    def _messages(self, messages):
        if self._group is not None:
            self._group += messages
            return None

        def run(received, sent):
            sides = {"recv": iter(received), "send": iter(sent)}
            for work in [
                getattr(self._gloo, name)([next(sides[name])], peer, 0) for name, peer, _ in messages
            ]:
                work.wait()

        return self._launch(
            run, *([t for name, _, t in messages if name == side] for side in ("recv", "send"))
        )

    def _start_coalescing(self):
        self._group = []

    def _end_coalescing(self):
        messages, self._group = self._group, None
        return self._messages(messages)

    def shutdown(self):
        self._queue.shutdown()
