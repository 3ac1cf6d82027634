"""The two parts of a run that `verify --resume-at` interrupts. Nothing here imports torch.

It changes parsed arguments, since a script may have its own defaults for them.
"""

import os
from typing import Any

from megatron_det.checkpoints import save_folder
from megatron_det.runtime import outputs, request

SAVE_AT, RESUME = "MEGATRON_DET_SAVE_AT", "MEGATRON_DET_RESUME"
CHANGED = ("save", "save_interval", "exit_interval", "load", "ckpt_step")
"""The arguments in which the parts differ from a straight run, besides `FINE_TUNING`."""
FINE_TUNING = {
    "finetune": False,
    "no_load_optim": False,
    "no_load_rng": False,
    "override_ckpt_iteration": None,
}


def apply(args: Any) -> None:
    """Make this launch the part that the variables ask for, if any. Call it before `outputs.redirect`."""
    if (last := request.last_step()) is not None:
        args.exit_interval = last
    if not (prefix := os.environ.get(outputs.VARIABLE)):
        return
    saves = outputs.place(prefix, "save")
    if step := os.environ.get(SAVE_AT):
        args.save = args.save or saves
        args.save_interval = args.exit_interval = int(step)
    elif os.environ.get(RESUME) and args.load != saves:
        if args.load and not save_folder.is_same(args.load, args.save):
            # They describe how the job starts from another's checkpoint. One that resumes itself keeps them.
            vars(args).update({name: value for name, value in FINE_TUNING.items() if hasattr(args, name)})
        args.load, args.ckpt_step = saves, None
