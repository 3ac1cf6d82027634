from megatron_det.kernels.entry import Family
from megatron_det.kernels.families.common import PINNED, H, T, X
from megatron_det.kernels.inputs import bare, fp32, normal

FAMILY = Family("residuals", "Hyper-connections and other mixing of several residual streams.")

_N = 4  # streams
_MIXES = _N * _N + 2 * _N
_STREAMS, _FLAT, _BRANCH = normal(T, 1, _N, H).grad, normal(T, 1, _N * H).grad, normal(T, 1, H).grad
_MATRIX, _GATES, _BIAS, _ALPHA = (
    normal(T, 1, _N, _N).grad,
    normal(T, 1, _N).grad,
    normal(H).grad,
    fp32(1).grad,
)
_WRITE_BACK = _MATRIX, _STREAMS, _GATES, _BRANCH, _BIAS

file = FAMILY.file("transformer/hyper_connection.py")
_SELF = bare(
    "megatron.core.transformer.hyper_connection:HyperConnectionModule",
    **dict.fromkeys(("alpha_pre", "alpha_post", "alpha_res"), fp32(1)),
    n=_N,
    hidden_size=H,
    bias=fp32(_MIXES),
    compute_h_eps=1e-6,
)
file.cpu("HyperConnectionModule._compute_h", _SELF, fp32(T, _MIXES).grad, fp32(T, 1).grad)
file.cpu("HyperConnectionModule._apply_h_post", _SELF, _BRANCH, _GATES)
file.cpu("HyperConnectionModule.apply_h_res", _SELF, _MATRIX, _FLAT)
file.cpu("_sinkhorn_iterations", _MATRIX, 3, 1e-6)
file.cpu("native_h_aggregate", _STREAMS, _GATES)
file.cpu("native_h_post_bda", *_WRITE_BACK)
file.cpu("native_proj_rms", X.grad, normal(_MIXES, H).grad)
file.cpu("native_fused_add_3", X.grad, X.grad, X.grad)
file.cpu("learned_output_contract", _FLAT, fp32(_N, _N * H).grad, fp32(_N).grad, _ALPHA, _N, 1e-6)

file = FAMILY.file("fusions/fused_mhc_kernels.py")
file.cpu("_torch_h_post_bda_bwd", _STREAMS, *_WRITE_BACK)
_PROJECTION = X.grad, fp32(_MIXES, H).grad, _ALPHA, _ALPHA, _ALPHA, fp32(_MIXES).grad, _N, 1e-6
file.cpu("_torch_proj_rms_compute_h", *_PROJECTION)
_TRITON = {"backend": "triton"}
file.triton("fused_sinkhorn TritonFusedSinkhorn", _MATRIX, 3, kwargs=_TRITON)
file.triton("FusedHAggregate", _STREAMS, _GATES, via="fused_h_aggregate", kwargs=_TRITON)
file.triton("FusedHPostBDA", *_WRITE_BACK, via="fused_h_post_bda", kwargs=_TRITON)
file.describe(
    "fused_sinkhorn TritonFusedSinkhorn FusedHAggregate FusedHPostBDA",
    note=f"The Triton backend only. {PINNED}",
)
_CUTILE = {"kwargs": {"backend": "cutile"}, "needs": ("cuda.tile",)}
file.gpu("CutileSinkhornKnopp", _MATRIX, 3, via="fused_sinkhorn", **_CUTILE)
file.gpu("CutileHAggregate", _STREAMS, _GATES, via="CutileHAggregate.apply", needs=("cuda.tile",))
file.gpu("CutileProjRmsComputeH", *_PROJECTION, via="fused_proj_rms_compute_h", **_CUTILE)
file.exempt("_mhc_backend_selection log_fused_mhc_backend_once", "It names the backends, and launches none.")

# Below 256 tokens, training takes torch's path.
file = FAMILY.file("transformer/streamwise_residual_ops.py")
_WIDE, _LOGITS = normal(T * 16, _N * 64).grad, fp32(_N).grad
file.triton("streamwise_sigmoid_read", _WIDE, _LOGITS, _N)
file.triton(
    "streamwise_sigmoid_writeback",
    *(_WIDE, normal(T * 16, 64).grad, _LOGITS, _N),
    kwargs={"retention_logits": _LOGITS, "retention_max_forget": 0.5},
)
