"""`aux-state` sees what `state` leaves out, and both follow a model and an optimizer that change."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn

from megatron_det import Recorder
from megatron_det.compat.megatron import optimizers
from megatron_det.numerics.digest import MASK, digest, digest_stacked
from megatron_det.testing import run_on_ranks
from tests.unit_tests.determinism.records.reference import state_digest
from tests.unit_tests.determinism.records.test_state import flip
from tests.unit_tests.determinism.trainer import runs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@dataclasses.dataclass
class Window:
    values: torch.Tensor
    names: set


class Stateful(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("small", torch.tensor([1.0, 2.0]))
        self.register_buffer("twin", torch.tensor([3.0, 4.0]))
        self.register_buffer("large", torch.ones(5000))
        self.register_buffer("cache", torch.ones(2), persistent=False)
        self.extra = {"calls": 1, "zero": 0.0, "history": [Window(torch.ones(3), {"a", "b"})]}
        self.extra["cycle"] = self.extra

    def get_extra_state(self):
        return self.extra


class Job:
    def __init__(self, device="cpu", **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(Stateful()).to(device)
        self.layer, self.device = self.model[0], device
        self.outside = nn.Parameter(torch.ones(1, device=device))
        self.optimizer = torch.optim.Adam([*self.model.parameters(), self.outside], **options)
        self.scaler = torch.amp.GradScaler(device)

    def step(self):
        loss = self.model(torch.ones(2, device=self.device)).sum() * self.outside
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def counter(self, leaf):
        return self.optimizer.state[getattr(self.layer, leaf)]["step"]


def swap(job):
    job.layer.small, job.layer.twin = job.layer.twin, job.layer.small


CHANGES = {
    "small buffer": lambda job: flip(job.layer.small, 1),
    "large buffer": lambda job: flip(job.layer.large, 4999),
    "swapped buffers": swap,
    "new buffer": lambda job: job.model.register_buffer("late", torch.ones(1)),
    "extra number": lambda job: job.layer.extra.update(calls=2),
    "extra sign": lambda job: job.layer.extra.update(zero=-0.0),
    "extra tensor": lambda job: flip(job.layer.extra["history"][0].values, 2),
    "extra set": lambda job: job.layer.extra["history"][0].names.add("c"),
    "every counter": lambda job: [state["step"].add_(1) for state in job.optimizer.state.values()],
    "weight's counter": lambda job: job.counter("weight").zero_(),
    "bias's counter": lambda job: job.counter("bias").zero_(),
    "loss scale": lambda job: job.scaler.update(4.0),
    "growth tracker": lambda job: job.scaler._growth_tracker.add_(1),
    "parameter outside the model": lambda job: flip(job.outside.data, 0),
}


def line_after(folder, change, **options):
    job = Job(**options)
    with Recorder(folder, job.model, job.optimizer, grad_scaler=job.scaler) as recorder:
        job.step()
        change(job)
        return recorder.step(1)


@pytest.mark.parametrize("device", DEVICES)
def test_each_change_has_its_own_aux_state_and_leaves_state_alone(tmp_path, device):
    options = {"device": device, "fused": device == "cuda"}
    plain = line_after(tmp_path / "plain", lambda job: None, **options)
    lines = {name: line_after(tmp_path / name, change, **options) for name, change in CHANGES.items()}
    assert [name for name, line in lines.items() if line["aux-state"] == plain["aux-state"]] == []
    assert len({line["aux-state"] for line in lines.values()}) == len(lines)
    assert {line["state"] for line in lines.values()} == {plain["state"]}
    assert line_after(tmp_path / "cache", lambda job: flip(job.layer.cache, 0), **options) == plain


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_tensors_read_together_have_their_own_digests(device, dtype):
    for shape in [(), (3, 5), (2048,)]:
        tensors = [(torch.randn(shape) * 1e3).to(device, dtype) for _ in range(3)]
        assert [each & MASK for each in digest_stacked(tensors).tolist()] == list(map(digest, tensors))


def grow(model, optimizers):
    model.append(nn.Linear(2, 2))
    optimizers[0].add_param_group({"params": model[-1].parameters()})


def resize(model, optimizers):
    model[1].weight.data, model[1].bias.data = torch.ones(3, 2), torch.ones(3)


def start_again(model, optimizers):
    return torch.optim.Adam(model.parameters())


MOVES = {
    "a new layer": grow,
    "a replaced layer": lambda model, _: model.__setitem__(1, nn.Linear(2, 2)),
    "a replaced parameter": lambda model, _: setattr(model[1], "bias", nn.Parameter(torch.ones(2))),
    "a removed layer": lambda model, _: model.__delitem__(1),
    "a resized parameter": resize,
    "a new parameter group": lambda model, all_: all_[0].add_param_group({"params": model[1].parameters()}),
    "one more optimizer": lambda model, all_: all_.append(torch.optim.Adam(model[1].parameters())),
    "another optimizer": start_again,
}


def whole_state(model, optimizers):
    tensors = {f"{name}/param": parameter for name, parameter in model.named_parameters()}
    for name, parameter in model.named_parameters():
        for optimizer in optimizers:
            state = optimizer.state.get(parameter, {})
            tensors |= {f"{name}/{role}": value for role, value in state.items() if role != "step"}
    return state_digest(tensors)


@pytest.mark.parametrize("trace", [False, True])
@pytest.mark.parametrize("move", MOVES)
def test_the_digest_follows_the_model_and_the_optimizer(tmp_path, move, trace):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizers = [torch.optim.Adam(model[0].parameters())]
    with Recorder(tmp_path, model, optimizers, trace) as recorder:
        for step in (1, 2, 3):
            if step == 2 and (successor := MOVES[move](model, optimizers)):
                optimizers = [successor]
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter.grad = torch.ones_like(parameter)
            for optimizer in optimizers:
                optimizer.step()
            assert recorder.step(step)["state"] == whole_state(model, optimizers)


def test_a_lazy_module_is_read_once_it_has_parameters(tmp_path):
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    with Recorder(tmp_path, model) as recorder:
        recorder.step(1)
        model(torch.ones(2, 3))
        assert recorder.step(2)["state"] == whole_state(model, [])


def _one_rank_changes(folder):
    rank, lines = dist.get_rank(), []
    for odd in (None, 0, 1, 2):
        job = Job()
        model = nn.parallel.DistributedDataParallel(job.model)
        with Recorder(folder / str(odd), model) as recorder:
            if rank == odd:
                flip(job.layer.small, 0)
            lines.append(recorder.step(1))
    with Recorder(folder / "grown", model := Job().model) as recorder:
        if rank == 1:
            model.append(nn.Linear(1, 1))
        grown = recorder.step(1)
    return lines, grown, _megatron_lines(folder)


def count_once_more(optimizer):
    for holder in (*optimizer.state.values(), *optimizer.param_groups):
        if "step" in holder:
            holder["step"] += 1


def _megatron_lines(folder):
    """One line for the state after a step, and one after each further change."""
    from megatron.core.optimizer.grad_scaler import DynamicGradScaler

    from megatron_det.trainer.trainer import Trainer

    trainer = Trainer(runs.arguments(f"--num-layers 1 --bf16 {runs.SHARDED}"))
    trainer.step()
    (part,) = optimizers.parts(trainer.optimizer)
    scaler = part.grad_scaler = DynamicGradScaler(8.0, 1.0, 2.0, 0.5, 100, 2)
    changes = [
        lambda: None,
        lambda: scaler.update(False),
        lambda: scaler.update(True),
        lambda: scaler.scale.mul_(2),
        lambda: count_once_more(part.optimizer),
    ]
    lines = []
    with Recorder(folder / "megatron", trainer.model, trainer.optimizer) as recorder:
        for step, change in enumerate(changes):
            change()
            lines.append(recorder.step(step))
    trainer.close()
    return lines


def test_replicas_count_once_and_one_rank_that_differs_is_seen(tmp_path):
    with Recorder(tmp_path / "alone", Job().model) as recorder:
        alone = recorder.step(1)
    lines, grown, megatron = run_on_ranks(_one_rank_changes, 3, tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})[0]
    assert lines[0] == alone
    assert len({line["aux-state"] for line in lines}) == 4
    assert grown["state"] != alone["state"]
    assert [len({line[name] for line in megatron}) for name in ("state", "aux-state")] == [1, 5]
