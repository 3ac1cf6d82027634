"""`megatron-det bench step`: the performance gate."""

import argparse
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_det.bench import jobs, nsight, plan
from megatron_det.bench.summary import DEFAULT_LIMIT, SHORTEST_STEP, Row, summarise
from megatron_det.cli import DIFFERS, HOLDS
from megatron_det.cli.output import parser_for, print_json, print_table
from megatron_det.compat import stack
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee, add_determinism_args
from megatron_det.launch import launcher
from megatron_det.runtime.flags import add_nproc, count, split_flags, whole
from megatron_det.text import count_of

_LONGEST_NAME = 80
_NOT_FOR_A_SCRIPT = {"--save", "--load", "--exit-interval", "--train-samples", "--tensorboard-dir"}

_DESCRIPTION = """\
Time a training step in default mode and under each named guarantee (all three if none is named),
interleaved. --reference-layout names one more. The flags of `megatron-det pretrain` override the
recipe. A SCRIPT on megatron.training, with its flags, takes the recipe's place."""

_EPILOG = """\
Exit status: 0 every ratio is within --max-ratio, 1 one is above it, 2 unusable input.

Example:
  megatron-det bench step --recipe tiny-layers --num-layers 2 --deterministic-mode --profile-rounds 0"""


def _ratio(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a ratio such as 1.05, which allows 5% more time")


def _parser() -> argparse.ArgumentParser:
    parser = parser_for(
        "bench step",
        _DESCRIPTION,
        _EPILOG,
        usage="%(prog)s [--nproc N] [GUARANTEE FLAGS] [--max-ratio R] [OPTIONS] [SCRIPT] [FLAGS]",
    )
    add_nproc(parser)
    add_determinism_args(parser)
    add = parser.add_argument
    add("--trace", action="store_true", help="also measure a traced run")
    add("--portable-cpu", action="store_true", help="also measure the portable profile, outside the gate")
    add("--max-ratio", type=_ratio, metavar="R", help=f"fail above this ratio (default: {DEFAULT_LIMIT})")
    add("--recipe", choices=plan.RECIPES, action="append", help="default: dense and moe")
    add("--rounds", type=count, default=12, metavar="N", help="timed steps of each variant (default: 12)")
    add("--warmup", type=count, default=2, metavar="N", help="steps before those (default: 2)")
    add(
        "--profile-rounds",
        type=whole,
        metavar="N",
        help="steps under torch's profiler, after the timed ones (default: 3, or 1 on a GPU)",
    )
    add("--top", type=whole, default=5, metavar="N", help="leaderboard rows of each kind (default: 5)")
    add = parser.add_argument_group("reports of Nsight Systems, in place of a run").add_argument
    add(
        "--nvtx-sum",
        nargs="+",
        metavar="CSV",
        help="default mode's and another's, or one of a whole bench step",
    )
    add("--step-range", metavar="NAME", help="the range around a step in those reports (default: step)")
    return parser


def main(argv: Sequence[str]) -> int:
    args, overrides = _parser().parse_known_args(argv)
    limit = args.max_ratio or DEFAULT_LIMIT
    if args.nvtx_sum:
        if unused := overrides + ["--nproc"] * bool(args.nproc):
            raise InputError(f"--nvtx-sum reads reports and runs nothing. Drop {' '.join(unused)}.")
        rows = nsight.compare_reports(args.nvtx_sum, args.step_range, args.max_ratio, args.top)
        return _report({"reports": args.nvtx_sum}, rows, limit, args.json)
    if args.step_range:
        raise InputError("--step-range needs --nvtx-sum.")

    ours, script = split_flags(overrides)
    if not script or script[0].startswith("-"):
        ours, script = plan.parse_overrides(overrides), []
    run_dir, (chosen, device) = ours.run_dir, _plan(args, overrides, ours.reference_layout, script)
    samples = jobs.run(chosen, run_dir)
    if samples is None:
        return HOLDS
    recipes = {
        name: {
            "flags": " ".join(script or [plan.RECIPES[name][device], *overrides]),
            "parameters": samples[name][0][0]["parameters"],
            "tokens": samples[name][0][0]["tokens"],
        }
        for name in chosen.recipes
    }
    setting = {"device": device, "ranks": chosen.ranks, "rounds": args.rounds, "recipes": recipes}
    return _report(setting, summarise(chosen, samples, limit, args.top), limit, args.json)


def _plan(
    args: argparse.Namespace, overrides: list[str], reference: str | None, script: list[str]
) -> tuple[plan.Plan, str]:
    ranks, device = launcher.world_size(args.nproc), "cuda" if stack.gpu_in_use() else "cpu"
    named = [level for level in list(Guarantee)[1:] if getattr(args, level.attribute)]
    spot_check = 0 if script else plan.parse_overrides(overrides).spot_check
    variants = plan.choose_variants(
        named,
        trace=args.trace,
        portable_cpu=args.portable_cpu,
        reference_layout=reference,
        spot_check=spot_check,
    )
    if script:
        if not Path(script[0]).is_file():
            raise InputError(
                f"{script[0]} is not a script. Give its path, or flags of `megatron-det pretrain`."
            )
        if unused := sorted({word.partition("=")[0] for word in script} & _NOT_FOR_A_SCRIPT) + (
            args.recipe or []
        ):
            raise InputError(
                f"{unused[0]} has no use in a script's benchmark, which times steps alone. Drop it."
            )
        name = Path(script[0]).stem
        return plan.Plan(variants, {name: []}, ranks, args.rounds, args.warmup, 0, script), device
    recipes = {
        name: [plan.trainer_flags(name, overrides, variant, device, ranks) for variant in variants]
        for name in args.recipe or plan.DEFAULT_RECIPES
    }
    profiled = {"cpu": 3, "cuda": 1}[device] if args.profile_rounds is None else args.profile_rounds
    return plan.Plan(variants, recipes, ranks, args.rounds, args.warmup, profiled if args.top else 0), device


def _report(setting: dict[str, Any], rows: list[Row], limit: float, as_json: bool) -> int:
    gated = [row for row in rows if row.holds is not None]
    holds = all(row.holds for row in gated)
    if as_json:
        results = [dataclasses.asdict(row) for row in rows]
        print_json({"holds": holds if gated else None, "max_ratio": limit, **setting, "results": results})
    else:
        _print_leaderboards(rows)
        if "recipes" in setting:
            _print_ratios(setting, rows)
        _print_verdict(gated, limit)
    return HOLDS if holds else DIFFERS


def _title(row: Row) -> str:
    return f"{row.recipe} {row.variant}".strip()


def _print_leaderboards(rows: list[Row]) -> None:
    for row in filter(lambda row: row.leaderboard, rows):
        print(f"{_title(row)}: where the extra time goes\n")
        print_table(
            ["extra ms", "ms", "default ms", "calls", "default calls", "kind", "name"],
            (
                [
                    f"{entry.extra_seconds * 1e3:+.1f}",
                    f"{entry.seconds * 1e3:.1f}",
                    f"{entry.default_seconds * 1e3:.1f}",
                    entry.calls,
                    entry.default_calls,
                    entry.kind,
                    ascii(entry.name[:_LONGEST_NAME])[1:-1],
                ]
                for entry in row.leaderboard
            ),
        )
        print()


def _print_ratios(setting: dict[str, Any], rows: list[Any]) -> None:
    ranks, rounds = count_of(setting["ranks"], "rank"), count_of(setting["rounds"], "round")
    print(f"{ranks} on {setting['device']}, the median of {rounds}")
    for name, recipe in setting["recipes"].items():
        print(f"{name}: {recipe['parameters']:,} parameters on rank 0, {recipe['tokens']:,} tokens a step")
    print()
    interval = f"{rows[0].ratio.confidence:.0%} interval"
    print_table(
        [
            "recipe",
            "variant",
            "default",
            "step",
            "ratio",
            interval,
            "extra B/param",
            "at the peak",
            "scratch",
        ],
        (
            [
                row.recipe,
                row.variant,
                f"{row.default_seconds:.3f} s",
                f"{row.seconds:.3f} s",
                f"{row.ratio.value:.3f}",
                f"{row.ratio.low:.3f} to {row.ratio.high:.3f}",
                f"{row.extra_bytes_per_parameter['held']:.2f}",
                f"{row.extra_bytes_per_parameter['peak']:.2f}",
                f"{row.scratch_bytes / 2**20:.1f} MiB",
            ]
            for row in rows
        ),
    )
    print()
    if min(row.default_seconds for row in rows) < SHORTEST_STEP:
        print(f"A step under {SHORTEST_STEP} s overstates fixed costs. Raise --global-batch-size.")


def _print_verdict(gated: list[Any], limit: float) -> None:
    for row in gated:
        if row.ratio.low is not None and row.ratio.low <= limit < row.ratio.high:
            print(f"{_title(row)}: the limit is inside the interval. More --rounds would settle it.")
    for row in gated:
        if not row.holds:
            print(f"FAIL: {_title(row)} takes {row.ratio.value:.3f}x default mode's time, above {limit:g}x.")
    if not gated:
        print("Nothing was gated: name the range around a step with --step-range.")
    elif all(row.holds for row in gated):
        print(f"OK: the highest ratio is {max(row.ratio.value for row in gated):.3f}, within {limit:g}.")
