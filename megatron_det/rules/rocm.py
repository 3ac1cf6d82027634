"""RCCL's own variables, and the precaution for one node of gfx1200 or gfx1201."""

from megatron_det.guarantee import Guarantee
from megatron_det.rules import nccl
from megatron_det.rules.machine import Machine
from megatron_det.rules.report import Objection, refuse, warn

CHIPS = ("gfx1200", "gfx1201")


def applies(machine: Machine) -> bool:
    return machine.rocm and machine.single_node and any(chip in CHIPS for chip in machine.chips)


def judge_protocols(value: str, guarantee: Guarantee, machine: Machine) -> Objection | None:
    if objection := nccl.judge_protocols(value):
        return objection
    if not applies(machine):
        return None if machine.rocm else nccl.judge_ll128(value)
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


def judge_algorithm_override(value: str, guarantee: Guarantee, machine: Machine) -> Objection | None:
    if not machine.rocm or guarantee >= Guarantee.COLLECTIVES or value.lower() in ("", "ring"):
        return None
    return refuse(
        "it takes the place of NCCL_ALGO, so the summation order can change between runs. "
        "Unset it or pass --deterministic-collectives."
    )


def judge_protocol_override(value: str, machine: Machine) -> Objection | None:
    if not applies(machine) or value.lower() in ("", "simple"):
        return None
    object_to = refuse if value.lower() == "ll128" else warn
    return object_to(
        "it takes the place of NCCL_PROTO, and only Simple is safe on gfx1200 and gfx1201. Unset it."
    )


def judge_default_msccl(guarantee: Guarantee, machine: Machine) -> Objection | None:
    if not machine.rocm or "gfx942" not in machine.chips or guarantee >= Guarantee.COLLECTIVES:
        return None
    return warn(
        "on gfx942, releases of RCCL that have MSCCL may use its algorithms despite NCCL_ALGO. "
        "Set RCCL_MSCCL_ENABLE=0 or pass --deterministic-collectives."
    )
