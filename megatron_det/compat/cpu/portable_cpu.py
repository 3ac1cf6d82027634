"""The portable CPU profile: the same bits on every x86-64 CPU with AVX2, Intel or AMD.

torch, MKL and oneDNN each pick kernels by the CPU that they find, and the kernels round differently. The
profile pins one choice for each. It applies to every torch version. Importing this module does not import torch.
"""

import os
import platform
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError

if TYPE_CHECKING:
    import torch

FLAG = "--portable-cpu"
VARIABLES = {
    "ATEN_CPU_CAPABILITY": "avx2",  # the vector width decides how a sum is split
    "MKL_CBWR": "COMPATIBLE",  # the only branch that MKL also takes on other vendors' CPUs
    "OMP_NUM_THREADS": "1",
}

_patches = Patches()


def is_available() -> bool:
    """Whether this is an x86-64 Linux machine whose CPU has AVX2 and FMA."""
    try:
        features = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False
    return platform.machine() == "x86_64" and {"avx2", "fma"} <= features


def is_enabled() -> bool:
    return bool(_patches)


def enable() -> None:
    """Switch the profile on, for this process and those forked from it. Idempotent.

    Call it before importing torch, unless the process was started with `VARIABLES` set.
    """
    if _patches:
        return
    if problems := _problems():
        raise DeterminismError(problems)
    os.environ.update(VARIABLES)
    import torch

    if stack.gpu_in_use():
        raise DeterminismError(
            f"{FLAG} is for the CPU, and this run would use a GPU. Drop it, or export CUDA_VISIBLE_DEVICES= (empty)."
        )
    found = torch.backends.cpu.get_cpu_capability()
    if found != "AVX2" or not torch.backends.mkl.is_available():
        blas = "with" if torch.backends.mkl.is_available() else "without"
        raise DeterminismError(
            f"{FLAG} needs torch's AVX2 kernels and MKL, and torch is running {found} kernels {blas} MKL. "
            "Install torch's own wheel, and switch the profile on before torch computes anything."
        )
    torch.set_num_threads(1)
    onednn = bool(torch.backends.mkldnn.enabled)
    _set_onednn(False)
    _patches.on_undo(lambda: _set_onednn(onednn))
    round_square_roots_correctly(_patches)


def disable() -> None:
    """Undo the patches. torch and MKL keep the kernels that they have chosen."""
    _patches.undo()


def _problems() -> list[str]:
    if not is_available():
        return [f"{FLAG} needs Linux on an x86-64 CPU with AVX2, which this machine is not. Drop it."]
    problems = []
    for name, value in VARIABLES.items():
        if (found := os.environ.get(name)) is None and "torch" in sys.modules:
            problems.append(
                f"{FLAG} needs {name}={value}, and it is too late to set it, because torch is imported. Export it."
            )
        elif found is not None and found.strip().lower() != value.lower():
            problems.append(f"{name}={found}: {FLAG} needs {value}, or the bits change. Unset {name}.")
    return problems


def _set_onednn(enabled: bool) -> None:
    import torch

    torch.backends.mkldnn.enabled = enabled  # type: ignore[assignment]


def round_square_roots_correctly(patches: Patches) -> None:
    """Replace MKL's square root, whose last bit depends on the vendor even in its compatible branch.

    The kernels are replaced in the dispatcher, so that optimizers, backward and C++ callers get them too.
    """
    import torch

    def with_half_as_root(name: str, root: Any) -> Any:
        real = torch.library.get_kernel(f"aten::{name}", "CPU")

        def power(keys: Any, tensor: torch.Tensor, exponent: Any, **out: Any) -> Any:
            if exponent == 0.5 and not isinstance(exponent, complex) and tensor.is_floating_point():
                return root(tensor, **out)
            return real.call_boxed(keys, tensor, exponent, **out)

        return power

    def replacing(name: str) -> Any:
        real = torch.library.get_kernel(f"aten::{name}", "CPU")

        def root(keys: Any, tensor: torch.Tensor, **out: Any) -> Any:
            exact = None if tensor.is_complex() else _ieee_root(tensor)
            # The real kernel checks the arguments, and shapes the result.
            result = real.call_boxed(keys, tensor, **out)
            return result if exact is None else result.copy_(exact)

        return root

    library = torch.library.Library("aten", "IMPL")
    patches.on_undo(library._destroy)
    kernels = {name: replacing(name) for name in ("sqrt", "sqrt_", "sqrt.out")}
    # torch sends x ** 0.5 to the same MKL function, without passing through the dispatcher.
    kernels["pow.Tensor_Scalar"] = with_half_as_root("pow.Tensor_Scalar", torch.sqrt)
    kernels["pow.Tensor_Scalar_out"] = with_half_as_root("pow.Tensor_Scalar_out", torch.sqrt)
    kernels["pow_.Scalar"] = with_half_as_root("pow_.Scalar", torch.sqrt_)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is overridden
        for name, kernel in kernels.items():
            library.impl(name, kernel, "CPU", with_keyset=True)


def _ieee_root(tensor: "torch.Tensor") -> "torch.Tensor":
    """numpy uses the CPU's square-root instruction, whose result IEEE 754 fixes."""
    import numpy
    import torch

    wide = tensor.detach() if tensor.dtype == torch.float64 else tensor.detach().float()
    with numpy.errstate(invalid="ignore"):
        return torch.from_numpy(numpy.asarray(numpy.sqrt(wide.numpy())))
