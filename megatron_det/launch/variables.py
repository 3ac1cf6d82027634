"""What torchrun or Slurm has told this process about its place in a job."""

import os

from megatron_det.errors import InputError

_FROM_TORCHRUN = {"WORLD_SIZE": "WORLD_SIZE", "RANK": "RANK", "LOCAL_RANK": "LOCAL_RANK"}
_FROM_SLURM = {"WORLD_SIZE": "SLURM_NTASKS", "RANK": "SLURM_PROCID", "LOCAL_RANK": "SLURM_LOCALID"}
_MOST_RANKS = 2**31 - 1


def of_this_rank() -> dict[str, str]:
    """torchrun's variables, each checked. Empty unless torchrun, or srun with several tasks, started us."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        sources = _FROM_TORCHRUN
    elif "SLURM_PROCID" in os.environ and (_number("SLURM_STEP_NUM_TASKS", 1, _MOST_RANKS) or 1) > 1:
        sources = _FROM_SLURM
    else:
        return {}
    if (size := _number(sources["WORLD_SIZE"], 1, _MOST_RANKS)) is None:
        raise InputError("SLURM_NTASKS is not set, though srun started this process. Let srun export it.")
    _number(sources["RANK"], 0, size - 1)
    _number(sources["LOCAL_RANK"], 0, _MOST_RANKS)
    _number("LOCAL_WORLD_SIZE", 1, _MOST_RANKS)
    _number("MASTER_PORT", 0, 65535)
    return {name: os.environ[source] for name, source in sources.items() if source in os.environ}


def _number(name: str, lowest: int, highest: int) -> int | None:
    if (text := os.environ.get(name)) is None:
        return None
    if not (text.strip().isdecimal() and len(text) < 20 and lowest <= int(text) <= highest):
        wanted = f"of {lowest} or more" if highest == _MOST_RANKS else f"from {lowest} to {highest}"
        raise InputError(
            f"{name} is {text!r}, so this process cannot take its place in a job. Export a whole number {wanted}, "
            "or unset the launcher's variables and start the ranks with --nproc."
        )
    return int(text)
