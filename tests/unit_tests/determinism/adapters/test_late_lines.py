"""The record's path on a GPU, under megatron.training's own loop, logging, evaluations and exit on a signal."""

import os
import signal

import pytest
import torch.distributed as dist

from megatron_det.records.run import load_run
from megatron_det.testing import run_on_ranks

from ..integrations.test_examples import SCRIPT
from ..invariance.scripts import _script
from ..trainer.runs import steps

pytestmark = [pytest.mark.needs("megatron.training"), pytest.mark.only_in("newest")]

FLAGS = (
    "--deterministic-mode --num-layers 2 --global-batch-size 4 --train-iters 9 --eval-interval 2 --eval-iters 1 "
    "--num-experts 4 --disable-bias-linear --moe-router-enable-expert-bias --moe-router-score-function sigmoid "
    "--moe-aux-loss-coeff 0.01 --bf16 --use-distributed-optimizer --exit-signal-handler"
)


def _until_sigterm(flags, is_on_a_device):
    """Returns the counts from the start of step 3 to that of step 4."""
    from megatron.training import training

    from megatron_det.bench.counted_device import CountedDevice

    device, counts = CountedDevice(), []

    @device.around(training, "train_step")
    def counting(train_step, *args, **kwargs):
        counts.append((device.counts.kernels, device.counts.host_waits))
        if len(counts) == 4 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return train_step(*args, **kwargs)

    if is_on_a_device:
        device.__enter__()
    _script(flags, {}, SCRIPT)
    return [after - before for before, after in zip(*counts[2:], strict=True)]


def test_it_adds_no_wait_and_a_signal_loses_no_line(tmp_path):
    def launch(flags, is_on_a_device=True):
        return run_on_ranks(_until_sigterm, 2, f"{FLAGS} {flags}", is_on_a_device, backend=None)

    launch(f"--run-dir {tmp_path}/host", False)
    for (kernels, waits), without in zip(launch(f"--run-dir {tmp_path}/device"), launch(""), strict=True):
        print(kernels, waits, without)
        assert waits == without[1] > 0 and 0 < kernels - without[0] <= 20
    lines = steps(tmp_path / "device")
    assert lines == steps(tmp_path / "host") and load_run(tmp_path / "device").finished
    assert len({line["state"] for line in lines}) == 4 and "validation lm loss" in lines[3]
