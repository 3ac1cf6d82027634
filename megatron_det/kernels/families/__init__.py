"""The manifest's entries, one module for each family."""

from megatron_det.kernels.families import (
    activations,
    apex,
    aten,
    attention,
    engine,
    fusions,
    inference,
    moe,
    optimizers,
    own,
    residuals,
    ssm,
    support,
)

FAMILIES = tuple(
    module.FAMILY
    for module in (
        *(own, aten, activations, fusions, attention, residuals, moe, ssm),
        *(optimizers, apex, engine, inference, support),
    )
)
