"""What a launch turns off, and that it says so in one line."""

import pytest

from megatron_det.rules.job import Job
from megatron_det.runtime import switches

FAST = {"cuda_graph_impl": "local", "delay_wgrad_compute": True, "nccl_ub": True}
FUSED = {"cross_entropy_loss_fusion": True, "tp_comm_overlap": True}


@pytest.mark.parametrize(
    ("settings", "gpu", "off"),
    [
        ({"reference_layout": "current"}, True, set()),
        ({"reference_layout": "dp=4"}, True, set()),
        ({"reference_layout": "dp=8"}, True, {"cuda_graph_impl", "delay_wgrad_compute"}),
        ({"reference_layout": "dp=4,tp=2"}, True, {"cuda_graph_impl", "delay_wgrad_compute"}),
        ({"reference_layout": "current", "trace_steps": "1"}, True, {"cuda_graph_impl"}),
        ({"reference_layout": "current"}, False, {"cuda_graph_impl", "nccl_ub"}),
    ],
)
def test_a_job_keeps_its_fast_features_and_a_replay_does_without(settings, gpu, off, capsys):
    job = Job.of(FAST | settings | {"layout_invariant": True, "world_size": 4, "global_batch_size": 8})
    assert switches.before_validation(job, gpu=gpu).keys() == off
    assert len(capsys.readouterr().err.splitlines()) == len(off)


def test_a_recipes_fusions_are_turned_off_and_the_users_are_left_to_be_refused(capsys):
    job = Job.of(FUSED | {"deterministic_mode": True})
    assert switches.of_a_recipe(job, ["recipe.py"]) == dict.fromkeys(FUSED, False)
    (line,) = capsys.readouterr().err.splitlines()
    assert all(name in line for name in FUSED)
    assert switches.of_a_recipe(job, ["model.tp_comm_overlap=true"]) == {"cross_entropy_loss_fusion": False}
    assert not switches.of_a_recipe(Job.of(FUSED), ["recipe.py"])
