"""Seeing Triton's launches, and running Megatron's launchers under Triton's interpreter. For Triton 3."""

import contextlib
import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from megatron_det.compat import probes
from megatron_det.compat.patches import Patches


@contextlib.contextmanager
def launches(listener: Callable[[Any], None]) -> Iterator[None]:
    """Pass `listener` the Python function of each Triton kernel that any thread launches in this block.

    Triton's own launch hook has the kernel's name alone, and is silent under the interpreter. Kernels that
    `torch.compile` generates or absorbs do not come this way.
    """

    def run_and_tell(run: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        listener(self.fn)
        return run(self, *args, **kwargs)

    with Patches() as patches:
        if probes.triton_version():
            kinds = [importlib.import_module("triton.runtime.jit").JITFunction]
            if interpreter := sys.modules.get("triton.runtime.interpreter"):
                kinds.append(interpreter.InterpretedFunction)
            for kind in kinds:
                patches.around(kind, "run")(run_and_tell)
        yield


def interpret(patches: Patches) -> None:
    """Let launchers that insist on a GPU run on CPU tensors. TRITON_INTERPRET=1 must be set from the start."""
    import torch
    from triton.runtime import autotuner, interpreter  # noqa: F401

    from megatron_det.cpu.devices import called_from

    assert os.environ.get("TRITON_INTERPRET") == "1"
    patches.set(torch.Tensor, "is_cuda", property(lambda self: called_from("megatron.")))
    patches.set(torch.cuda, "device", lambda device: contextlib.nullcontext())
    patches.set(torch.cuda, "get_device_capability", lambda device=None: (9, 0))
    properties = type("Properties", (), {"multi_processor_count": 4, "major": 9, "minor": 0})
    patches.set(torch.cuda, "get_device_properties", lambda device=None: properties)

    # There is no clock to choose by, and the largest blocks need the fewest programs.

    @patches.around(autotuner.Autotuner, "run")
    def run_largest(run: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        self.configs = [max(self.configs, key=lambda config: math.prod(config.kwargs.values()))]
        return run(self, *args, **kwargs)
