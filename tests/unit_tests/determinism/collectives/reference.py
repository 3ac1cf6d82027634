"""The specified order, written from the specification, and helpers that the tests share."""

import numpy as np
import torch

from megatron_det.collectives.settings import Settings
from megatron_det.runtime.placement import SHARE_VARIABLE

#: The environment for real NCCL on more ranks than there are GPUs.
OVER_NCCL = {SHARE_VARIABLE: "1"}


def operands(ranks, count, dtype=torch.float32, seed=0):
    """One row for each rank. Large terms cancel, so the order shows even after rounding to 16 bits."""
    generator = np.random.default_rng(seed)
    small = generator.standard_normal((ranks, count)) * 10.0 ** generator.integers(-3, 1, (ranks, count))
    large = generator.choice([-8000.0, 0.0, 8000.0], (ranks, count))
    return torch.from_numpy(np.where(large == 0, small, large)).to(dtype)


def expected_sum(rows, average=False):
    level = list((rows if rows.dtype == torch.float64 else rows.float()).cpu().numpy())
    with np.errstate(all="ignore"):
        while len(level) > 1:
            level = [
                level[i] + level[i + 1] if i + 1 < len(level) else level[i] for i in range(0, len(level), 2)
            ]
        total = level[0] / level[0].dtype.type(len(rows)) if average else level[0]
    return torch.from_numpy(total.copy()).to(rows.dtype)


def raw(tensor):
    return tensor.detach().cpu().contiguous().flatten().clone().view(torch.uint8).numpy().tobytes()


def tune(group, *, scratch=64 << 20, gather=1 << 20, check=False):
    """Choose the chunk size and the algorithm, so that small messages take the paths of large ones."""
    group.communicator.settings = Settings(scratch, check)
    if not group.communicator.alone:
        group.communicator.transport.gather_bytes = gather


def run_each(scenarios):
    """Run functions in turn on one set of ranks, which is cheaper than a launch for each."""
    return {scenario.__name__: scenario() for scenario in scenarios}


def by_scenario(results):
    """From each rank's `run_each`, each scenario's results in rank order."""
    return {name: [result[name] for result in results] for name in results[0]}


def error_of(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""
