"""Small jobs with odd sizes, drawn from what layout invariance accepts, and layouts on which each can run."""

import contextlib
import dataclasses
import itertools
import math
import os
import random
import types

from megatron_det.errors import DeterminismError
from megatron_det.invariance import reference as reference_module
from megatron_det.invariance.batches import check_virtual_stages
from megatron_det.invariance.placement import Sizes
from megatron_det.invariance.reference import ReferenceLayout, divisors

from .scripts import logged

STEPS, SAVED = 3, 2
MOST_RANKS = 4
WITH_CP_AND_EP = 1000
_FLAGS = {
    "tp": "tensor-model",
    "cp": "context",
    "ep": "expert-model",
    "etp": "expert-tensor",
    "pp": "pipeline-model",
}


@dataclasses.dataclass(frozen=True)
class Launch:
    ranks: int
    flags: str


@dataclasses.dataclass(frozen=True)
class Job:
    flags: str
    straight: Launch
    saving: Launch
    resuming: Launch


def seeds(*quick, first=0):
    """For a longer search, set DRAWN_JOBS to a range of seeds, such as 0:500. They count from `first`."""
    if "DRAWN_JOBS" not in os.environ:
        return quick
    return [first + seed for seed in range(*map(int, os.environ["DRAWN_JOBS"].split(":")))]


