"""The functions that open a file in compiled code, where Python's audit hooks do not see it."""

import functools
from collections.abc import Callable
from typing import Any

from megatron_det.compat.imports import when_imported
from megatron_det.compat.patches import Patches

# Module: its functions that take the file as their second argument, after `self` or the tensors.
_WRITERS = {
    "torch": (
        "_C.PyTorchFileWriter.__init__",  # torch.save, torch.export.save and torch.package
        "_C.ScriptModule.save",
        "_C.ScriptModule._save_for_mobile",
        "_C.ScriptFunction.save",
        "_C._autograd._ProfilerResult.save",
    ),
    "safetensors": ("serialize_file",),
    "safetensors.torch": ("serialize_file",),
    "safetensors.numpy": ("serialize_file",),
    "pyarrow.parquet": ("ParquetWriter.__init__",),
}


def before_writing(check: Callable[[Any], None], patches: Patches) -> None:
    """Call `check(file)` before each of them."""

    def checked(write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        check(args[1] if len(args) > 1 else kwargs.get("filename") or kwargs.get("where"))
        return write(*args, **kwargs)

    def patch(names: tuple[str, ...], module: Any) -> None:
        for *path, name in (each.split(".") for each in names):
            owner = functools.reduce(lambda outer, part: getattr(outer, part, None), path, module)
            if hasattr(owner, name) and owner is not None:
                patches.around(owner, name)(checked)

    for module, names in _WRITERS.items():
        when_imported(patches, module, functools.partial(patch, names))
