"""Faults planted in real Megatron runs are traced to their step, rank and module."""

import dataclasses
from collections.abc import Callable

import pytest
import torch
import torch.distributed as dist

from megatron_det import Recorder
from megatron_det.errors import ReplicaDriftError
from megatron_det.testing import run_on_ranks
from tests.unit_tests.determinism.trace import faults
from tests.unit_tests.determinism.trace.faults import compare, find, on_call, where
from tests.unit_tests.determinism.trainer import runs
from tests.unit_tests.determinism.trainer.runs import DROPOUT, OVERLAP, PP2, SHARDED, TP2, VPP

# Ranks 0 and 1 hold layers 0 and 1; ranks 2 and 3 hold layers 2 and 3. Each has two microbatches a step.
PIPELINE = f"--deterministic-mode {PP2} {DROPOUT}"
RECOMPUTE = f"--deterministic-mode {VPP} {DROPOUT} {OVERLAP} --bf16 --recompute-granularity full"
SELECTIVE = f"--deterministic-mode {TP2} {DROPOUT} --recompute-granularity selective --num-layers 2"
TENSOR = f"--deterministic-collectives {TP2} --num-layers 2"
BUCKETS = "--deterministic-mode --overlap-grad-reduce --num-layers 2 --clip-grad 0 --ddp-bucket-size"
ORDERED = f"--deterministic-collectives {OVERLAP} --num-layers 2 --ddp-bucket-size"
EXPERTS = (
    "--deterministic-mode --num-layers 1 --num-experts 4 --expert-model-parallel-size 2 --disable-bias-linear"
)
INVARIANT = f"--layout-invariant {DROPOUT}"


@dataclasses.dataclass
class Case:
    flags: str
    plant: Callable | None = None
    """Called with the trainer before step 2, on rank `rank`."""
    rank: int | None = None
    options: dict = dataclasses.field(default_factory=lambda: {"trace": True})
    early: bool = False
    """Plant before the Recorder is entered."""


def hook(name, function, call=0):
    return lambda trainer: find(trainer.model, name).register_forward_hook(on_call(call, function))


def swap_samples(trainer):
    microbatches = trainer.samples.microbatches

    def swapped(*args):
        for index, batch in enumerate(microbatches(*args)):
            yield {key: value.flip(0) for key, value in batch.items()} if index == 1 else batch

    trainer.samples.microbatches = swapped


def unseed_dropout(trainer):
    dropout = find(trainer.model, "decoder.layers.2.self_attention.core_attention.attention_dropout")
    dropout.register_forward_pre_hook(lambda *_: torch.seed() and None)


def flip_weight_gradient(trainer):
    find(trainer.model, "decoder.layers.1.mlp.linear_fc1").weight.register_hook(faults.flipped)


def flip_weights(trainer):
    """The last bit of every element, since the update can round any one such flip away."""
    find(trainer.model, FC1).weight.data.view(torch.int32).bitwise_xor_(1)


def flip_weight_in_use(trainer):
    def flip(module, args, output):
        faults.flip_(module.weight)

    hook(FC1, flip)(trainer)


def damage_in_transit(trainer):
    block = find(trainer.model, "decoder")
    receive = block.set_input_tensor
    block.set_input_tensor = lambda tensor: receive(faults.flip_(tensor))


def change_learning_rate(trainer):
    for group in trainer.optimizer.param_groups:
        group["lr"] *= 1.5


