"""A record names a guarantee only while the real model, groups and environment keep it."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import megatron_det
from megatron_det import determinism
from megatron_det.errors import DeterminismError, InputError
from megatron_det.guarantee import Guarantee
from megatron_det.records.run import load_run
from megatron_det.testing import run_on_ranks

from ..trainer import runs
from .test_examples import needs_training

MODE, COLLECTIVES, LAYOUT = Guarantee.MODE, Guarantee.COLLECTIVES, Guarantee.LAYOUT
_KEPT = []  # freeing torch's DDP frees its gloo group under the GIL, which can deadlock


def enable(guarantee):
    megatron_det.enable_deterministic_mode(guarantee.as_args())


def gpt(flags=""):
    from megatron_det.trainer.trainer import Trainer

    trainer = Trainer(runs.arguments(f"--num-layers 1 {flags}"))
    _KEPT.append(trainer)
    return trainer


def late(guarantee, flags=""):
    trainer = gpt(flags)
    enable(guarantee)
    return trainer.model, trainer.optimizer


def flagged_by_hand():
    model, optimizer = late(MODE)
    model[0].config.deterministic_mode = True
    return model, optimizer


def feature_switched_on():
    trainer = gpt("--deterministic-mode")
    trainer.config.cross_entropy_loss_fusion = True
    return trainer.model, trainer.optimizer


def ddp(backend):
    enable(COLLECTIVES)
    megatron_det.register_backends()
    _KEPT.append(
        nn.parallel.DistributedDataParallel(nn.Linear(1, 1), process_group=dist.new_group(backend=backend))
    )
    return _KEPT[-1], None


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    enable(COLLECTIVES)
    return fully_shard(nn.Linear(3, 3), mesh=init_device_mesh("cpu", (3,))), None


def bare(guarantee=MODE, then=lambda: None):
    enable(guarantee)
    then()
    return nn.Linear(1, 1), None


def on_rank_two(change):
    return lambda: dist.get_rank() == 2 and change()


def tree():
    os.environ["NCCL_ALGO"] = "Tree"


# What builds the job, what happens after step 1, and what the refusal names.
CASES = {
    "sound": (lambda: ddp("det_gloo"), None, None),
    "Tree does not matter": (lambda: ddp("det_gloo"), lambda: os.environ.update(NCCL_ALGO="Ring,Tree"), None),
    "no claim": (lambda: (gpt().model, None), tree, None),
    "no group in the model": (lambda: bare(COLLECTIVES), None, "default process group is on gloo"),
    "model first": (lambda: late(MODE), None, "GPTModel was built with deterministic_mode=False"),
    "flag set by hand": (
        flagged_by_hand,
        None,
        "VocabParallelEmbedding was built with deterministic_mode=False",
    ),
    "feature": (feature_switched_on, None, "cross_entropy_loss_fusion"),
    "Megatron's DDP": (lambda: late(COLLECTIVES, "--deterministic-mode"), None, "DistributedDataParallel"),
    "torch's DDP": (lambda: ddp("gloo"), None, "DistributedDataParallel.process_group is on gloo"),
    "per device": (lambda: ddp("cpu:gloo,cuda:gloo"), None, "is on cpu:gloo,cuda:gloo"),
    "FSDP2": (fsdp, None, "device mesh of weight is on gloo"),
    "not attached": (lambda: late(LAYOUT, "--deterministic-collectives"), None, "LayoutInvariance.attach"),
    "variable": (lambda: bare(then=on_rank_two(tree)), None, "NCCL_ALGO=Tree"),
    "one rank's guarantee": (
        lambda: bare(then=on_rank_two(lambda: torch.use_deterministic_algorithms(False))),
        None,
        "none on rank 2",
    ),
    "variable later": (bare, on_rank_two(tree), "NCCL_ALGO=Tree"),
    "variable removed": (bare, lambda: os.environ.pop("OMP_NUM_THREADS"), "OMP_NUM_THREADS"),
    "switched off": (bare, lambda: torch.use_deterministic_algorithms(False), "use_deterministic_algorithms"),
    "warn only": (bare, lambda: torch.use_deterministic_algorithms(True, warn_only=True), "warn_only"),
    "weakened": (lambda: ddp("det_gloo"), lambda: enable(MODE), "now --deterministic-mode"),
    "benchmark": (bare, lambda: setattr(torch.backends.cudnn, "benchmark", True), "cudnn.benchmark"),
    "threads": (bare, lambda: torch.set_num_threads(torch.get_num_threads() + 1), "set_num_threads"),
}


def _outcome(folder, build, then):
    torch.backends.cudnn.benchmark = False
    with mock.patch.dict(os.environ), mock.patch.object(determinism, "_enabled", Guarantee.NONE):
        model, optimizer = build()
        try:
            with megatron_det.Recorder(folder, model, optimizer) as recorder:
                recorder.step(1)
                if then:
                    then()
                recorder.step(2)
        except DeterminismError as error:
            return str(error)
        finally:
            while _KEPT and hasattr(_KEPT[-1], "close"):
                _KEPT.pop().close()


def _outcomes(folder):
    # No fixed-order group may exist yet for the first of these.
    names = sorted(CASES, key=lambda name: name != "no group in the model")
    return {name: _outcome(folder / name, *CASES[name][:2]) for name in names}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("claims")
    return folder, run_on_ranks(_outcomes, 3, folder, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("name", CASES)
def test_a_guarantee_that_does_not_hold_is_refused_by_name_on_every_rank(outcomes, name):
    (folder, ranks), (_, then, named) = outcomes, CASES[name]
    if named is None:
        assert [each[name] for each in ranks] == [None] * 3 and load_run(folder / name).finished
        return
    assert all(named in (each[name] or "") for each in ranks), ranks[0][name]
    if then:
        assert (list(load_run(folder / name).steps), load_run(folder / name).finished) == ([1], False)
    else:
        assert not (folder / name).exists()


def _attach_and_train(folder):
    sys.argv = ["script.py"]
    megatron_det.attach("--deterministic-collectives", "--run-dir", str(folder))
    with pytest.raises(DeterminismError, match="'cpu:gloo,cuda:ucc'"):
        dist.init_process_group("cpu:gloo,cuda:ucc")
    megatron_det.attach()
    with pytest.raises(InputError, match="no step recorded"):
        megatron_det.detach()


def test_attach_refuses_a_backend_that_it_cannot_order_and_an_end_with_no_step(tmp_path):
    run_on_ranks(_attach_and_train, 1, tmp_path, backend=None)


@needs_training
def test_a_script_that_attaches_and_records_nothing_fails(tmp_path):
    code = "import megatron_det; megatron_det.attach('--deterministic-collectives', '--run-dir', 'out')"
    ended = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 2 and "no step recorded" in ended.stderr, ended.stderr
