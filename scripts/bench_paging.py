"""What a replay needs on its device under --unified-memory, against one rank of its job. It runs on a CPU.

python scripts/bench_paging.py

Each operator touches the pages of its tensors. A device that is full gives up the page that was touched longest ago.
"""

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_det.compat.patches import Patches
from megatron_det.invariance.hooks.threads import Threads
from megatron_det.numerics import fixed_point
from megatron_det.testing import run_on_ranks
from megatron_det.trainer.arguments import parse_arguments

MODEL = (
    "--num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 128 --micro-batch-size 1 --bf16 "
    "--global-batch-size 4 --num-experts 4 --moe-token-dispatcher-type alltoall --disable-bias-linear "
    "--sequence-parallel --use-distributed-optimizer --reference-layout dp=2,tp=2,ep=2"
)
JOB = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --expert-model-parallel-size 2"
PAGE, ROOM = 2**14, 1.5
Page = tuple[int, int]


class Device:
    """`moved` counts the bytes that come back from the host. A "turn" is a shard's work between two collectives."""

    def __init__(self, room: float) -> None:
        self.room, self.live, self.peak, self.resident, self.moved = room, 0, 0, 0, 0
        self.largest_turn = 0
        self.turn: dict[Page, int] = {}
        self._storages: dict[int, dict[Page, int]] = {}
        self._pages: collections.OrderedDict[Page, int] = collections.OrderedDict()
        self._freed: list[int] = []

    def touch(self, tensor: torch.Tensor) -> None:
        while self._freed:
            for page, size in self._storages.pop(self._freed.pop()).items():
                self.live -= size
                self.resident -= self._pages.pop(page, 0)
        storage = tensor.untyped_storage()
        if id(storage) not in self._storages:
            weakref.finalize(storage, self._freed.append, id(storage))
        known = self._storages.setdefault(id(storage), {})
        first = tensor.data_ptr() - storage.data_ptr()
        span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        for number in range(first // PAGE, (first + span * tensor.element_size()) // PAGE + 1):
            page, size = (id(storage), number), min(PAGE, storage.nbytes() - number * PAGE)
            if page not in self._pages:
                self.moved += size * (page in known)
                self.live += size * (page not in known)
                self.resident += size
            self._pages[page] = known[page] = self.turn[page] = size
            self._pages.move_to_end(page)
            while self.resident > self.room:
                self.resident -= self._pages.popitem(last=False)[1]
        self.peak = max(self.peak, self.live)


class Touching(TorchDispatchMode):
    def __init__(self, device: Device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for each in () if func.is_view else tree_leaves((args, kwargs, result)):
            if isinstance(each, torch.Tensor) and each.numel():
                self._device.touch(each)
        return result


def measure(flags: str, room: float) -> tuple[int, int, int]:
    """In the second step: the peak of all tensors' bytes, the most that a turn touches, and the bytes moved."""
    from megatron_det.trainer.trainer import Trainer

    device, patches = Device(room), Patches()

    def touching(work: Callable[..., Any], *args: Any) -> Any:
        device.turn.clear()
        with Touching(device):
            return work(*args)

    @patches.around(Threads, "run")
    def run(original: Any, threads: Threads, work: Any, *args: Any) -> Any:
        def whole(index: int) -> Any:
            result = touching(work, index)
            end_turn()
            return result

        return original(threads, whole, *args)

    @patches.around(Threads, "meet")
    def meet(original: Any, *args: Any) -> Any:
        end_turn()
        result = original(*args)
        device.turn.clear()
        return result

    def end_turn() -> None:
        device.largest_turn = max(device.largest_turn, sum(device.turn.values()))

    patches.set(
        fixed_point, "accumulate_with_numpy", fixed_point.accumulate_with_torch
    )  # NumPy's loops are not seen
    trainer = Trainer(parse_arguments(f"{MODEL} {flags}".split()))
    touching(trainer.step)
    device.peak = device.moved = device.largest_turn = 0
    touching(trainer.step)
    trainer.close()
    return device.peak, device.largest_turn, device.moved


if __name__ == "__main__":
    run_on = functools.partial(run_on_ranks, measure, timeout=3600)
    rank = max(peak for peak, _, _ in run_on(8, JOB, float("inf")))
    ((peak, turn, moved),) = run_on(1, "", ROOM * rank)
    print(f"The job's fullest rank holds {rank / 2**20:.1f} MiB. As multiples of that, one process")
    print(f"  holds in all                 {peak / rank:.2f}")
    print(f"  touches in one shard's turn  {turn / rank:.2f}")
    print(f"  moves in a step, with {ROOM}    {moved / rank:.1f}")
