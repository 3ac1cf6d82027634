"""Sketches add up over shards, measure distances, and need no more memory for more activations."""

import pytest
import torch
from torch import nn

from megatron_det.compat.patches import Patches
from megatron_det.rounding import events, sketches
from megatron_det.rounding.order import Order
from megatron_det.rounding.probe import Probe
from megatron_det.rounding.routing import _without_ties
from megatron_det.rounding.sketches import part_of, sketch, span
from megatron_det.rounding.state import counterparts

pytestmark = pytest.mark.only_in("te")


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def whole(matrix):
    return sketch(matrix, span(0, len(matrix)), span(0, matrix.shape[1]))


def test_shards_add_up_only_in_their_own_places():
    matrix, rows = normal(30, 24), torch.randperm(30).chunk(3)
    for sections, is_right in (([4, 4], True), ([8], False)):
        parts = [
            sketch(matrix[its][:, part_of([4, 4], rank, 3)], its, part_of(sections, rank, 3))
            for its in rows
            for rank in range(3)
        ]
        assert torch.allclose(sum(parts), whole(matrix), rtol=0, atol=1e-10) == is_right


@pytest.mark.parametrize("error", [normal(512, 64, seed=1), torch.ones(512, 64), torch.eye(512, 64)])
def test_sketches_are_about_as_far_apart_as_their_tensors(error):
    apart = (whole(normal(512, 64) + error) - whole(normal(512, 64)))[:-1].numpy()
    assert events.length(apart) == pytest.approx(float(error.norm()), rel=0.3)


def test_a_large_tensor_is_sketched_in_parts(monkeypatch):
    expected = whole(matrix := normal(100, 40))
    monkeypatch.setattr(sketches, "_ELEMENTS_AT_ONCE", 300)
    assert torch.allclose(whole(matrix), expected, rtol=0, atol=1e-10)


def test_ties_are_broken_by_the_least_step_and_nothing_else_moves():
    logits = torch.tensor([[1, 0.5, 1, 1], [4, 3, 2, 1]], dtype=torch.bfloat16)
    assert _without_ties(logits).tolist() == [[1, 0.5, 1 + 2**-7, 1 + 2**-6], [4, 3, 2, 1]]


def test_a_renamed_parameter_is_matched_in_its_own_layer_and_expert():
    first = {
        f"layers.{n}.experts.local.{e}.fc{f}.weight": [8, 8] for n in (1, 10) for e in (1, 2) for f in (1, 2)
    }
    own = {f"layers.10.experts.fc{f}.weight2": [8, 8] for f in (2, 1)} | {"new": [3]}
    assert list(counterparts(own, first).values()) == [
        f"layers.10.experts.local.2.fc{f}.weight" for f in (2, 1)
    ]


def peak_and_file(folder, layers, rows, *, is_probed=True):
    """The most bytes that tensors hold in one step, and the size of the probe's file."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(layers)))
    optimizer = torch.optim.SGD(model.parameters())
    with Patches() as patches, torch.profiler.profile(profile_memory=True) as profile:
        if is_probed:
            Probe(Order(steps=1, folder=str(folder), noise=1e-6), model, optimizer, {}).attach(patches)
        model(normal(rows, 64)).sum().backward()
        optimizer.step()
    changes = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    held = torch.tensor([each.nbytes() for each in sorted(changes, key=lambda each: each.start_ns())]).cumsum(
        0
    )
    return int(held.max()), is_probed and events.path_of(folder, 0).stat().st_size


def test_memory_grows_by_no_more_than_one_modules_activations(tmp_path):
    one = 4096 * 64 * 4
    extra = {}
    for layers in (3, 12):
        plain, _ = peak_and_file(tmp_path, layers, 4096, is_probed=False)
        peak, size = peak_and_file(tmp_path, layers, 4096)
        assert plain > layers * one
        extra[layers] = peak - plain
    assert 0 < extra[12] < extra[3] + one / 2 < 8 * one
    assert size == pytest.approx(peak_and_file(tmp_path, 12, 8)[1], rel=0.01)
