"""The precaution for RCCL on one node of gfx1200 or gfx1201."""

from megatron_det.guarantee import Guarantee
from megatron_det.rules import nccl
from megatron_det.rules.machine import Machine
from megatron_det.rules.report import Objection, refuse, warn

CHIPS = ("gfx1200", "gfx1201")


def applies(machine: Machine) -> bool:
    return machine.rocm and machine.single_node and any(chip in CHIPS for chip in machine.chips)


def judge_protocols(value: str, guarantee: Guarantee, machine: Machine) -> Objection | None:
    if (objection := nccl.judge_protocols(value)) or not applies(machine):
        return objection
    choices = nccl.parse(value, nccl.PROTOCOLS).values()
    if any(choice.allowed == {"LL128"} for choice in choices):
        return refuse(
            "LL128 is not built for gfx1200 and gfx1201, and forcing it can corrupt data. "
            "Set NCCL_PROTO=Simple."
        )
    risks = []
    if any("LL" in choice.allowed for choice in choices):
        risks.append("LL, with which users of gfx1200 and gfx1201 report deadlocks")
    if value and any("LL128" in choice.allowed for choice in choices):
        risks.append("LL128, which is not built for these chips")
    return warn(f"it allows {', and '.join(risks)}. NCCL_PROTO=Simple is the precaution.") if risks else None
