"""The check names the rank, module and phase of one flipped bit, and nobody when there is none."""

import datetime
import json
import socket

import pytest
import torch.distributed as dist

from megatron_det.checkpoints import metadata_file, save_folder
from megatron_det.cli import main
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import native_calls
from megatron_det.determinism import check
from megatron_det.errors import InputError, SpotCheckError
from megatron_det.runtime import setup
from megatron_det.runtime.settings import RunSettings
from megatron_det.testing import RankError, replay_capture, run_on_ranks
from megatron_det.trace.calls import tensors_in
from megatron_det.trainer import loop
from megatron_det.trainer.arguments import parse_arguments
from megatron_det.trainer.trainer import Trainer

from .faults import Fault

pytestmark = pytest.mark.only_in("te")

JOB = """--deterministic-mode --num-layers 2 --hidden-size 16 --seq-length 8 --micro-batch-size 1 --train-iters 12
    --hidden-dropout 0.1 --attention-dropout 0.1 --transformer-impl local --spot-check 1"""
TP, PP, EP = (f"--{axis}-model-parallel-size 2" for axis in ("tensor", "pipeline", "expert"))
EXPERTS = f"{EP} --num-experts 4 --moe-token-dispatcher-type alltoall --disable-bias-linear"
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
LAYER = "decoder.layers.1"


def _train(folder, jobs, timeout=60):
    """Each job's error, or None. They share the ranks, which saves their start."""
    errors = []
    for number, (flags, fault) in enumerate(jobs):
        args = parse_arguments([*f"{JOB} {flags}".split(), "--run-dir", str(folder / str(number))])
        if not dist.is_initialized():
            setup.init_process_group(RunSettings.of(args), timeout=datetime.timedelta(seconds=timeout))
        with Patches() as patches:

            @patches.around(Trainer, "start")
            def start(start, self, fault=fault):
                if fault:
                    fault.plant(self.model, self.optimizer)
                start(self)

            try:
                errors.append(loop.train_quietly(args))
            except (SpotCheckError, InputError) as error:
                errors.append(str(error))
    return errors


def train(ranks, folder, *jobs, **options):
    env = check().defaults
    errors = run_on_ranks(_train, ranks, folder, jobs, *options.values(), backend=None, env=env)
    assert all(each == errors[0] for each in errors)
    return errors[0]


def report(folder, number=0):
    return json.loads((folder / str(number) / "spot-check.json").read_text())


CASES = {
    "dp2": (
        2,
        "--global-batch-size 4",
        [
            (Fault(1, f"{LAYER}.mlp.linear_fc1", "forward"), [0, 1]),
            (Fault(0, f"{LAYER}.mlp.linear_fc1", "forward", one_in=10), [0]),
            (Fault(1, f"{LAYER}.self_attention.linear_qkv", "backward", one_in=10), [1]),
            (Fault(1, "decoder.final_layernorm", "optimizer", one_in=10), None),
        ],
    ),
    "dp3": (
        3,
        "--global-batch-size 6",
        [
            (Fault(2, f"{LAYER}.self_attention.core_attention", "forward"), [2]),
            (Fault(0, f"{LAYER}.mlp.linear_fc2", "backward"), [0]),
            (Fault(1, f"{LAYER}.mlp.linear_fc2", "optimizer"), [1]),
        ],
    ),
    "dp4-sharded": (
        4,
        f"--global-batch-size 8 {SHARDED}",
        [
            (Fault(3, f"{LAYER}.pre_mlp_layernorm", "forward"), [3]),
            (Fault(0, "decoder.final_layernorm", "optimizer"), [0]),
            (Fault(2, "", "every_update"), [2]),
        ],
    ),
    "dp3-tp2": (
        6,
        f"--global-batch-size 6 {TP}",
        [
            (Fault(3, f"{LAYER}.mlp.linear_fc2", "sum"), [3]),
            (Fault(4, f"{LAYER}.self_attention.linear_proj", "backward"), [4]),
        ],
    ),
    "dp2-pp2": (
        4,
        f"--global-batch-size 4 {PP} --deterministic-collectives",
        [
            (Fault(3, f"{LAYER}.mlp.linear_fc1", "backward", one_in=10), [3]),
            (Fault(0, "decoder.layers.0.mlp.linear_fc1", "forward"), [0, 1]),
        ],
    ),
    "dp6-ep2": (
        6,
        f"--global-batch-size 12 {EXPERTS}",
        [(Fault(3, f"{LAYER}.mlp.experts.local_experts.3.linear_fc2", "forward"), [3])],
    ),
    "alone": (1, "--global-batch-size 1", [(Fault(0, f"{LAYER}.mlp", "forward", one_in=10), [0])]),
}


