"""`megatron-det bench SUBJECT`. Each subject is a module `bench_SUBJECT` with `main(argv) -> exit status`."""

import argparse
import importlib
from collections.abc import Sequence

_SUBJECTS = {
    "collectives": "native, gather-and-fold and fixed-order sums",
    "counts": "what det_nccl launches, sends and holds for a model's gradients, counted without a GPU",
    "record": "the kernels and host waits that the run record adds on a GPU, counted without one",
    "step": "a training step under each guarantee, against default mode: the performance gate",
}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="megatron-det bench",
        description="Measure the cost of determinism.",
        epilog="Example:\n  megatron-det bench collectives --nproc 2 --sizes 1KiB,1MiB --samples 3",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    subjects = parser.add_subparsers(dest="subject", required=True, metavar="SUBJECT")
    for name, summary in _SUBJECTS.items():
        subjects.add_parser(name, help=summary)
    subject = parser.parse_args(argv[:1]).subject
    return importlib.import_module(f"{__name__}_{subject}").main(argv[1:])
