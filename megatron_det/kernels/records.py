"""The manifest's generated data: each known Megatron release's kernels, and which cases passed on which GPU.

`scripts/update_kernel_data.py` writes both files.
"""

import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from megatron_det.errors import InputError
from megatron_det.files import write_atomically
from megatron_det.kernels.entry import Mode
from megatron_det.kernels.scan import Kernel

FORMAT_VERSION = 1
RELEASES = Path(__file__).with_name("releases.json")
GPU_RUNS = Path(__file__).with_name("gpu_runs.json")

Digests = dict[tuple[str, str], str]


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))["data"]


def _write(path: Path, data: object) -> None:
    write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, "data": data}, indent=1) + "\n")
    releases.cache_clear()
    gpu_runs.cache_clear()


@functools.cache
def releases() -> dict[str, Digests]:
    """For each release, the digest of each kernel by source and name."""
    return {
        version: {
            (source, name): digest
            for source, kernels in files.items()
            for name, _, digest in (kernel.partition("=") for kernel in kernels.split())
        }
        for version, files in _read(RELEASES).items()
    }


def record_release(version: str, kernels: Iterable[Kernel]) -> None:
    files: dict[str, str] = {}
    for kernel in kernels:
        files[kernel.source] = f"{files.get(kernel.source, '')} {kernel.name}={kernel.digest}".lstrip()
    _write(RELEASES, dict(sorted({**_read(RELEASES), version: files}.items())))


@functools.cache
def gpu_runs() -> list[dict[str, Any]]:
    """Each has a `platform` and `passed`, which maps a case to the digest that our own kernel had, if any."""
    return _read(GPU_RUNS)


def record_gpu_run(report: Mapping[str, Any]) -> tuple[int, int]:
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
