"""The manifest's generated data: each known Megatron release's kernels, and which cases passed on which GPU.

`scripts/update_kernel_data.py` writes both files.
"""

import functools
import json
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
RELEASES = Path(__file__).with_name("releases.json")
GPU_RUNS = Path(__file__).with_name("gpu_runs.json")

Digests = dict[tuple[str, str], str]


def read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))["data"]


@functools.cache
def releases() -> dict[str, Digests]:
    """For each release, the digest of each kernel by source and name."""
    return {
        version: {
            (source, name): digest
            for source, kernels in files.items()
            for name, _, digest in (kernel.partition("=") for kernel in kernels.split())
        }
        for version, files in read(RELEASES).items()
    }


@functools.cache
def gpu_runs() -> list[dict[str, Any]]:
    """Each has a `platform` and `passed`, which maps a case to the digest that our own kernel had, if any."""
    return read(GPU_RUNS)
