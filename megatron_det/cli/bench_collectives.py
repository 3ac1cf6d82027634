"""`megatron-det bench collectives`."""

import argparse
import dataclasses
import re
from collections.abc import Sequence

from megatron_det.cli.output import parser_for, print_json, print_table
from megatron_det.launch.launcher import is_one_rank_of_a_job, run_job
from megatron_det.runtime.flags import count
from megatron_det.text import count_of

_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "int64": "int64"}


def _sizes(text: str) -> list[int]:
    matches = [
        re.fullmatch(r"([1-9][0-9]*) ?(?:([KMG])i?)?B?", size.strip(), re.I) for size in text.split(",")
    ]
    if not all(matches):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of sizes such as 512,1KiB,32MiB")
    return [int(match[1]) * _UNITS[(match[2] or "").upper()] for match in matches if match]


def _size_text(size: int) -> str:
    unit = next(unit for unit in "GMK" if size >= _UNITS[unit]) if size >= 1 << 10 else ""
    return f"{size / _UNITS[unit]:.4g} {unit}{'i' * bool(unit)}B"


def main(argv: Sequence[str]) -> int:
    parser = parser_for(
        "bench collectives",
        "Time native, gather-and-fold and fixed-order sums, interleaved in one run.",
        "Example:\n  megatron-det bench collectives --nproc 2 --sizes 1KiB,1MiB --samples 3",
    )
    add = parser.add_argument
    add(
        "--nproc",
        type=int,
        metavar="N",
        help="start N local ranks (default: 2); omit under torchrun or Slurm",
    )
    add("--sizes", type=_sizes, default="1KiB,1MiB,32MiB", help="each rank's input (default: %(default)s)")
    add("--dtype", choices=_DTYPES, default="fp32")
    add(
        "--samples", type=count, default=18, metavar="N", help="timings of each method (default: %(default)s)"
    )
    args = parser.parse_args(argv)

    nproc = 2 if args.nproc is None and not is_one_rank_of_a_job() else args.nproc
    return run_job(_report, (args,), nproc, backend="native")


def _report(args: argparse.Namespace) -> None:
    import torch
    import torch.distributed as dist

    from megatron_det.bench.collectives import GATHER, NATIVE, OURS, measure
    from megatron_det.compat import stack

    torch.set_num_threads(1)
    backend, ranks = str(dist.get_backend()), dist.get_world_size()
    device = stack.device() if backend == "nccl" else torch.device("cpu")
    results = list(measure(args.sizes, getattr(torch, _DTYPES[args.dtype]), device, args.samples))
    if dist.get_rank() != 0:
        return
    if args.json:
        setting = {"backend": backend, "ranks": ranks, "dtype": args.dtype, "samples": args.samples}
        print_json({**setting, "results": [dataclasses.asdict(result) for result in results]})
        return
    samples = count_of(args.samples, "sample")
    print(f"{count_of(ranks, 'rank')} on {backend}, {args.dtype}: the median of {samples}\n")
    print_table(
        ["operation", "size", "method", "time", "against native", "peak scratch", "out of a node"],
        (
            [
                result.operation,
                _size_text(result.bytes),
                method,
                f"{result.seconds[method] * 1e3:.3f} ms",
                f"{result.ratio[method]:.2f}x",
                _size_text(result.scratch_bytes[method]) if method != NATIVE else "-",
                _size_text(result.bytes_between_nodes) if method == OURS else "-",
            ]
            for result in results
            for method in (NATIVE, GATHER, OURS)
            if method in result.seconds
        ),
    )
