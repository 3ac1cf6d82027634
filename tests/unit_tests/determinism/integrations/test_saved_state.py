"""What a script saves loads, and resumes exactly, on torch's own Adam."""

import pytest

from megatron_det.testing import run_on_ranks

from ..trainer.runs import SHARDED, steps
from .test_examples import _attached, needs_training

OVERFLOWING = "--fp16 --initial-loss-scale 1048576 --hysteresis 1"  # steps 1 and 2 do, and step 4 does not
FSDP = f"--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads_params --ckpt-format fsdp_dtensor {SHARDED}"
EXPERTS = "--num-experts 2 --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall --disable-bias-linear"
RESUMES = {
    "no update yet": (1, OVERFLOWING),
    "empty FSDP shards": (2, f"{FSDP} {EXPERTS}"),
    "sniff test": (1, "--gpu-sniff-test-interval 3 --hidden-dropout 0.1"),
}


def _script(flags):
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
    from megatron.training import gpu_sniff_test

    MockGPTLowLevelDataset.size = 30
    gpu_sniff_test.STANDARD_GEMM_SHAPES[:], gpu_sniff_test.MSG_SIZES[:] = [(8, 8, 8)], [64]
    return _attached(f"--deterministic-mode --num-layers 1 --global-batch-size 4 --train-iters 4 {flags}")


@needs_training
@pytest.mark.parametrize("name", RESUMES)
def test_a_resume_is_exact(tmp_path, name):
    ranks, flags = RESUMES[name]
    saving = f"--save {tmp_path}/saves --save-interval 2 --exit-interval 2"
    for run, more in (("straight", ""), ("resumed", saving), ("resumed", f"--load {tmp_path}/saves")):
        run_on_ranks(_script, ranks, f"{flags} --run-dir {tmp_path / run} {more}", backend=None, timeout=60)
    straight = steps(tmp_path / "straight")
    assert steps(tmp_path / "resumed") == straight
    states = [line["state"] for line in straight]
    assert (states[0] == states[1]) == (name == "no update yet") and states[1] != states[3]
