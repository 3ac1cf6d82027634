"""Where the sources of this package and of the installed Megatron are, found without importing Megatron."""

import functools
import importlib.util
from pathlib import Path

from megatron_det.errors import InputError
from megatron_det.files import read_text
from megatron_det.kernels.scan import Kernel, Kind, read_sources, scan
from megatron_det.kernels.syntax import Module

#: The folder that holds `megatron_det`: a checkout's root, or site-packages.
OWN_ROOT = Path(__file__).resolve().parents[2]


@functools.cache
def megatron_root() -> Path:
    """The folder that holds the `megatron` whose `core` an import would find."""
    spec = importlib.util.find_spec("megatron")
    for folder in (spec and spec.submodule_search_locations) or ():
        if Path(folder, "core", "__init__.py").is_file():
            return Path(folder).parent
    raise InputError("megatron-core is not installed. Run `pip install megatron-core`.")


@functools.cache
def module(name: str) -> Module | None:
    """A module of Megatron or of this package, parsed."""
    root = OWN_ROOT if name.startswith("megatron_det.") else megatron_root()
    stem = name.replace(".", "/")
    source = next((path for path in (f"{stem}/__init__.py", f"{stem}.py") if (root / path).is_file()), None)
    return Module(source, read_text(root / source)) if source else None


@functools.cache
def megatron_kernels() -> list[Kernel]:
    """Those of the packages that the wheel has. A checkout has more, which `kernels check PATH` reads."""
    folders = [megatron_root() / "megatron" / name for name in ("core", "training")]
    return scan(read_sources(megatron_root(), filter(Path.is_dir, folders)))


def own_kernels() -> list[Kernel]:
    """This package imports other packages only to probe and patch them, so those imports do not count."""
    return [
        k for k in scan(read_sources(OWN_ROOT, [OWN_ROOT / "megatron_det"])) if k.kind is not Kind.LIBRARY
    ]
