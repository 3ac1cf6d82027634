import types
from collections.abc import Callable
from typing import Any

from megatron_det.kernels.entry import Family
from megatron_det.kernels.families.common import (
    INFERENCE,
    NO_CASE,
    NO_KERNEL,
    SEVERAL_GPUS,
    TE,
    WIDE,
    H,
    T,
    X,
)
from megatron_det.kernels.inputs import (
    Input,
    bare,
    distinct,
    fp32,
    integers,
    load,
    normal,
    permutation,
    ref,
    routing_map,
    stub,
    uniform,
    zeros,
)

FAMILY = Family("moe", "Routing, permutation and combination of tokens for a mixture of experts.")

_EXPERTS, _TOPK = 8, 4
_MAP, _PROBS = routing_map(T, _EXPERTS, _TOPK), uniform(T, _EXPERTS).grad
# For each token and choice: its expert, and its row among the experts' outputs.
_CHOICES, _SLOTS, _ROWS = distinct(_TOPK, _EXPERTS, T), permutation(T, _TOPK), normal(T * _TOPK, H)
_MOE = "megatron.core.transformer.moe"


def _counts(update: Callable[..., None]) -> Callable[..., None]:
    def run(counts: Any, routes: Any) -> None:
        update(types.SimpleNamespace(enable_expert_bias=True, local_tokens_per_expert=counts), routes)

    return run


def _inner(name: str) -> Callable[[Any], Callable[..., Any]]:
    """A function that a constructor defines and compiles, with its `self` as the first argument."""

    def adapt(constructor: Any) -> Callable[..., Any]:
        code = next(
            const for const in constructor.__code__.co_consts if getattr(const, "co_name", "") == name
        )
        cell = types.CellType()
        fused = load("megatron.core.jit:jit_fuser")(
            types.FunctionType(code, constructor.__globals__, closure=(cell,))
        )

        def run(owner: Any, *args: Any) -> Any:
            cell.cell_contents = owner
            return fused(*args)

        return run

    return adapt


class _Manager:
    """Stands in for DeepEP, which takes over after the compiled function."""

    def setup_metadata(self, routes: Any, probs: Any, **options: Any) -> None:
        self.token_probs = probs


file = FAMILY.file("transformer/moe/router.py")
file.cpu("TopKRouter._apply_expert_bias", zeros(_EXPERTS, dtype="float32"), _MAP, adapt=_counts)
file.cpu(
    "InferenceTopKRouter._compiled_topk_routing",
    *(fp32(T, _EXPERTS), _TOPK, False, None, None, None, "softmax", None, False, None, True, None),
)

_DISPATCHER = bare(
    f"{_MOE}.token_dispatcher:MoEFlexTokenDispatcher",
    tp_size=2,
    ep_size=2,
    num_local_experts=_EXPERTS // 2,
    _comm_manager=Input(lambda _: _Manager()),
    config=stub(moe_virtual_expert_load_balance=False),
)
FAMILY.file("transformer/moe/token_dispatcher.py").cpu(
    "MoEFlexTokenDispatcher.dispatch_preprocess", _DISPATCHER, X.grad, _MAP, _PROBS
)

file = FAMILY.file("transformer/moe/experts.py")
_SILU = ref("torch.nn.functional:silu")
for name, *args in (("glu", WIDE.grad), ("activation_func_with_probs", X.grad, uniform(T, 1).grad)):
    owner = stub(activation_func=_SILU, config=stub(activation_func=_SILU))
    file.cpu(f"GroupedMLP.__init__.{name}", owner, *args, via="GroupedMLP.__init__", adapt=_inner(name))
