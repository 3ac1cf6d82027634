"""Imported once by the fork server, so that each rank of a CPU test starts with Megatron loaded."""

import contextlib

from megatron_det.adapters import megatron_training
from megatron_det.compat.patches import Patches
from megatron_det.cpu.startup import preload
from megatron_det.errors import DeterminismError

preload()
with contextlib.suppress(DeterminismError), Patches() as patches:  # `attach` will say so, if it is called
    megatron_training.load(patches)
