"""What one process holds on its device as it replays a job, against the job's fullest rank. It counts on a CPU."""

import functools
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from megatron_det.testing import run_on_ranks
from tests.unit_tests.determinism.offloading import accounting

MODEL = (
    "--num-layers 4 --hidden-size 128 --num-attention-heads 8 --seq-length 128 --vocab-size 2048 --bf16 "
    "--micro-batch-size 1 --disable-bias-linear --use-distributed-optimizer"
)
MOE = "--num-experts 8 --moe-token-dispatcher-type alltoall"
JOBS = {
    "TP, PP, DP and EP 2": (
        f"{MOE} --global-batch-size 4 --sequence-parallel --reference-layout dp=2,tp=2,ep=2",
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --expert-model-parallel-size 2",
    ),
    "TP=8": (
        "--global-batch-size 1 --sequence-parallel --reference-layout dp=1,tp=8",
        "--tensor-model-parallel-size 8",
    ),
    "EP=8": (f"{MOE} --global-batch-size 8 --reference-layout dp=8,ep=8", "--expert-model-parallel-size 8"),
}

if __name__ == "__main__":
    count = functools.partial(run_on_ranks, accounting.count, timeout=3600)
    for name, (flags, sizes) in JOBS.items():
        rank = max(each.peak for each in count(8, f"{MODEL} {flags} {sizes}"))
        (plain,), (offloaded,) = (count(1, f"{MODEL} {flags} {more}") for more in ("", "--offload-to-host"))
        print(
            f"{name}: a rank holds {rank / 2**20:.1f} MiB. One process holds {plain.peak / rank:.2f} times "
            f"that. With the flag it holds {offloaded.peak / rank:.2f}, and moves {offloaded.moved / rank:.0f}."
        )
