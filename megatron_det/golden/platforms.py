"""Naming the platform that a set of golden values belongs to, and finding the nearest set."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PORTABLE = "x86-64-avx2"
FOLDER = "golden_values"


def platform_key(fingerprint: Mapping[str, Any]) -> str:
    """The device and the minor versions that do the arithmetic, as in "x86-64-avx2_torch-2.13_mcore-0.16".

    A driver, a patch release or a CPU model under the portable profile makes no new platform: if one of
    those moves a bit, the case should fail.
    """
    versions = {"torch": "torch", "mcore": "megatron_core"}
    if fingerprint.get("portable_cpu"):
        device = PORTABLE
    elif fingerprint.get("device", "cpu") == "cpu":
        device = f"{fingerprint.get('cpu')} {fingerprint.get('instruction_set')}"
    else:
        device, versions["te"] = fingerprint["device"], "transformer_engine"
    if fingerprint.get("kernels") == "stand-ins":
        versions["te-stand-ins"] = "transformer_engine"
    parts = [device]
    for label, name in versions.items():
        if minor := re.match(r"[0-9]+\.[0-9]+", str(fingerprint.get(name))):
            parts.append(f"{label}-{minor[0]}")
    return "_".join("-".join(re.findall(r"[a-z0-9.]+", part.lower())) for part in parts)


def default_root(case: Path) -> Path:
    """The nearest `golden_values` above the case, or else the one in the current folder."""
    return next((up / FOLDER for up in case.parents if (up / FOLDER).is_dir()), Path.cwd() / FOLDER)


def nearest(folder: Path, key: str) -> Path | None:
    """The set most like `key`: by device, then by Megatron's version, then by torch's."""

    def distance(path: Path) -> tuple[Any, ...]:
        device = path.stem.partition("_")[0]
        gaps = [abs(_version(path.stem, name) - _version(key, name)) for name in ("mcore", "torch")]
        return device != key.partition("_")[0], device == PORTABLE, *gaps, path.name

    return min(folder.glob("*.json"), key=distance, default=None)


def _version(key: str, name: str) -> int:
    match = re.search(rf"_{name}-([0-9]+)\.([0-9]+)", key)
    return 1000 * int(match[1]) + int(match[2]) if match else 0
