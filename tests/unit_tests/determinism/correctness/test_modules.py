"""Every model replays bit for bit on every layout, and agrees with one rank to rounding."""

import functools
import os

import pytest
import torch

from megatron_det.compat import stack
from megatron_det.determinism import check
from megatron_det.testing import RankError, run_on_ranks

from .rows import reference_key, run_alone, run_rows
from .table import MODELS, RANKS, ROWS


def devices_for(row):
    """Ranks can share a GPU over det_gloo. Native gloo cannot send CUDA tensors."""
    return 1 if row[2] == "fixed-order" else RANKS


CASES = [
    *(pytest.param(("cpu", row), id="-".join(row)) for row in ROWS if not MODELS[row[0]].packages),
    *(
        pytest.param(("gpu", row), id="-".join(["gpu", *row]), marks=pytest.mark.gpu(devices_for(row)))
        for row in ROWS
    ),
]


@pytest.fixture(scope="module")
def outcomes_on(request):
    """Runs, in one launch for each device, those rows that this session has selected and can run."""
    items = [item for item in request.session.items if item.path == request.path]
    selected = {item.callspec.params.get("outcomes") for item in items if hasattr(item, "callspec")}

    @functools.cache
    def launch(device):
        rows = [row for row in ROWS if (device, row) in selected and (device == "cpu" or can_run(row))]
        # The mode's variables must be set before Transformer Engine is imported.
        env = check(env=dict(os.environ)).defaults
        if device == "cpu" and stack.gpu_in_use():
            env = {**env, "CUDA_VISIBLE_DEVICES": ""}
        try:
            (references,) = run_on_ranks(run_alone, 1, sorted(set(map(reference_key, rows))), env=env)
            return run_on_ranks(run_rows, RANKS, rows, references, backend="native", env=env, timeout=560)
        except RankError as error:
            return error

    return launch


def can_run(row):
    return torch.cuda.device_count() >= devices_for(row) and not MODELS[row[0]].unmet_need()


@pytest.fixture
def outcomes(request, outcomes_on):
    device, row = request.param
    if device == "gpu" and (need := MODELS[row[0]].unmet_need()):
        pytest.skip(need)
    if isinstance(ranks := outcomes_on(device), RankError):
        pytest.fail(str(ranks), pytrace=False)
    found = [outcomes[row] for outcomes in ranks]
    if crashes := [f"rank {rank}: {each.crash}" for rank, each in enumerate(found) if each.crash]:
        pytest.fail("\n".join(crashes), pytrace=False)
    return row, found


every_case = pytest.mark.parametrize("outcomes", CASES, indirect=True)


@every_case
def test_losses_and_gradients_replay_with_and_without_stressors(outcomes):
    for rank, outcome in enumerate(outcomes[1]):
        assert outcome.mismatch is None, f"rank {rank}: {outcome.mismatch}"
        assert outcome.sees_a_change


@every_case
def test_losses_and_every_gradient_agree_with_one_rank(outcomes):
    row, found = outcomes
    assert any("losses" in outcome.errors for outcome in found)
    for outcome in found:
        assert outcome.errors
        assert not {
            name: error for name, error in outcome.errors.items() if not error <= MODELS[row[0]].tolerance
        }


@every_case
def test_only_native_collectives_make_a_native_sum(outcomes):
    row, found = outcomes
    sites = [site for outcome in found for site in outcome.native_sums]
    assert bool(sites) == (row[2] == "native"), sites
