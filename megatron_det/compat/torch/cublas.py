"""Keeping `CUBLAS_WORKSPACE_CONFIG` from costing host time. For torch 2.11 and 2.12; later ones parse it once.

Where the variable is set, those compile a regular expression for every cuBLAS call. It only sizes the workspace that
torch gives each handle and stream, and one for each stream is what cuBLAS asks for to repeat its bits. Transformer
Engine passes workspaces of its own to cuBLASLt.
"""

import os

from megatron_det.compat import probes, started
from megatron_det.compat.patches import Patches

VARIABLE = "CUBLAS_WORKSPACE_CONFIG"
_32_MIB = ":4096:8"
# Where that is torch's own size. With another size cuBLAS would pick other kernels, and the bits would change.
_CHIPS = {"2.11": {"sm_90"}, "2.12": {"sm_90", "sm_100", "sm_103", "sm_120", "sm_121"}}


def hide_a_redundant_variable(patches: Patches) -> None:
    """Where it names torch's own size, take it from C's environment. `os.environ`, and so the record, keeps it."""
    import torch

    version = str(torch.__version__)
    # A build from before the release may not have its sizes yet.
    release = "2.11" if version.startswith(("2.12.0a", "2.12.0.dev")) else version[:4]
    chips = set(probes.cuda_chips())
    is_redundant = os.environ.get(VARIABLE) == _32_MIB and chips and chips <= _CHIPS.get(release, set())
    if is_redundant and not started.blas_may_have_started():  # every handle must start from one environment
        os.unsetenv(VARIABLE)
        patches.on_undo(_show)


def _show() -> None:
    if VARIABLE in os.environ:
        os.putenv(VARIABLE, os.environ[VARIABLE])
