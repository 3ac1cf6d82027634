"""What `verify`, `compare` and `test` ask of a launch. They cannot add flags to any command, so it is one variable.

Every Python process of a launch imports this as it starts, so it imports almost nothing.
"""

import dataclasses
import json
import os
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, Self

from megatron_det.errors import InputError

VARIABLE = "MEGATRON_DET_REQUEST"
RUN_DIR, JITTER = "MEGATRON_DET_RUN_DIR", "MEGATRON_DET_JITTER"
"""The two parts of a request that users set themselves. Their launch scripts also read the first."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    run_dir: str | None = None
    prefix: str | None = None
    """The launch writes only to PREFIX-NAME, and under PREFIX."""
    began: int | None = None
    """When the command began, in nanoseconds. Its launches may change each other's files, and no older one."""
    flags: Sequence[str] = ()
    """Ours. They go after the command's own, and so take their place."""
    layout: Mapping[str, int | None] = dataclasses.field(default_factory=dict)
    """Settings under the names of `Job`, which take the place of the trainer's own."""
    data_parallel_size: int | None = None
    """What the ranks must come to on that layout."""
    last_step: int | None = None
    save_at: int | None = None
    resume: bool = False
    """From the checkpoint that the launch with this prefix and `save_at` has left."""
    perturbed: bool = False
    probe: Mapping[str, Any] | None = None
    """The fields of a `rounding.order.Order`."""
    commit: Sequence[str] | None = None
    """A repository, and the copy of one of its commits from which its modules are imported."""

    @classmethod
    def current(cls) -> Self:
        """This process's, which asks for nothing outside a launch."""
        given = {"perturbed": os.environ.get(JITTER) == "1"}
        try:
            given |= json.loads(urllib.parse.unquote(os.environ.get(VARIABLE) or "{}"))
            return cls(**given | {"run_dir": os.environ.get(RUN_DIR) or given.get("run_dir")})  # type: ignore[arg-type]
        except (ValueError, TypeError) as error:
            raise InputError(
                f"{VARIABLE} is not as this version of megatron-det writes it ({error}). Pass it on unchanged, "
                "and install one version on every machine."
            ) from None

    def environment(self) -> dict[str, str]:
        """Quoted, since launchers pass variables through shells, and in lists with commas."""
        quoted = urllib.parse.quote(json.dumps(dataclasses.asdict(self)))
        wandb = {"WANDB_MODE": "offline", "WANDB_DIR": os.path.dirname(self.prefix)} if self.prefix else {}
        # TF32 rounds as 16 bits do, behind tensors of fp32. Transformer Engine uses it unasked.
        exact = {"NVIDIA_TF32_OVERRIDE": "0"} if self.probe and self.probe["folder"] else {}
        return {VARIABLE: quoted, RUN_DIR: self.run_dir or "", **wandb, **exact}