FC1, MLP, LAYER = "decoder.layers.1.mlp.linear_fc1", "decoder.layers.2.mlp", "decoder.layers.2"
CHECKED = {"check_replicas": 1}
CASES = {
    **{
        f"{name}{suffix}": Case(flags, options=options)
        for name, flags in (("pipeline", PIPELINE), ("recompute", RECOMPUTE), ("selective", SELECTIVE))
        for suffix, options in (("", {"trace": True, **CHECKED}), ("-untraced", {}))
    },
    "again": Case(PIPELINE),
    "activation": Case(PIPELINE, hook(FC1, faults.flip_output, 1), 1),
    "activation-early": Case(PIPELINE, hook(MLP, faults.flip_output, 3), 3, early=True),
    "gradient-hook": Case(PIPELINE, hook(MLP, faults.flip_output_gradient), 2),
    "backward-kernel": Case(PIPELINE, hook(LAYER, faults.flip_in_a_backward_kernel), 3),
    "weight-gradient": Case(PIPELINE, flip_weight_gradient, 1),
    "dropout": Case(PIPELINE, unseed_dropout, 3),
    "sample": Case(PIPELINE, swap_samples, 1),
    "transit": Case(PIPELINE, damage_in_transit, 2),
    "learning-rate": Case(PIPELINE, change_learning_rate, 3),
    "narrow": Case(
        PIPELINE, hook(FC1, faults.nudge_output), 1, {"trace_steps": range(2, 3), "trace_ranks": [3]}
    ),
    "recomputed": Case(RECOMPUTE, hook(MLP, faults.flip_recomputed_output, 2), 1),
    "native-tensor": Case(SELECTIVE, hook(FC1, faults.flip_output), 3),
    "tensor": Case(TENSOR),
    "tensor-fault": Case(TENSOR, hook(FC1, faults.flip_output_gradient), 1),
    "buckets": Case(f"{BUCKETS} 2000"),
    "other-buckets": Case(f"{BUCKETS} 9000"),
    "sharded-buckets": Case(f"{BUCKETS} 9000 {SHARDED}"),
    "ordered": Case(f"{ORDERED} 2000 --clip-grad 0"),
    "other-ordered": Case(f"{ORDERED} 9000 --clip-grad 0"),
    "experts": Case(EXPERTS, options={"trace": True, **CHECKED}),
    "experts-fault": Case(EXPERTS, hook("decoder.layers.0.pre_mlp_layernorm", faults.flip_output), 3),
    "4x1": Case(INVARIANT),
    "2x2": Case(f"{INVARIANT} {VPP} {OVERLAP}"),
    "2x2-fault": Case(f"{INVARIANT} {PP2} {SHARDED}", hook(MLP, faults.flip_output, 1), 3),
    "drift": Case("--num-layers 2", flip_weights, 2, CHECKED),
    "drift-pair": Case(PIPELINE, flip_weights, 1, CHECKED),
    "drift-sharded": Case(f"--num-layers 2 {OVERLAP}", flip_weight_in_use, 1, CHECKED),
}


def _train(name, folder):
    from megatron_det.trainer.trainer import Trainer

    case = CASES[name]
    torch.use_deterministic_algorithms(False)
    trainer = Trainer(runs.arguments(f"--global-batch-size 8 {case.flags}"))
    trainer.config.deallocate_pipeline_outputs = True
    plants = case.plant and case.rank == dist.get_rank()
    try:
        if plants and case.early:
            case.plant(trainer)
        with Recorder(folder / name, trainer.model, trainer.optimizer, **case.options) as recorder:
            recorder.step(1, trainer.step())
            if name.endswith("buckets") and dist.get_rank() == 0:
                weights = trainer.model[0].module.named_parameters()
                torch.save({key: weight.main_grad for key, weight in weights}, folder / f"{name}.pt")
            if plants and not case.early:
                case.plant(trainer)
            recorder.step(2, trainer.step())
    except ReplicaDriftError as error:
        return str(error)
    finally:
        trainer.close()


def _train_all(names, folder):
    return {name: _train(name, folder) for name in names}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traces")
    return folder, run_on_ranks(_train_all, 4, list(CASES), folder, timeout=400)


@pytest.fixture(scope="module")
def between(trained):
    return lambda a, b: compare(trained[0] / a, trained[0] / b)


@pytest.mark.parametrize("name", ["pipeline", "recompute", "selective"])
def test_tracing_and_checking_replicas_change_no_bit(trained, name):
    assert runs.steps(trained[0] / name) == runs.steps(trained[0] / f"{name}-untraced")


@pytest.mark.parametrize("pair", [("pipeline", "again"), ("4x1", "2x2"), ("2x2", "4x1")], ids="-".join)
def test_clean_runs_report_nothing(between, pair):
    comparison = between(*pair)
    assert comparison.identical, str(comparison)
    assert (comparison.trace.steps, comparison.trace.notes) == ([1, 2], [])
    spread = comparison.trace.spread()
    assert not any(map(any, spread.differing))
    assert all(spread.compared[spread.modules.index(FC1)])


def test_other_buckets_and_shards_are_no_difference_under_fixed_order_sums(between):
    comparison = between("ordered", "other-ordered")
    assert comparison.origin is None, str(comparison)


DROPOUT_MODULE = "decoder.layers.2.self_attention.core_attention.attention_dropout"


