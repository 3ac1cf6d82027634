"""`megatron-det bench counts`."""

import dataclasses
from collections.abc import Sequence

from megatron_det.cli import HOLDS
from megatron_det.cli.output import parser_for, print_json, print_table
from megatron_det.errors import InputError
from megatron_det.runtime.flags import count
from megatron_det.text import count_of
from megatron_det.trainer import arguments

_RECIPES = {
    "llama-8b": "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --swiglu "
    "--group-query-attention --num-query-groups 8 --vocab-size 128256 --untie-embeddings-and-output-weights "
    "--disable-bias-linear --position-embedding-type rope --normalization RMSNorm",
    # Nearly all of its buckets are of Megatron's smallest size, so it has the most.
    "gpt-8b": "--num-layers 39 --hidden-size 4096 --num-attention-heads 32 --vocab-size 50304",
}

_DESCRIPTION = """\
Count what one rank launches, sends and holds while det_nccl sums a step's gradients. Megatron makes
the buckets, on meta tensors, and the streams are simulated, so this needs no GPU and times nothing.
The flags of `megatron-det pretrain` override the recipe."""

_EPILOG = """\
Example:
  megatron-det bench counts --world-size 16 --num-layers 2 --use-distributed-optimizer --overlap-grad-reduce"""


def main(argv: Sequence[str]) -> int:
    parser = parser_for("bench counts", _DESCRIPTION, _EPILOG, usage="%(prog)s [OPTIONS] [FLAGS]")
    add = parser.add_argument
    add("--world-size", type=count, default=64, metavar="N", help="the job's ranks (default: 64)")
    add(
        "--ranks-per-node",
        type=count,
        nargs="+",
        default=[8],
        metavar="N",
        help="how many share NVLink (default: 8)",
    )
    add("--recipe", choices=_RECIPES, default="llama-8b", help="default: %(default)s")
    args, overrides = parser.parse_known_args(argv)
    batch = ["--micro-batch-size", "1", "--global-batch-size", str(args.world_size)]
    flags = [*_RECIPES[args.recipe].split(), "--bf16", *batch, *overrides]
    given = arguments.build_parser(parser.prog).parse_args(flags)
    if (given.layout_invariant or given.reference_layout) and given.reference_layout != "current":
        raise InputError(
            "Away from its reference layout a job sums integers with NCCL's own kernels, which are not counted here. "
            "Pass --reference-layout current."
        )
    job = arguments.complete(given, args.world_size)

    from megatron_det.bench import counts

    report = counts.count(job, args.ranks_per_node)
    if args.json:
        print_json(dataclasses.asdict(report))
        return HOLDS
    print(
        f"DP={report.data_parallel_size}: {report.parameters:,} parameters on rank 0, in "
        f"{count_of(report.buckets, 'bucket')} of up to {_mib(report.largest_bucket_bytes)}, with "
        f"{_mib(report.scratch_bytes)} of scratch. These are a step's counts, and not timings.\n"
    )
    print_table(
        [
            *("ranks a node", "symmetric memory", "sends and receives", "our kernels"),
            *("native collectives", "host waits", "sent", "device memory"),
        ],
        (
            [
                row.ranks_per_node,
                "yes" if row.symmetric_memory else "no",
                *(
                    f"{n:,}"
                    for n in (row.sends_and_receives, row.kernels, row.native_collectives, row.host_waits)
                ),
                _mib(row.bytes_sent),
                _mib(row.device_bytes),
            ]
            for row in report.results
        ),
    )
    return HOLDS


def _mib(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB"