file.exempt(TE, NO_CASE)
file.exempt("flashinfer", INFERENCE)
FAMILY.file("transformer/moe/shared_experts.py").exempt(TE, NO_CASE)
FAMILY.file("transformer/moe/grouped_gemm_util.py").gpu(
    "grouped_gemm",
    *(
        X.grad,
        normal(2, H, H).grad,
        integers(T // 4, T // 4 * 3, dtype="int64").then(lambda sizes: sizes.cpu()),
    ),
    via="grouped_gemm.ops:gmm",
    needs=("grouped_gemm",),
)

FAMILY.file("fusions/fused_indices_converter.py").triton(
    "IndicesToMultihot", _CHOICES, uniform(T, _TOPK).grad, _EXPERTS, via="IndicesToMultihot.apply"
)
FAMILY.file("fusions/fused_pad_routing_map.py").triton("fused_pad_routing_map", _MAP, 16)
FAMILY.file("fusions/fused_moe_residual_add.py").triton("fused_moe_residual_add", X.grad, X.grad, X.grad)
FAMILY.file("transformer/moe/megakernel/mok/route_adapter.py").triton(
    "RoutingMapToIndices", _PROBS, _MAP, _TOPK, via="RoutingMapToIndices.apply"
)

file = FAMILY.file("transformer/moe/batch_invariant.py")
file.triton(
    "unpermute",
    *(_ROWS.grad, (T, H)),
    kwargs={"probs": None, "num_experts": _EXPERTS, "inverse_map": (_SLOTS, _CHOICES)},
)
file.triton("unpermute_with_bf16_rank_partials", _ROWS, _SLOTS, _CHOICES, uniform(T, _TOPK), _EXPERTS, 2)

file = FAMILY.file("transformer/moe/ep_invariant_combine.py")
file.triton(
    "tree_combine tree_combine_routes_forward",
    _ROWS.grad,
    _SLOTS,
    _CHOICES,
    _EXPERTS,
    _PROBS,
    interpret=False,
)
file.triton("tree_combine_forward", _ROWS, _SLOTS, 2, integers(T), interpret=False)
file.triton(
    "tree_combine_topk_forward", _ROWS, _CHOICES, 0, _EXPERTS, 2, integers(T), zeros(T, H), interpret=False
)


def _stashed(paged_tensor: Any) -> Callable[..., Any]:
    def run(x: Any, count: Any, flags: Any) -> Any:
        tokens, hidden = x.shape
        stash = load(f"{_MOE}.paged_stash:PagedStashBuffer")(tokens, hidden, 8, x.device, *flags, x.dtype)
        paged = paged_tensor(x, count, max_num_tokens=tokens, hidden_size=hidden, page_size=8)
        paged.offload_to_stash(stash)
        paged._tensor = x.new_zeros(x.shape)
        paged.reload_from_stash(stash)
        return paged._tensor

    return run


FAMILY.file("transformer/moe/paged_stash.py").triton(
    "PagedTensor", X, integers(T, dtype="int64"), zeros(2, 1, dtype="int64"), adapt=_stashed
)
FAMILY.file("transformer/moe/moe_layer.py").exempt(f"{TE} flashinfer", NO_KERNEL)
FAMILY.file("transformer/moe/moe_utils.py").exempt(TE, NO_KERNEL)
FAMILY.file("transformer/moe/fused_a2a.py").exempt(
    f"deep_ep hybrid_ep_cpp {TE}",
    SEVERAL_GPUS,
    hardware="several GPUs",
    note="DeepEP and HybridEP add in their own order, which the EP size and HybridEP's NVLink domain fix. "
    "`--deterministic-collectives` refuses the other backends.",
)
for path, names in (
    ("virtual_expert_load_balancer", TE),
    (
        "ops/virtual_expert_triton",
        "launch_virtual_expert_grad_reduce launch_virtual_expert_planner launch_virtual_expert_weight_prefetch",
    ),
    *((f"megakernel/mok/{part}", "mok") for part in ("backend", "runtime", "weights")),
):
    FAMILY.file(f"transformer/moe/{path}.py").exempt(
        names, SEVERAL_GPUS, hardware="several GPUs", note="`--deterministic-collectives` refuses it."
    )
