"""What one process holds on its device as it replays a job, against the job's fullest rank. It counts on a CPU."""

import functools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from megatron_det.testing import run_on_ranks
from tests.unit_tests.determinism.offloading import accounting

MODEL = (
    "--num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 128 --micro-batch-size 1 --bf16 "
    "--global-batch-size 4 --num-experts 4 --moe-token-dispatcher-type alltoall --disable-bias-linear "
    "--sequence-parallel --use-distributed-optimizer --reference-layout dp=2,tp=2,ep=2"
)
JOB = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --expert-model-parallel-size 2"

if __name__ == "__main__":
    count = functools.partial(run_on_ranks, accounting.count, timeout=3600)
    rank = max(each.peak for each in count(8, f"{MODEL} {JOB}"))
    print(f"The job's fullest rank holds {rank / 2**20:.1f} MiB. As multiples of that, one process")
    for flag in ("", "--offload-to-host"):
        (found,) = count(1, f"{MODEL} {flag}")
        print(
            f"  {flag or 'by default':18} holds {found.peak / rank:.2f}, and moves {found.moved / rank:.1f} in a step"
        )
