"""What to measure: the recipes, and the variants that each is run in. Nothing here imports torch."""

import argparse
import dataclasses
import math
from collections.abc import Sequence

from megatron_det import determinism
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.trainer import arguments

DEFAULT = "default"

# A step takes half a second or more, nearly all of it in the model's arithmetic.
_DENSE = {
    "cpu": "--num-layers 4 --hidden-size 256 --num-attention-heads 4 --seq-length 256 --micro-batch-size 4",
    "cuda": "--num-layers 4 --hidden-size 2048 --num-attention-heads 16 --seq-length 1024 --micro-batch-size 4 "
    "--vocab-size 8192 --bf16",
}
_EXPERTS = "--num-experts 8 --moe-router-topk 2 --moe-aux-loss-coeff 0.01 --disable-bias-linear"
RECIPES = {
    "dense": _DENSE,
    "moe": {
        "cpu": f"{_DENSE['cpu']} {_EXPERTS} --moe-ffn-hidden-size 512",
        "cuda": f"{_DENSE['cuda']} {_EXPERTS} --moe-ffn-hidden-size 1024",
    },
    # Nearly all of this one's time is the host's, as on a GPU whose kernels are short.
    "tiny-layers": dict.fromkeys(
        _DENSE, "--num-layers 32 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 1"
    ),
}
DEFAULT_RECIPES = ("dense", "moe")
_MICROBATCHES_A_RANK = {"cpu": 2, "cuda": 32}
_NOT_IN_A_BENCHMARK = ("save", "load", "tensorboard_dir", "exit_interval", "audit_kernels")


@dataclasses.dataclass(frozen=True)
class Variant:
    """One way to run a recipe. All but default mode keep a run record."""

    guarantee: Guarantee = Guarantee.NONE
    trace: bool = False
    portable_cpu: bool = False
    reference_layout: str | None = None
    spot_check: int = 0

    @property
    def name(self) -> str:
        base = self.guarantee.label if self.guarantee else DEFAULT
        base = f"reference-layout({self.reference_layout})" if self.reference_layout else base
        base += "+spot-check" * bool(self.spot_check)
        return base + "+trace" * self.trace + "+portable-cpu" * self.portable_cpu

    def flags(self, run_dir: object) -> list[str]:
        """Ours, for a script."""
        found = [self.guarantee.flag, "--run-dir", str(run_dir)] if self.guarantee else []
        found += ["--reference-layout", self.reference_layout] if self.reference_layout else []
        return found + ["--trace"] * self.trace + ["--portable-cpu"] * self.portable_cpu


@dataclasses.dataclass(frozen=True)
class Plan:
    variants: Sequence[Variant]
    """Default mode comes first."""
    recipes: dict[str, list[argparse.Namespace]]
    """For each recipe, the trainer's flags in each variant."""
    ranks: int
    rounds: int
    warmup: int
    profile_rounds: int
    script: Sequence[str] = ()
    """With its arguments, in place of the trainer. It is then the one recipe, which has no flags."""


def choose_variants(
    named: Sequence[Guarantee],
    *,
    trace: bool,
    portable_cpu: bool,
    reference_layout: str | None = None,
    spot_check: int = 0,
) -> list[Variant]:
    """Default mode, the named guarantees, the reference layout, and the last of them again with each extra."""
    if not named and not reference_layout:
        named = [Guarantee.COLLECTIVES] if trace or portable_cpu or spot_check else list(Guarantee)[1:]
    variants = [Variant(), *map(Variant, sorted(named))]
    if reference_layout:
        variants.append(Variant(Guarantee.LAYOUT, reference_layout=reference_layout))
    last = variants[-1]
    if trace:
        variants.append(dataclasses.replace(last, trace=True))
    if portable_cpu:
        variants.append(dataclasses.replace(last, portable_cpu=True))
    if spot_check:
        variants.append(dataclasses.replace(last, spot_check=spot_check))
    return variants


def parse_overrides(flags: Sequence[str]) -> argparse.Namespace:
    parser = arguments.build_parser("megatron-det bench step")
    args = parser.parse_args(flags)
    for name in _NOT_IN_A_BENCHMARK:
        if getattr(args, name):
            flag = "--" + name.replace("_", "-")
            raise InputError(f"{flag} has no use in a benchmark, which times steps alone. Drop it.")
    return args


def trainer_flags(
    recipe: str, overrides: Sequence[str], variant: Variant, device: str, ranks: int
) -> argparse.Namespace:
    """The flags of `pretrain` for one variant. Raises `InputError` if the trainer would refuse them."""
    args = parse_overrides([*RECIPES[recipe][device].split(), "--lr", "1e-4", *overrides])
    args.trace, args.portable_cpu, args.spot_check = variant.trace, variant.portable_cpu, variant.spot_check
    if not variant.trace:
        args.trace_steps = args.trace_ranks = args.trace_operators = args.capture = None
    grid, args.gradient_grid, args.reference_layout = args.gradient_grid, None, None
    try:
        if args.global_batch_size is None:
            pp, dp = args.pipeline_model_parallel_size, arguments.complete(args, ranks).data_parallel_size
            each = math.ceil(_MICROBATCHES_A_RANK[device] / pp) * pp
            args.global_batch_size = args.micro_batch_size * each * dp
        if variant.guarantee:
            setattr(args, variant.guarantee.attribute, True)
        if variant.guarantee >= Guarantee.LAYOUT:
            args.gradient_grid, args.reference_layout = grid, variant.reference_layout
        complete = arguments.complete(args, ranks)
        if variant.guarantee:
            determinism.check(complete).raise_if_refused()
    except InputError as error:
        raise InputError(
            f"the {recipe} recipe cannot run as {variant.name}: {error}\n"
            "To measure less, name a --recipe or a guarantee's flag."
        ) from None
    return args
