"""Megatron's pipeline schedules, overlap and FSDP on the fixed-order backends."""

import pytest
import torch
import torch.distributed as dist

from megatron_det.compat import stack
from megatron_det.cpu import startup
from megatron_det.testing import run_on_ranks
from megatron_det.testing.native_sums import record_native_sums

from . import strict
from .reference import expected_sum, operands, raw

SMALL = "--hidden-size 16 --num-attention-heads 2 --seq-length 8 --global-batch-size 24 --micro-batch-size 2"
ORDERED = "--deterministic-collectives"
PIPELINES = {
    "1F1B": "--pipeline-model-parallel-size 4",
    "1F1B with DP": "--pipeline-model-parallel-size 2 --use-distributed-optimizer --overlap-grad-reduce",
    "interleaved": "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
}
SHARDED = "--num-layers 2 --clip-grad 0 --use-distributed-optimizer"
OVERLAPS = [
    "",
    "--overlap-grad-reduce --ddp-bucket-size 1000",
    "--overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 3000",
]
pytestmark = pytest.mark.skipif(stack.gpu_in_use(), reason="with a GPU, the strict transport blocks the host")


def _train(flags):
    from megatron_det.trainer.arguments import parse_arguments
    from megatron_det.trainer.trainer import Trainer

    trainer = Trainer(parse_arguments(f"{SMALL} {flags}".split()))
    metrics = [trainer.step() for _ in range(3)]
    if "--overlap-param-gather" in flags:
        for chunk in trainer.model:
            chunk.start_param_sync(force_sync=True)
    weights = b"".join(raw(weight) for chunk in trainer.model for weight in chunk.parameters())
    kind = type(trainer.groups.dp.communicator.engine).__name__ if ORDERED in flags else None
    trainer.close()
    return kind, metrics, weights


def _on_gloo_then_strictly(flag_sets):
    """The trainer asks for det_gloo by name, so the strict transport takes that name over."""
    flag_sets = [f"{ORDERED} {flags}" for flags in flag_sets]
    # With two stages, Megatron sends one direction over the default group.
    dist.init_process_group(strict.register())
    forgiving = [_train(flags) for flags in flag_sets]
    strict.register("det_gloo")
    return forgiving, [_train(flags) for flags in flag_sets]


def test_pipeline_schedules_run_under_nccls_rules_and_give_the_same_bits():
    ((_, alone, _),) = run_on_ranks(_train, 1, "")
    for forgiving, strictly in run_on_ranks(
        _on_gloo_then_strictly, 4, list(PIPELINES.values()), backend=None
    ):
        for name, first, second in zip(PIPELINES, forgiving, strictly, strict=True):
            assert (first[0], second[0]) == ("ThreadEngine", "StreamEngine")
            assert first[1:] == second[1:], name
            for metric in ("lm loss", "grad-norm"):
                assert second[1][-1][metric] == pytest.approx(alone[-1][metric], rel=1e-4), name


def _overlaps():
    ordered = _on_gloo_then_strictly([f"{SHARDED} {flags}" for flags in OVERLAPS])
    native = [_train(f"{SHARDED} {flags}") for flags in OVERLAPS[:2]]
    return [weights for _, _, weights in [*ordered[0], *ordered[1]]], [weights for _, _, weights in native]


def test_overlap_and_buckets_change_no_weight_although_they_do_on_native_collectives():
    for ordered, native in run_on_ranks(_overlaps, 3, backend=None):
        assert len(set(ordered)) == 1
        assert len(set(native)) == 2


def _fsdp_gradient():
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
    from megatron.core.transformer import TransformerConfig

    from megatron_det import ProcessGroupCollection

    from .table import Dot

    collection, results = ProcessGroupCollection.from_layout(deterministic=True), {}
    x = operands(3, 3 * 256)[dist.get_rank()]
    config = TransformerConfig(num_layers=1, hidden_size=4, num_attention_heads=1)
    for name, groups in {"fixed-order": collection.deterministic, "native": collection}.items():
        groups.make_current()
        sharding = DistributedDataParallelConfig(
            use_megatron_fsdp=True,
            data_parallel_sharding_strategy="optim_grads_params",
            overlap_grad_reduce=True,
            overlap_param_gather=True,
        )
        module = torch.nn.Sequential(Dot(x))
        model = FullyShardedDataParallel(
            config, sharding, module, fsdp_unit_modules=[Dot], device=x.device, pg_collection=groups
        )
        with record_native_sums() as sums:
            model(x).backward()
            model.finish_grad_sync()
        results[name] = raw(module[0].weight.grad.to_local()), len(sums)
    return results


def test_megatron_fsdp_reduces_gradients_in_the_specified_order():
    results, rows = run_on_ranks(_fsdp_gradient, 3), operands(3, 3 * 256)
    gradients = {case: b"".join(result[case][0] for result in results) for case in results[0]}
    assert gradients["fixed-order"] == raw(expected_sum(rows * (1 / 3))) != gradients["native"]
    assert [bool(sums) for _, sums in results[0].values()] == [False, True]


@pytest.mark.parametrize("backend", ["det_nccl", "det_gloo"])
def test_the_straggler_detector_keeps_its_tensors_where_the_backend_takes_them(backend, monkeypatch):

    startup.prepare()
    from megatron.core.utils import StragglerDetector

    monkeypatch.setattr(StragglerDetector, "_configured", False)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend", lambda: backend)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    detector = object.__new__(StragglerDetector)
    detector.configure(2, 1, prefill=0, enabled=True)
    assert detector.dev == (3 if backend == "det_nccl" else torch.device("cpu"))
