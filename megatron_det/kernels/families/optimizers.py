from collections.abc import Callable
from typing import Any

from megatron_det.kernels.entry import TORCH, Family
from megatron_det.kernels.families.common import NEEDS_TE, NO_CASE, NO_KERNEL, TE, H, T
from megatron_det.kernels.inputs import fp32, ref, zeros

FAMILY = Family("optimizers", "Optimizer updates, and the multi-tensor norms and scaling around them.")

_TENSORS = [fp32(T, H), fp32(T * 8, H), fp32(7)]
_FLAG = zeros(1, dtype="int32")


def _two_steps(optimizer_class: Any) -> Callable[..., Any]:
    def run(parameters: list[Any], gradients: list[Any], **options: Any) -> Any:
        optimizer = optimizer_class(parameters, lr=0.01, weight_decay=0.1, **options)
        for _ in range(2):
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.clone()
            optimizer.step()
        return [list(state.values()) for state in optimizer.state.values()]

    return run


file = FAMILY.file(TORCH, root="")
for name, option in (("aten::_fused_adamw", "fused"), ("aten::_foreach_addcdiv", "foreach")):
    file.cpu(name, _TENSORS, _TENSORS, kwargs={option: True}, via="torch.optim:AdamW", adapt=_two_steps)
file.cpu("aten::_foreach_norm", _TENSORS, via="torch:_foreach_norm")

_ENGINE = f"{TE}.pytorch.optimizers"
for library, needs, optimizers, applier, kernels in (
    (TE, NEEDS_TE, _ENGINE, _ENGINE, _ENGINE),
    ("apex", ("apex", "amp_C"), "apex.optimizers", "apex.multi_tensor_apply", "amp_C"),
):
    steps = {"adapt": _two_steps, "needs": needs}
    file = FAMILY.file("optimizer/__init__.py")
    adam = file.gpu(library, _TENSORS, _TENSORS, via=f"{optimizers}:FusedAdam", label="adam", **steps)
    file.gpu(
        library,
        _TENSORS,
        _TENSORS,
        kwargs={"momentum": 0.9},
        via=f"{optimizers}:FusedSGD",
        label="sgd",
        **steps,
    )
    FAMILY.file("optimizer/distrib_optimizer.py").covered(library, adam)

    names = TE if library == TE else "apex amp_C"
    file, apply = (
        FAMILY.file("optimizer/clip_grads.py"),
        {"via": f"{applier}:multi_tensor_applier", "needs": needs},
    )
    norm = file.gpu(
        names, ref(f"{kernels}:multi_tensor_l2norm"), _FLAG, [_TENSORS], False, label="norm", **apply
    )
    scale = file.gpu(
        names, ref(f"{kernels}:multi_tensor_scale"), _FLAG, [_TENSORS] * 2, 0.3, label="scale", **apply
    )
    FAMILY.file("optimizer/optimizer.py").covered(names, scale)
    FAMILY.file("training/utils/common_utils.py", root="megatron/").covered(names, norm)
    if library == TE:
        FAMILY.file("training/tensor_metrics/definitions.py", root="megatron/").covered(TE, norm)
    else:
        FAMILY.file("distributed/fsdp/src/megatron_fsdp/mixed_precision.py").covered(names, scale)

FAMILY.file("optimizer/optimizer_config.py").exempt(TE, NO_KERNEL)
_EMERGING = "emerging_optimizers"
FAMILY.file("optimizer/__init__.py").exempt(_EMERGING, NO_CASE)
_NEWTON_SCHULZ = FAMILY.file("optimizer/layer_sharded_muon.py").gpu(
    _EMERGING,
    fp32(T, H),
    kwargs={"steps": 5, "coefficient_type": "quintic"},
    via=f"{_EMERGING}.orthogonalized_optimizers.muon_utils:newton_schulz",
    needs=(_EMERGING,),
)
for path, wrappers in (
    ("optimizer/emerging_optimizers", "TensorParallelMuon TensorParallelAdaptiveMuon"),
    ("optimizer/muon", "TensorParallelMuon"),
    ("distributed/fsdp/src/megatron_fsdp/experimental/muon", "FsdpMuon"),
):
    file = FAMILY.file(f"{path}.py")
    file.covered(_EMERGING, _NEWTON_SCHULZ)
    file.describe(_EMERGING, note="The case is Muon's orthogonalisation.")
    file.exempt(wrappers, NO_CASE)