@pytest.mark.parametrize("name", CASES)
def test_one_flipped_bit_is_named(name, tmp_path):
    """Two replicas cannot outvote each other, so a fault that repeats names both."""
    ranks, flags, faults = CASES[name]
    errors = train(
        ranks, tmp_path, (f"{flags} --train-iters 2", None), *((flags, fault) for fault, _ in faults)
    )
    assert errors[0] is None and not (tmp_path / "0/spot-check.json").exists()
    for number, (fault, suspects) in enumerate(faults, 1):
        found = report(tmp_path, number)
        assert found["ranks"] == suspects or (suspects is None and fault.rank in found["ranks"]), fault
        assert found["phase"] == {"sum": "forward", "every_update": "optimizer"}.get(fault.phase, fault.phase)
        assert found["module"] == fault.module or fault.phase == "every_update"
        assert found["repeats"] == (fault.one_in == 1) or fault.phase == "optimizer"
        assert f"step {found['step']} failed" in errors[number] and found["module"] in errors[number]


def test_a_failure_stops_the_save_and_says_where_to_go_back_to(tmp_path):
    """Steps 2 and 4 save, and each step and each check calls the module once."""
    flags = f"--global-batch-size 3 --spot-check 3 --save {tmp_path / 'saved'} --save-interval 2"
    (error,) = train(3, tmp_path, (flags, Fault(1, f"{LAYER}.mlp.linear_fc1", "forward", one_in=7)))
    found = report(tmp_path)
    assert {name: found[name] for name in ("step", "ranks", "hosts", "devices", "repeats")} == {
        "step": 4,
        "ranks": [1],
        "hosts": [socket.gethostname()],
        "devices": ["CPU"],
        "repeats": False,
    }
    assert (found["last_passed_step"], found["last_passed_checkpoint"]) == (3, 2)
    assert metadata_file.read(save_folder.step_folder(tmp_path / "saved", 2))["spot_check_passed"] is True
    assert not save_folder.step_folder(tmp_path / "saved", 4).exists()
    assert f"Rank 1: {socket.gethostname()}, CPU" in error and f"replay {found['capture']}" in error

    assert run_on_ranks(_replay, 1, found["capture"], backend=None) == [[True, False]]


def _replay(path):
    """On a sound machine, and on one whose product is wrong."""
    from megatron.core.tensor_parallel import ColumnParallelLinear

    from .faults import flip

    sound = bool(replay_capture(path, runs=2))
    Patches().around(ColumnParallelLinear, "forward")(
        lambda real, *a, **k: (flip((y := real(*a, **k))[0]), y)[1]
    )
    return [sound, bool(replay_capture(path, runs=2))]


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        ("stall", "SpotCheckUnfinished: The spot check at step 1 did not finish, and rank 1 did not answer"),
        ("death", "rank 1 died"),
    ],
)
def test_a_rank_that_stalls_or_dies_in_a_check_ends_every_rank(phase, message, tmp_path):
    with pytest.raises(RankError, match=message):
        train(3, tmp_path, ("--global-batch-size 3", Fault(1, f"{LAYER}.mlp", phase, one_in=2)), timeout=8)


def _bytes_of_a_check(flags):
    args = parse_arguments(f"{JOB} {flags}".split())
    setup.init_process_group(RunSettings.of(args))
    trainer, sizes = Trainer(args), []
    trainer.start()
    trainer.step()

    def count(name, given):
        sizes.extend(each.nbytes for each in tensors_in(list(given.values())))

    with native_calls.intercepted_by(count):
        trainer.run.step(1, {})
    return sum(sizes)


def test_traffic_follows_neither_the_model_nor_the_replicas():
    """At these widths, the slices of the larger matrices have their full length."""

    def most(ranks, layers):
        flags = f"--hidden-size 64 --num-layers {layers} --global-batch-size {ranks}"
        return max(run_on_ranks(_bytes_of_a_check, ranks, flags, backend=None, env=check().defaults))

    small = most(3, 2)
    assert small > 100_000 and most(4, 8) == pytest.approx(small, rel=0.01)


def test_what_cannot_be_checked_is_refused(tmp_path, capsys):
    assert main(["pretrain", *JOB.split(), "--trace", "--run-dir", str(tmp_path)]) == 2
    assert "Drop --spot-check" in capsys.readouterr().err
    (error,) = train(1, tmp_path, ("--deterministic-collectives --reference-layout tp=2", None))
    assert "stands for several" in error
