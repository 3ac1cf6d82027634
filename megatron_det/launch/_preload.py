"""Imported once by the fork server, so that each rank of a CPU test starts with Megatron loaded."""

import contextlib

from megatron_det.compat import classes
from megatron_det.cpu.startup import preload

preload()  # before any import of Megatron, after which it does nothing

from megatron_det.adapters import megatron_training  # noqa: E402
from megatron_det.compat.megatron import scripts  # noqa: E402
from megatron_det.compat.patches import Patches  # noqa: E402
from megatron_det.errors import DeterminismError  # noqa: E402

with contextlib.suppress(DeterminismError), Patches() as patches:  # `attach` will say so, if it is called
    megatron_training.load(patches)
scripts.skip_help_texts(Patches())
classes.freeze()
