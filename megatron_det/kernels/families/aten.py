from collections.abc import Callable
from typing import Any

from megatron_det.kernels.entry import TORCH, Family
from megatron_det.kernels.families.common import H, T, X
from megatron_det.kernels.inputs import below, fp32, normal, zeros

FAMILY = Family(
    "aten",
    "The torch operators whose order of summation could vary. `torch.use_deterministic_algorithms` governs them, "
    "and every other ATen operator.",
)
file = FAMILY.file(TORCH, root="")
_F = "torch.nn.functional:"
_IDS, _TABLE = below(7, T), zeros(7, H, dtype="float32")
_HEADS = normal(2, 4, T, 64).grad


def _along_rows(operator: Callable[..., Any]) -> Callable[..., Any]:
    return lambda target, ids, values: operator(target, 0, ids[:, None].expand_as(values), values)


file.cpu("aten::mm", normal(H, T * 8).grad, normal(T * 8, H).grad, via="torch:mm")
file.cpu("aten::addmm", normal(H).grad, X.grad, normal(H, H).grad, via="torch:addmm")
file.cpu("aten::bmm", normal(8, T, 64).grad, normal(8, 64, T).grad, via="torch:bmm")
file.cpu("aten::baddbmm", normal(8, T, T), normal(8, T, 64).grad, normal(8, 64, T).grad, via="torch:baddbmm")
file.cpu("aten::sum", fp32(T * 8, H), via="torch:sum")
file.cpu("aten::mean", fp32(T * 8, H).grad, 0, via="torch:mean")
file.cpu("aten::linalg_vector_norm", fp32(T * 8, H), via="torch.linalg:vector_norm")
file.cpu("aten::cumsum", fp32(T * H).grad, 0, via="torch:cumsum")
file.cpu("aten::_softmax aten::_softmax_backward_data", X.grad, -1, via="torch:softmax")
file.cpu(
    "aten::native_layer_norm aten::native_layer_norm_backward",
    *(X.grad, (H,), normal(H).grad, normal(H).grad),
    via=_F + "layer_norm",
)
file.cpu("aten::rms_norm", X.grad, (H,), normal(H).grad, via=_F + "rms_norm")
file.cpu("aten::dropout", X.grad, 0.1, via=_F + "dropout")
file.cpu(
    "aten::embedding aten::embedding_dense_backward", below(7, T * 8), normal(7, H).grad, via=_F + "embedding"
)
file.cpu("aten::index_select", fp32(7, H).grad, 0, _IDS, via="torch:index_select")
file.cpu("aten::index_add", _TABLE, 0, _IDS, fp32(T, H).grad, via="torch:index_add")
file.cpu("aten::index_put aten::_index_put_impl", _TABLE, (_IDS,), fp32(T, H), True, via="torch:index_put")
file.cpu("aten::scatter_add", _TABLE, _IDS, fp32(T, H).grad, via="torch:scatter_add", adapt=_along_rows)
file.cpu("aten::gather", fp32(7, H).grad, 0, below(7, T, H), via="torch:gather")
file.cpu("aten::topk", below(5, T, 64, dtype="float32").grad, 4, via="torch:topk")
file.cpu("aten::sort", below(5, T * 8), via="torch:sort")
file.cpu(
    "aten::convolution aten::convolution_backward",
    *(normal(2, 64, T).grad, normal(64, 1, 4).grad, normal(64).grad),
    kwargs={"padding": 3, "groups": 64},
    via=_F + "conv1d",
)
file.cpu(
    "aten::scaled_dot_product_attention",
    *(_HEADS, _HEADS, _HEADS),
    kwargs={"is_causal": True},
    via=_F + "scaled_dot_product_attention",
)

file.refused(
    """aten::_adaptive_avg_pool2d_backward aten::_adaptive_avg_pool3d_backward aten::adaptive_max_pool2d_backward
    aten::avg_pool3d_backward aten::fractional_max_pool2d_backward aten::fractional_max_pool3d_backward
    aten::grid_sampler_2d_backward aten::grid_sampler_3d_backward aten::_ctc_loss_backward
    aten::nll_loss2d_forward""",
    "torch has no deterministic CUDA kernel for it, and raises in deterministic mode.",
    feature="",
)