def draw(seed, *, engine):
    """`engine` asks for Transformer Engine's layers. From seed 1000 on, the reference layout has CP and EP too."""
    rng = random.Random(seed)

    def sometimes(chance, flags):
        return flags if rng.random() < chance else ""

    tp, microbatches, layers = rng.choice([1, 1, 2]), rng.choice([4, 4, 6, 12]), rng.choice([2, 2, 4])
    has_experts, gated = rng.random() < 0.65, rng.random() < 0.4
    head, length = rng.choice([6, 8, 10]), tp * rng.choice([5, 7, 8, 11])
    cp = rng.choice([1, 2, 2, 4 // tp]) if seed >= WITH_CP_AND_EP and engine else 1
    length *= 2 * cp if cp > 1 else 1
    # Megatron's warm-up of the gated activations needs an even width on each rank.
    width = tp * rng.choice([19, 32, 37]) * (2 if gated else 1)
    flags = [
        f"--num-layers {layers} --num-attention-heads 2 --hidden-size {2 * head} --ffn-hidden-size {width}",
        f"--seq-length {length} --max-position-embeddings {length} --vocab-size {rng.choice([61, 255])}",
        f"--make-vocab-size-divisible-by {rng.choice([1, 128])} --seed {rng.randrange(1, 9999)}",
        f"--micro-batch-size {(size := rng.choice([1, 1, 3]))} --global-batch-size {size * microbatches}",
        f"--train-iters {STEPS} --lr-warmup-iters 1 --lr-decay-style cosine --clip-grad {rng.choice([0, 0.3, 1])}",
        f"--hidden-dropout {rng.choice([0, 0.1])} --attention-dropout {rng.choice([0, 0.1])}",
        rng.choice(["", "", "--bf16", "--bf16", "--fp16 --initial-loss-scale 256 --loss-scale-window 1"]),
        rng.choice(["--swiglu", "--quick-geglu --no-bias-gelu-fusion"])
        if gated
        else rng.choice(["", "", "--squared-relu --no-bias-gelu-fusion"]),
        sometimes(0.4, "--no-bias-gelu-fusion --no-bias-swiglu-fusion --no-bias-dropout-fusion"),
        sometimes(0.4, "--normalization RMSNorm"),
        sometimes(0.4, "--untie-embeddings-and-output-weights"),
        sometimes(0.3, "--qk-layernorm"),
        sometimes(0.3, "--calculate-per-token-loss"),
        sometimes(0.4, "--eval-iters 1 --eval-interval 2"),
        sometimes(0.2, "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"),
        "--disable-bias-linear" if has_experts or rng.random() < 0.3 else "",
        "--sequence-parallel" if tp > 1 and (has_experts or rng.random() < 0.5) else "",
    ]
    if rng.random() < 0.5:
        flags += ["--position-embedding-type rope", sometimes(0.5 * engine, "--mtp-num-layers 1")]
    if engine:
        flags += ["--transformer-impl transformer_engine", sometimes(0.2, "--log-max-attention-logit")]
    else:
        flags.append("--no-rope-fusion")
    if has_experts:
        balance = rng.choice(["aux_loss", "seq_aux_loss", "global_aux_loss", "none"])
        flags += [
            f"--num-experts 4 --moe-ffn-hidden-size {tp * rng.choice([16, 21, 37])}",
            f"--moe-router-topk {rng.choice([1, 2, 3])} --moe-router-pre-softmax",
            f"--moe-router-load-balancing-type {balance} --moe-aux-loss-coeff 0.01",
            "--moe-token-dispatcher-type alltoall" if tp > 1 or rng.random() < 0.7 else "",
            sometimes(0.5, "--moe-z-loss-coeff 0.001"),
            sometimes(0.3, "--moe-input-jitter-eps 0.05"),
            sometimes(0.2, "--moe-per-layer-logging"),
            sometimes(0.2, f"--moe-layer-freq ([0,1]*{layers // 2})"),
            sometimes(0.3, f"--moe-shared-expert-intermediate-size {tp * 13}"),
            sometimes(0.3, "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"),
            sometimes(0.2 * (balance != "global_aux_loss"), "--moe-expert-capacity-factor 1.0"),
            sometimes(0.6 * engine, "--moe-grouped-gemm"),
            sometimes(0.3 * engine, "--moe-permute-fusion"),
        ]
    if seed >= WITH_CP_AND_EP:
        return _on_any_axis(rng, flags, Sizes(dp=1, tp=tp, cp=cp), microbatches, layers, has_experts)
    virtual = rng.choice([None, 2, 2, 4 if microbatches % 4 == 0 else 2])
    axes = [f"{axis}={size}" for axis, size in (("dp", virtual), ("tp", tp > 1 and tp)) if size]
    flags.append(f"--reference-layout {','.join(axes)}" if axes else "--layout-invariant")

    layouts = [
        sizes
        for sizes in itertools.product((1, 2, 3, 4), {1, tp}, (1, 2), (1, 2, 4) if has_experts else (1,))
        if math.prod(sizes[:3]) <= MOST_RANKS
        and sizes[0] <= (virtual or microbatches)
        and microbatches % sizes[0] == sizes[0] % sizes[3] == (virtual or microbatches) % sizes[3] == 0
    ]

    def launch(dp, tp, pp, ep):
        can_interleave = pp > 1 and layers == 4 and microbatches % (2 * (virtual or dp)) == 0
        options = [
            f"--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp}",
            f"--expert-model-parallel-size {ep}",
            sometimes(0.5 * can_interleave, "--num-layers-per-virtual-pipeline-stage 1"),
            sometimes(0.3, "--overlap-grad-reduce --ddp-bucket-size 2000"),
            sometimes(0.5, "--use-distributed-optimizer"),
        ]
        if options[-1] and options[-2]:
            options.append(sometimes(0.5, "--overlap-param-gather"))
        return Launch(dp * tp * pp, " ".join(filter(None, options)))

    return Job(" ".join(filter(None, flags)), *(launch(*sizes) for sizes in rng.sample(layouts, 3)))


def _on_any_axis(rng, flags, sizes, microbatches, layers, has_experts):
    """The first launch has the reference layout's TP, CP and EP sizes, and the others any that are accepted."""
    tp, cp = sizes.tp, sizes.cp
    if cp > 1:
        forms = ["p2p", "p2p", "all_gather", *["a2a"] * (tp * cp <= 2)]
        flags.append(f"--cp-comm-type {rng.choice(forms)}")
        # Only fused attention has context parallelism.
        flags += ["--kv-channels 8", "--bf16" * ("--fp16" not in " ".join(flags))]
    etp = rng.choice([tp, tp, 1, 2]) if has_experts else tp
    ep = rng.choice([each for each in (1, 2, 2, 4, 4) if each * etp <= MOST_RANKS]) if has_experts else 1
    if etp != tp:
        flags.append("--moe-token-dispatcher-type alltoall --moe-ffn-hidden-size 36")
    whole = dataclasses.replace(sizes, ep=ep, etp=etp)
    together = whole.ranks_that_share_experts
    flags.append(
        f"--micro-batch-size 1 --global-batch-size {(microbatches := math.lcm(microbatches, together))}"
    )
    dp = rng.choice([None, together, 2 * together if microbatches % (2 * together) == 0 else together])
    reference = ReferenceLayout(
        dp=dp, tp=tp, cp=cp, ep=ep if rng.random() < 0.8 or etp != tp else None, etp=etp
    )
    flags.append(f"--reference-layout {reference}")

    def sometimes(chance, text):
        return text if rng.random() < chance else ""

    at_the_reference, below = [], []
    for each in itertools.product((1, 2, 3, 4), *map(divisors, (tp, cp, ep, etp)), (1, 2)):
        own, pp = dict(zip(("dp", "tp", "cp", "ep", "etp"), each, strict=False)), each[-1]
        launch, stage = reference_module.Launch(**own, microbatches=microbatches), math.prod(each[:3])
        if stage * pp > MOST_RANKS or stage % launch.expert_shards or microbatches % launch.dp:
            continue
        if not has_experts and launch.etp != launch.tp:
            continue
        try:
            ReferenceLayout.for_launch(str(reference), launch)
            dispatcher = "alltoall" if "alltoall" in " ".join(flags) else "allgather"
            reference.check_model(types.SimpleNamespace(moe_token_dispatcher_type=dispatcher), launch)
        except DeterminismError:
            continue
        options = [
            f"--{_FLAGS[axis]}-parallel-size {size}"
            for axis, size in {**own, "pp": pp}.items()
            if axis != "dp"
        ]
        with contextlib.suppress(DeterminismError):
            check_virtual_stages(reference, launch, 2)
            options.append(
                sometimes(0.5 * (pp > 1 and layers == 4), "--num-layers-per-virtual-pipeline-stage 1")
            )
        overlap, sharded = sometimes(0.4, "--overlap-grad-reduce --ddp-bucket-size 2000"), rng.random() < 0.5
        options += [overlap, "--use-distributed-optimizer" * sharded]
        options.append(sometimes(0.5 * bool(overlap and sharded), "--overlap-param-gather"))
        found = at_the_reference if each[1:5] == (tp, cp, ep, etp) else below
        found.append(Launch(stage * pp, " ".join(filter(None, options))))
    others = (rng.choice(below or at_the_reference) for _ in range(2))
    return Job(" ".join(filter(None, flags)), rng.choice(at_the_reference), *others)


def compare(job, folder):
    """One layout trains straight through. A second saves midway, and a third goes on from there."""

    def run(name, flags=""):
        launch = getattr(job, name)
        return logged(folder / name, launch.ranks, f"{job.flags} {launch.flags} {flags}")

    straight = run("straight")
    moved = run("saving", f"--save {folder}/saves --save-interval {SAVED} --exit-interval {SAVED}")
    moved += run("resuming", f"--load {folder}/saves")
    assert len(straight) == STEPS and len({line["state"] for line in straight}) > 1
    for left, right in zip(straight, moved, strict=True):
        differences = {
            name: (left.get(name), right.get(name))
            for name in left.keys() | right.keys()
            if repr(left.get(name)) != repr(right.get(name))
        }
        assert not differences, f"step {left['step']} of {job}"
