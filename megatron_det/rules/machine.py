"""The facts about a machine on which a verdict can depend."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass

from megatron_det.compat import probes, stack


@dataclass(frozen=True)
class Machine:
    chips: tuple[str, ...] = ()
    rocm: bool = False
    single_node: bool = True

    @classmethod
    def detect(cls, env: Mapping[str, str]) -> "Machine":
        """This machine, for a job launched with `env`."""
        rocm = probes.torch_is_rocm()
        chips = _visible(probes.rocm_chips(), env) if rocm else probes.cuda_chips()
        return cls(chips, rocm, _single_node(env, len(chips)))


def has_gpu(env: Mapping[str, str]) -> bool:
    """torch's answer if it has been imported, and otherwise the driver's."""
    return stack.gpu_in_use() if "torch" in sys.modules else bool(Machine.detect(env).chips)


def _visible(chips: tuple[str, ...], env: Mapping[str, str]) -> tuple[str, ...]:
    # ROCr filters first and HIP filters what is left. A list of UUIDs keeps every chip, to be safe.
    hip = env.get("HIP_VISIBLE_DEVICES") or env.get("CUDA_VISIBLE_DEVICES")
    for selection in (env.get("ROCR_VISIBLE_DEVICES"), hip):
        indices = (selection or "").replace(" ", "").split(",")
        if all(index.isdecimal() for index in indices):
            chips = tuple(chips[int(index)] for index in indices if int(index) < len(chips))
    return chips


def _single_node(env: Mapping[str, str], gpus: int) -> bool:
    counts = {name: int(value) for name, value in env.items() if value.isdecimal() and len(value) < 10}
    for world, local in (
        ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
        ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ):
        if world in counts and local in counts:
            return counts[world] == counts[local]
    for nodes in ("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"):
        if nodes in counts:
            return counts[nodes] == 1
    return counts.get("WORLD_SIZE", 1) <= max(gpus, 1)