@pytest.mark.parametrize(
    ("clean", "faulty", "expected", "microbatch"),
    [
        ("pipeline", "activation", (2, 1, FC1, "forward", "kernel"), 3),
        ("pipeline", "activation-early", (2, 3, MLP, "forward", "kernel"), 3),
        ("pipeline", "gradient-hook", (2, 2, MLP, "backward", "kernel"), 0),
        ("pipeline", "backward-kernel", (2, 3, LAYER, "backward", "kernel"), 1),
        ("pipeline", "weight-gradient", (2, 1, FC1, "backward", "kernel"), 1),
        ("pipeline", "dropout", (2, 3, DROPOUT_MODULE, "forward", "random"), 1),
        ("pipeline", "sample", (2, 1, "", "data", "data"), 3),
        ("pipeline", "transit", (2, 2, "decoder", "collective", "collective"), 0),
        ("pipeline", "learning-rate", (2, 3, f"{LAYER}.input_layernorm", "optimizer", "optimizer"), None),
        ("recompute", "recomputed", (2, 1, MLP, "forward", "kernel"), 1),
        ("selective", "native-tensor", (2, 3, FC1, "forward", "kernel"), 1),
        ("tensor", "tensor-fault", (2, 1, FC1, "backward", "kernel"), 0),
        ("experts", "experts-fault", (2, 3, "decoder.layers.0.pre_mlp_layernorm", "forward", "kernel"), 3),
    ],
)
def test_a_planted_fault_is_traced_to_where_it_began(between, clean, faulty, expected, microbatch):
    for pair in ((clean, faulty), (faulty, clean)):
        origin = between(*pair).origin
        assert (where(origin), origin and origin.microbatch) == (expected, microbatch), str(origin)


@pytest.mark.parametrize("other", ["other-buckets", "sharded-buckets"])
def test_native_sums_in_other_buckets_are_a_collectives_order(between, other):
    origin = between("buckets", other).origin
    assert (origin.step, origin.phase, origin.cause) == (1, "collective", "collective"), str(origin)
    assert "--deterministic-collectives" in origin.advice[0]


def test_other_buckets_are_traced_to_the_first_module_whose_reduced_gradient_differs(trained, between):
    a, b = (torch.load(trained[0] / f"{name}.pt") for name in ("buckets", "other-buckets"))
    first = next(name for name in a if not torch.equal(a[name], b[name]))
    origin = between("buckets", "other-buckets").origin
    # Every replica receives the same sum, and the lowest is named.
    assert (origin.rank, origin.module) == (0, first.rpartition(".")[0]), str(origin)


def test_a_fault_is_found_across_layouts_and_named_by_the_second_runs_rank(between):
    origin = between("4x1", "2x2-fault").origin
    assert (where(origin), origin.microbatch) == ((2, 3, MLP, "forward", "kernel"), 3)
    assert where(between("2x2-fault", "4x1").origin) == (2, 3, MLP, "forward", "kernel")


def test_a_difference_from_an_untraced_rank_is_not_blamed_on_a_traced_one(between):
    comparison = between("pipeline", "narrow")
    assert comparison.trace.steps == [2]
    assert (comparison.origin.rank, comparison.origin.cause) == (3, "untraced")


def test_other_tensor_parallel_sizes_are_not_compared(between):
    trace = between("tensor", "buckets").trace
    assert (trace.origin, trace.steps) == (None, [])
    assert "other TP, CP or EP sizes" in trace.notes[0]


def test_the_map_shows_the_difference_spreading_and_keeps_to_its_size(between):
    trace = between("pipeline", "dropout").trace
    spread = trace.spread()
    row, column = spread.origin_cell
    assert (spread.modules[row], spread.steps[column]) == (DROPOUT_MODULE, (2, 2))
    assert not any(counts[0] for counts in spread.differing)
    assert spread.differing[spread.modules.index(FC1)][1]
    for rows in (1, 3, 12):
        small = trace.spread(rows, 1)
        assert len(small.modules) <= rows and small.steps == [(1, 2)]
        assert sum(map(sum, small.differing)) == sum(map(sum, spread.differing))


@pytest.mark.parametrize(
    ("name", "finding"),
    [
        ("drift", f"at step 2: rank 2 drifted from ranks 0, 1, 3 in {FC1}.weight."),
        ("drift-pair", f"at step 2: rank 1 and rank 0 disagree in {FC1}.weight."),
        ("drift-sharded", f"at step 2: rank 1 drifted from ranks 0, 2, 3 in {FC1}.weight."),
    ],
)
def test_a_drifted_replica_is_named_on_every_rank(trained, name, finding):
    (message,) = {errors[name] for errors in trained[1]}
    assert finding in message


def test_replicas_that_agree_are_left_alone(trained):
    assert not [name for name, error in trained[1][0].items() if error and not name.startswith("drift")]
