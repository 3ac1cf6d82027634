"""Refresh the kernel manifest's generated data. Run `make docs` afterwards."""

import argparse
import json
import sys
from collections.abc import Sequence

from megatron_det.compat import probes
from megatron_det.errors import InputError
from megatron_det.files import read_text
from megatron_det.kernels import installed, records


def record_release() -> None:
    kernels, version = installed.megatron_kernels(), str(probes.megatron_version())
    records.record_release(version, kernels)
    print(f"megatron-core {version}: recorded {len(kernels)} kernels")


def record_gpu_run(path: str) -> None:
    try:
        passed, lost = records.record_gpu_run(json.loads(read_text(path)))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    print(f"{path}: {passed} cases passed, and {lost} lost an earlier pass")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("release", help="record the source digests of the installed megatron-core")
    gpu_run = commands.add_parser("gpu-run", help="record which cases passed on a GPU")
    gpu_run.add_argument(
        "reports", nargs="+", metavar="FILE", help="from `megatron-det kernels replay --json`"
    )
    args = parser.parse_args(argv)
    try:
        if args.command == "release":
            record_release()
        for path in getattr(args, "reports", ()):
            record_gpu_run(path)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
