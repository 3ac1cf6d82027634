"""Refresh the kernel manifest's generated data. Run `make docs` afterwards."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_det.compat import probes
from megatron_det.errors import InputError
from megatron_det.files import read_text, write_atomically
from megatron_det.kernels import installed
from megatron_det.kernels.entry import Mode
from megatron_det.kernels.records import FORMAT_VERSION, GPU_RUNS, RELEASES, gpu_runs, read


def _write(path: Path, data: object) -> None:
    write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, "data": data}, indent=1) + "\n")
    gpu_runs.cache_clear()


def merge_gpu_run(report: Mapping[str, Any]) -> tuple[int, int]:
    """Merge a report of `kernels replay --json`. Returns how many cases passed, and how many lost their pass."""
    try:
        if report["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"The report has format {report['format_version']}. Run `kernels replay` with this version."
            )
        if report["mode"] != Mode.GPU:
            raise InputError(f"The report's mode is {report['mode']}, which proves nothing about a GPU.")
        platform = {key: report["platform"][key] for key in ("device", "torch", "triton", "megatron-core")}
        outcomes = {case["id"]: (case["outcome"], case.get("digest", "")) for case in report["cases"]}
    except (KeyError, TypeError) as error:
        raise InputError(f"This is not a report of `kernels replay --json`: it lacks {error}.") from None
    before: dict[str, str] = next((run["passed"] for run in gpu_runs() if run["platform"] == platform), {})
    passed = {case: digest for case, (outcome, digest) in outcomes.items() if outcome == "same"}
    lost = {case for case in before if outcomes.get(case, ("skipped",))[0] not in ("same", "skipped")}
    kept = {case: digest for case, digest in sorted({**before, **passed}.items()) if case not in lost}
    others = [run for run in gpu_runs() if run["platform"] != platform]
    _write(GPU_RUNS, [*others, {"platform": platform, "passed": kept}])
    return len(passed), len(lost)


def record_release() -> None:
    kernels, version = installed.megatron_kernels(), str(probes.megatron_version())
    files: dict[str, str] = {}
    for kernel in kernels:
        files[kernel.source] = f"{files.get(kernel.source, '')} {kernel.name}={kernel.digest}".lstrip()
    _write(RELEASES, dict(sorted({**read(RELEASES), version: files}.items())))
    print(f"megatron-core {version}: recorded {len(kernels)} kernels")


def record_gpu_run(path: str) -> None:
    try:
        passed, lost = merge_gpu_run(json.loads(read_text(path)))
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
