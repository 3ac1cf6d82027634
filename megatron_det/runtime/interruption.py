"""The two parts of a run that `verify --resume-at` interrupts. Nothing here imports torch.

It changes parsed arguments, since a script may have its own defaults for them.
"""

from typing import Any

from megatron_det.checkpoints import save_folder
from megatron_det.runtime import outputs
from megatron_det.runtime.request_variable import Request

CHANGED = ("save", "save_interval", "exit_interval", "load", "ckpt_step")
"""The arguments in which the parts differ from a straight run, besides `FINE_TUNING`."""
FINE_TUNING = {
    "finetune": False,
    "no_load_optim": False,
    "no_load_rng": False,
    "override_ckpt_iteration": None,
}


def apply(args: Any) -> None:
    """Make this launch the part that the request asks for, if any. Call it before `outputs.redirect`."""
    asked = Request.current()
    if asked.last_step is not None:
        args.exit_interval = asked.last_step
    if not asked.prefix:
        return
    saves = outputs.place(asked.prefix, "save")
    if asked.save_at:
        args.save = args.save or saves
        args.save_interval = args.exit_interval = asked.save_at
    elif asked.resume and args.load != saves:
        if args.load and not save_folder.is_same(args.load, args.save):
            # They describe how the job starts from another's checkpoint. One that resumes itself keeps them.
            vars(args).update({name: value for name, value in FINE_TUNING.items() if hasattr(args, name)})
        args.load, args.ckpt_step = saves, None
