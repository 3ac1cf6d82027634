"""One process's time and peak memory for a step of an MoE job, as the reference layout's DP size grows.

python scripts/bench_replay.py [DP ...]
"""

import resource
import sys
import time

from megatron_det.testing import run_on_ranks
from megatron_det.trainer.arguments import parse_arguments

MODEL = (
    "--num-layers 2 --hidden-size 256 --num-attention-heads 4 --seq-length 32 --micro-batch-size 1 --num-experts 4 "
    "--moe-token-dispatcher-type alltoall --disable-bias-linear --sequence-parallel"
)


def measure(dp: int) -> tuple[float, float]:
    """The CPU seconds of the second step, and how far the process's peak has risen since its imports, in MiB."""
    from megatron_det.trainer.trainer import Trainer

    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    flags = f"{MODEL} --global-batch-size {dp} --reference-layout dp={dp},tp=2,ep=2"
    trainer = Trainer(parse_arguments(flags.split()))
    trainer.step()
    start = time.process_time()
    trainer.step()
    seconds = time.process_time() - start
    trainer.close()
    return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    print("DP   s a step  s a microbatch  peak MiB")
    for size in map(int, sys.argv[1:] or (2, 20, 200)):
        ((took, peak),) = run_on_ranks(measure, 1, size, timeout=3600)
        print(f"{size:<4} {took:<9.2f} {took / size:<15.3f} {peak:.0f}", flush=True)
