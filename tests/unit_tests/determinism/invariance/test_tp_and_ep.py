"""The bits of the reference layout's TP size on any size that divides it, and those of EP=1 on any EP size."""

import collections

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_det.bench.ranges import Ranges
from megatron_det.errors import DeterminismError, InputError
from megatron_det.invariance.hooks import language_models
from megatron_det.testing import run_on_ranks

from ..trace import faults
from ..trainer.runs import DROPOUT, OVERLAP, PP2, SHARDED, TP2, VPP, arguments, steps, train, train_each

TP4 = "--tensor-model-parallel-size 4"
# A shard's width is 11, and it has 3 of the sequence's places.
BASE = (
    f"{DROPOUT} --clip-grad 0.5 --num-layers 2 --hidden-size 24 --num-attention-heads 4 --ffn-hidden-size 44 "
)
BASE += "--seq-length 12 --micro-batch-size 1 --global-batch-size 4 --sequence-parallel --train-iters 2"
LLAMA = "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear"
EXPERTS = "--num-experts 4 --moe-router-topk 3 --moe-aux-loss-coeff 0.1 --disable-bias-linear "
EXPERTS += "--moe-token-dispatcher-type alltoall"
EP2, EP4 = "--expert-model-parallel-size 2", "--expert-model-parallel-size 4"
AT_TP4 = "--reference-layout tp=4"
FIVE_LAYOUTS = [(4, TP4), (2, TP2), (1, ""), (4, f"{TP2} {OVERLAP}"), (4, f"{TP2} {PP2}")]
# Model: its flags, and its layouts as ranks and flags. Each is compared with the first.
FAMILIES = {
    "gpt": (AT_TP4, FIVE_LAYOUTS),
    "llama-bf16": (f"{AT_TP4},dp=2 {LLAMA} --bf16", FIVE_LAYOUTS),
    "no-subtrees": (
        "--reference-layout tp=6 --num-attention-heads 6 --ffn-hidden-size 48 --num-layers 1",
        [(1, ""), (2, f"{TP2} --recompute-granularity full")],
    ),
    "experts": (
        f"--layout-invariant {EXPERTS} --moe-token-dispatcher-type allgather",
        [(1, ""), (2, f"{EP2} --recompute-granularity full"), (4, f"{EP4} {OVERLAP}")],
    ),
    "everything": (
        f"--reference-layout dp=2,tp=2 {EXPERTS} --moe-router-load-balancing-type global_aux_loss "
        "--bf16 --num-layers 4",
        [(4, f"{TP2} {EP2}"), (1, SHARDED), (4, f"{EP2} {VPP} {OVERLAP}")],
    ),
}
STILL = "--hidden-dropout 0 --attention-dropout 0"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tp-ep")
    plans = {ranks: {} for ranks in (1, 2, 4)}
    for family, (model, layouts) in FAMILIES.items():
        for index, (ranks, flags) in enumerate(layouts):
            plans[ranks][f"{family}-{index}"] = f"{model} {flags}"
    plans[1] |= {"tp1": f"--layout-invariant {STILL}", "replay": f"{AT_TP4} {STILL}"}
    plans[1] |= {"ep1": f"--deterministic-collectives {EXPERTS} {STILL}"}
    plans[2] |= {"ep2": f"--deterministic-collectives {EXPERTS} {STILL} {EP2}"}
    plans[4] |= {"without-tp": f"--layout-invariant {TP4}"}
    for ranks, plan in plans.items():
        outcomes = run_on_ranks(
            train_each, ranks, {n: f"{BASE} {f}" for n, f in plan.items()}, folder, timeout=580
        )
        assert outcomes[0] == {name: [] for name in plan}
    return lambda name: steps(folder / name)


@pytest.mark.parametrize(
    ("family", "layout"),
    [(family, n) for family, (_, layouts) in FAMILIES.items() for n in range(1, len(layouts))],
)
def test_every_layout_gives_the_bits_of_the_first(runs, family, layout):
    assert runs(f"{family}-0")[0]["grad-norm"] > 0.5
    assert runs(f"{family}-{layout}") == runs(f"{family}-0")


def test_at_the_reference_size_the_axis_changes_nothing(runs):
    assert runs("gpt-0") == runs("without-tp")


@pytest.mark.parametrize("pair", [("tp1", "replay"), ("ep1", "ep2")])
def test_without_the_flag_the_sizes_differ_by_rounding(runs, pair):
    one, other = (runs(name)[-1] for name in pair)
    assert one["state"] != other["state"]
    assert one["grad-norm"] == pytest.approx(other["grad-norm"], rel=1e-5)


def test_a_checkpoint_resumes_under_other_tp_and_ep_sizes(runs, tmp_path):
    flags = (
        f"{BASE} {FAMILIES['everything'][0]} --run-dir {tmp_path}/run --save {tmp_path}/s --load {tmp_path}/s"
    )
    assert run_on_ranks(train, 1, f"{flags} --exit-interval 1")[0] == []
    assert run_on_ranks(train, 4, f"{flags} {TP2} {EP2} {SHARDED}")[0] == []
    assert steps(tmp_path / "run") == runs("everything-0")


