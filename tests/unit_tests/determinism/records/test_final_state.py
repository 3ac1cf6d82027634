"""A verdict covers the modules that no optimizer updates, and the state after the last step."""

import copy
import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from megatron_det import Recorder
from megatron_det.testing import run_on_ranks

from ..integrations.test_programs import program, run


def averaged(model, value):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(value))
    return lambda: average.update_parameters(model)


def copied(model, value):
    average = copy.deepcopy(model)
    return lambda: average.weight.data.lerp_(model.weight.data, value)


def by_hand(model, value):
    model.weight.data[0, 0] += value


def replaced(model, value):
    model.bias = nn.Parameter(model.bias.detach() + value)


def made_last(model, value):
    copy.deepcopy(model).weight.data.mul_(value)


def train(folder, value, before=None, during=None, after=None):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    update = before and before(model, value)
    unused = nn.Linear(4, 4)
    nn.init.constant_(unused.weight, value)
    with Recorder(folder, model, optimizer) as recorder:
        for step in range(1, 6):
            model(torch.ones(4)).square().sum().backward()
            optimizer.step()
            nn.init.constant_(nn.Linear(2, 2).weight, value)  # gone before the step ends
            recorder.step(step)
            if during and step in (1, 4):
                update = during(model, value) if step == 1 else None
            update and update()
        after and after(model, value)


@pytest.mark.parametrize(
    ("change", "metric"),
    [
        ({}, None),
        ({"before": averaged}, "other-modules"),
        ({"before": copied}, "other-modules"),
        ({"during": averaged}, "other-modules"),
        ({"during": copied}, "other-modules"),
        ({"after": made_last}, "other-modules"),
        ({"after": replaced}, "other-modules"),
        ({"after": by_hand}, "final-state"),
    ],
)
def test_what_no_step_holds_is_compared(tmp_path, command, change, metric):
    for name, value in (("a", 0.5), ("b", 0.5), ("c", 0.25)):
        train(tmp_path / name, value, **change)
    assert command("diff", tmp_path / "a", tmp_path / "b")[0] == 0
    status, text = command("diff", tmp_path / "a", tmp_path / "c", "--json", "--html", tmp_path / "page.html")
    first = json.JSONDecoder().raw_decode(text)[0]["first_difference"]
    assert (status, first and (first["step"], first["metric"])) == ((1, (5, metric)) if metric else (0, None))


def test_a_record_without_final_digests_compares_on_its_steps(tmp_path, command):
    for name, value in (("old", 0.5), ("new", 0.25)):
        train(tmp_path / name, value, after=by_hand)
    header = json.loads((tmp_path / "old/run.json").read_text())
    del header["launches"][0]["final"]
    (tmp_path / "old/run.json").write_text(json.dumps(header))
    status, text = command("diff", tmp_path / "old", tmp_path / "new")
    assert status == 0 and "Not compared: the state when training ended" in text


PROGRAM = """
def main(decay, nudge):
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    optimizer = torch.optim.Adam(model.parameters())
    average = torch.optim.swa_utils.AveragedModel(model.module, avg_fn=lambda a, b, _: a.lerp(b, decay))
    for _ in range(3):
        train(model, optimizer)
        average.update_parameters(model.module)
    model.module.weight.data[0, 0] += nudge * dist.get_rank()
    dist.destroy_process_group()
main(*map(float, sys.argv[1:]))
"""


@pytest.mark.parametrize("flags", [["--trace"], ["--check-replicas", 1]], ids=["alone", "together"])
def test_a_program_is_covered_to_its_end_on_every_rank(tmp_path, command, flags):
    script = program(tmp_path, PROGRAM)
    runs = {"a": (0.5, 0), "b": (0.5, 0), "other-modules": (0.25, 0), "final-state": (0.5, 1)}
    for name, values in runs.items():
        run(2, script, *values, *flags, "--run-dir", tmp_path / name)
    assert command("diff", tmp_path / "a", tmp_path / "b")[0] == 0
    for name in list(runs)[2:]:
        status, text = command("diff", tmp_path / "a", tmp_path / name)
        assert status == 1 and f"first at step 3 in {name}" in text


def _destroying_its_groups(folder, nudge):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    with Recorder(folder, model) as recorder:
        recorder.step(1)
        model.weight.data += nudge * dist.get_rank()
        dist.destroy_process_group()


def test_the_end_is_covered_where_the_groups_are_destroyed_before_it(tmp_path, command):
    for name, nudge in (("a", 0), ("b", 1)):
        run_on_ranks(_destroying_its_groups, 2, tmp_path / name, nudge)
    assert "first at step 1 in final-state" in command("diff", tmp_path / "a", tmp_path / "b")[1]