class _Products(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self._seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(word in func.__name__ for word in ("mm", "softmax", "attention")):
            self._seen[
                func.__name__, *((a.shape, a.stride()) for a in args if isinstance(a, torch.Tensor))
            ] += 1
        return func(*args, **kwargs or {})


def _step(flags, faulty_shard=None):
    """Returns how often each GEMM and attention kernel ran, with which shapes and strides."""
    from megatron_det.invariance.hooks import threads
    from megatron_det.trainer.trainer import Trainer

    seen, trainer = collections.Counter(), Trainer(arguments(f"{BASE} {flags}"))
    if faulty_shard is not None:
        root = language_models.roots_of(trainer.model[0])[faulty_shard]
        root.decoder.layers[1].mlp.linear_fc1.register_forward_hook(faults.nudge_output)
    run = threads.Threads.run

    def watching(self, work, count):
        def watched(index):
            with _Products(seen):
                return work(index)

        return run(self, watched, count)

    threads.Threads.run = watching
    trainer.start()
    recording = trainer.run.recording
    with trainer.run.closing():
        with (
            _Products(seen),
            Ranges(""),
        ):  # Megatron's NVTX ranges are a stack, which each shard needs for itself
            metrics = trainer.step()
        recording.step(1, metrics)
    threads.Threads.run = run
    trainer.close()
    return seen


def _on_one_rank(folder):
    return [
        _step(f"{AT_TP4} --trace --run-dir {folder}/replay"),
        _step(f"{AT_TP4} --trace --run-dir {folder}/faulty", 2),
        _step("--layout-invariant"),
    ]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    production = run_on_ranks(_step, 4, f"{AT_TP4} {TP4} --trace --run-dir {folder}/production")
    return folder, sum(production, collections.Counter()), run_on_ranks(_on_one_rank, 1, folder)[0]


def test_each_gemm_and_attention_call_gets_the_reference_layouts_shapes(watched):
    _, production, (replay, _, unsplit) = watched
    assert replay == production and len(production) > 10
    assert not production.keys() & unsplit.keys()


def test_diff_finds_a_fault_between_a_tp4_run_and_its_replay(watched):
    sound, faulty = (
        faults.compare(watched[0] / "production", watched[0] / name) for name in ("replay", "faulty")
    )
    assert sound.identical and sound.origin is None and "traces agree" in str(sound), str(sound)
    assert (faulty.origin.module, faulty.origin.phase) == ("decoder.layers.1.mlp.linear_fc1", "forward"), str(
        faulty
    )


def _fail_in_one_shard():
    from megatron_det.trainer.trainer import Trainer

    trainer = Trainer(arguments(f"{BASE} {AT_TP4}"))
    layer = language_models.roots_of(trainer.model[0])[2].decoder.layers[1]
    handle = layer.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trainer.step()
    handle.remove()
    layer.register_forward_hook(
        lambda *_: torch.distributed.all_reduce(torch.ones(1), group=layer.mlp.linear_fc1.tp_group) and None
    )
    with pytest.raises(DeterminismError, match="different collectives"):
        trainer.step()


def test_a_fault_in_one_shard_is_an_error_and_no_hang():
    run_on_ranks(_fail_in_one_shard, 1)


@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [
        (4, f"--reference-layout tp=6 {TP4}", "Sizes that work: 1, 2, 3, 6"),
        (
            2,
            f"{AT_TP4} {EXPERTS} {EP2} --moe-token-dispatcher-type allgather",
            "--reference-layout current",
        ),
        (1, f"{AT_TP4} {EXPERTS} --expert-tensor-parallel-size 1", "as in tp=4,etp=1"),
    ],
)
def test_what_cannot_be_split_is_refused(ranks, flags, message):
    from megatron_det.trainer.arguments import complete

    with pytest.raises(DeterminismError, match=message):
        complete(arguments(f"{BASE} {flags}"), ranks)


def test_verify_gives_each_named_layout_its_ranks_and_all_one_reference_layout():
    from megatron_det.trainer.arguments import parse_arguments
    from megatron_det.verify import layouts
    from megatron_det.verify.launches import Recipe

    def plan(text, flags):
        found = layouts.launches(Recipe(None, f"{BASE} {EXPERTS} {flags}".split()), layouts.parse(text))
        parsed = [(parse_arguments([*each.flags, *each.request.flags]), ranks) for each, ranks in found]
        for (args, _), (each, _) in zip(parsed, found, strict=True):
            vars(args).update(each.request.layout)
        sizes = [
            (n, a.tensor_model_parallel_size, a.pipeline_model_parallel_size, a.expert_model_parallel_size)
            for a, n in parsed
        ]
        return sizes, {args.reference_layout for args, _ in parsed}

    assert plan("dp1, TP4,dp2-tp2,pp2-ep2", TP2) == (
        [(1, 1, 1, 1), (4, 4, 1, 1), (4, 2, 1, 1), (4, 1, 2, 2)],
        {"tp=4"},
    )
    assert plan("1x1,2x2", f"{TP2} --reference-layout current") == (
        [(2, 2, 1, 1), (8, 2, 2, 1)],
        {"dp=2,tp=2,ep=1"},
    )
    for text in ("tp4", "dp1,tp1", "ep2,dp2-ep2", "dp1,tp2-tp2", "dp1,cp1", "dp1,tp0", "dp1,,tp2"):
        with pytest.raises(InputError, match="two or more different layouts"):
            layouts.parse(text)
