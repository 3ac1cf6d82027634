"""The table of environment rules, and the other variables that decide bits."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from megatron_det.compat import started
from megatron_det.guarantee import Guarantee
from megatron_det.rules import nccl, rocm
from megatron_det.rules.machine import Machine
from megatron_det.rules.report import Objection, refuse, warn


class Context(NamedTuple):
    env: Mapping[str, str]
    guarantee: Guarantee
    machine: Machine


class Deadline(NamedTuple):
    """The event after which a library no longer reads its variable."""

    passed: Callable[[], bool]
    event: str


@dataclass(frozen=True)
class Rule:
    """One variable. Its value must match `pattern`, unless `judge` decides instead."""

    name: str
    accepts: str
    reason: str
    pattern: str = ""
    judge: Callable[[str, Context], Objection | None] | None = None
    # For a variable that has no default here, and whose library's own default may be unsafe.
    if_unset: Callable[[Context], Objection | None] = lambda context: None
    default: str | None = None
    default_where: Callable[[Machine], bool] = lambda machine: True
    default_note: str = ""
    deadline: Deadline | None = None
    # From this guarantee up the bits do not rest on the variable, so a late default is dropped.
    optional_from: Guarantee | None = None

    def objection(self, value: str, context: Context) -> Objection | None:
        if self.judge:
            return self.judge(value, context)
        if re.fullmatch(self.pattern, value):
            return None
        return refuse(
            f"{self.reason} " + (f"Set {self.name}={self.default}." if self.default else "Unset it.")
        )


def triton_caches_autotuning(env: Mapping[str, str]) -> bool:
    return env.get("TRITON_CACHE_AUTOTUNING", "").lower() in ("1", "true", "yes", "on", "y")


def _triton_cache(value: str, context: Context) -> Objection | None:
    if not triton_caches_autotuning(context.env):
        if value.lower() in ("", "0", "false", "no", "off", "n"):
            return None
        return refuse("Triton reads this spelling as off. Set it to 0 or 1.")
    if context.env.get("TRITON_CACHE_DIR"):
        return None
    return refuse(
        "each node would keep its own timings, and so choose its own kernels. "
        "Set TRITON_CACHE_DIR to a folder that all nodes share, or unset it."
    )


def _tunable_op(value: str, context: Context) -> Objection | None:
    if value != "1" or context.env.get("PYTORCH_TUNABLEOP_TUNING") == "0":
        return None
    return refuse(
        "torch would pick matrix kernels by timing them. Tune beforehand and set "
        "PYTORCH_TUNABLEOP_TUNING=0, or unset it."
    )


def _flash_backward(value: str, context: Context) -> Objection | None:
    if value != "1":
        return None
    object_to = refuse if "sm_90" in context.machine.chips else warn
    return object_to("on Hopper, attention's backward pass would add with atomics. Unset it.")


def _overrides_algorithm(off: tuple[str, ...]) -> Callable[[str, Context], Objection | None]:
    def judge(value: str, context: Context) -> Objection | None:
        if value.lower() in off or context.guarantee >= Guarantee.COLLECTIVES:
            return None
        return warn("this can choose a summation order despite NCCL_ALGO. Pass --deterministic-collectives.")

    return judge


def _does_nothing(name: str, library: str) -> Rule:
    reason = f"{library} has no such setting, so it does nothing."
    return Rule(name, "anything, with a warning", reason, judge=lambda *_: warn(f"{reason} Remove it."))


_COMMUNICATOR = Deadline(lambda: started.nccl_communicator_exists(), "an NCCL communicator exists")
_BLAS = Deadline(lambda: started.blas_may_have_started(), "the GPU has been used")
_ENGINE = Deadline(lambda: started.engine_attention_is_built(), "Transformer Engine's attention is built")

RULES = (
    Rule(
        "NCCL_ALGO",
        "sums on Ring, CollNetDirect or CollNetChain",
        "The algorithm decides the order of a native sum.",
        judge=lambda value, context: nccl.judge_algorithms(value, context.guarantee, context.machine),
        default="Ring",
        deadline=_COMMUNICATOR,
        optional_from=Guarantee.COLLECTIVES,
    ),
    Rule(
        "NCCL_PROTO",
        "what NCCL can parse and run",
        "Some AMD chips have trouble with LL and LL128.",
        judge=lambda value, context: rocm.judge_protocols(value, context.guarantee, context.machine),
        default="Simple",
        default_where=rocm.applies,
        default_note="on one node of gfx1200 or gfx1201",
        deadline=_COMMUNICATOR,
    ),
    Rule(
        "NCCL_EP_HT_EM_AG_SCAN_MODE",
        "`1`",
        "NCCL EP otherwise hands out expert slots with atomic counters, which reorders tokens.",
        pattern="1",
        default="1",
        deadline=_COMMUNICATOR,
        optional_from=Guarantee.COLLECTIVES,
    ),
    Rule(
        "NCCL_TUNER_PLUGIN",
        "`none`; others with a warning; unset with one where a default tuner is installed",
        "A tuner can choose an algorithm despite `NCCL_ALGO`.",
        judge=_overrides_algorithm(off=("", "none")),
        if_unset=lambda context: nccl.judge_default_tuner(*context),
    ),
    Rule(
        "RCCL_OVERRIDE_ALGO",
        "`Ring`",
        "On ROCm it takes the place of `NCCL_ALGO`.",
        judge=lambda value, context: rocm.judge_algorithm_override(value, context.guarantee, context.machine),
    ),
    Rule(
        "RCCL_OVERRIDE_PROTO",
        "what `NCCL_PROTO` accepts on gfx1200 and gfx1201; anything elsewhere",
        "On ROCm it takes the place of `NCCL_PROTO`.",
        judge=lambda value, context: rocm.judge_protocol_override(value, context.machine),
    ),
    Rule(
        "RCCL_MSCCL_ENABLE",
        "`0`; others with a warning; unset with one on gfx942",
        "MSCCL's algorithms do not follow `NCCL_ALGO`.",
        judge=_overrides_algorithm(off=("0",)),
        if_unset=lambda context: rocm.judge_default_msccl(context.guarantee, context.machine),
    ),
    *(
        Rule(
            name,
            "`0`; others with a warning",
            "It can switch on algorithms that do not follow `NCCL_ALGO`.",
            judge=_overrides_algorithm(off=("", "0")),
        )
        for name in ("RCCL_MSCCL_FORCE_ENABLE", "RCCL_MSCCLPP_ENABLE")
    ),
    Rule(
        "NCCL_SYM_NOWIN_ENABLE",
        "`0`; others with a warning",
        "NCCL's symmetric-memory kernels do not follow `NCCL_ALGO`.",
        judge=_overrides_algorithm(off=("", "0")),
    ),
    Rule(
        "NVTE_ALLOW_NONDETERMINISTIC_ALGO",
        "`0`",
        "Transformer Engine otherwise picks kernels that add with atomics.",
        pattern="0",
        default="0",
        deadline=_ENGINE,
    ),
    Rule(
        "NVTE_FUSED_ATTN_USE_FAv2_BWD",
        "`0`; `1` with a warning, except on Hopper",
        "On Hopper it calls FlashAttention 2's backward pass without asking for a fixed order.",
        judge=_flash_backward,
    ),
    Rule(
        "CUBLAS_WORKSPACE_CONFIG",
        "`:4096:8`, `:16:8`",
        "cuBLAS promises the same bits across streams only with one of two workspace layouts.",
        pattern=":4096:8|:16:8",
        default=":4096:8",
        deadline=_BLAS,
    ),
    Rule(
        "ROCBLAS_DEFAULT_ATOMICS_MODE",
        "`0`",
        "rocBLAS may otherwise add with atomics.",
        pattern="0",
        default="0",
        default_where=lambda machine: machine.rocm,
        default_note="on ROCm",
        deadline=_BLAS,
    ),
    Rule(
        "MAMBA_DETERMINISTIC",
        "empty, or starting with `1`",
        "It overrides torch's deterministic flag in `mamba_ssm`.",
        pattern="(1.*)?",
    ),
    Rule(
        "CAUSAL_CONV1D_DETERMINISTIC",
        "empty, or starting with `1`",
        "It overrides torch's deterministic flag in `causal_conv1d`.",
        pattern="(1.*)?",
    ),
    Rule(
        "TRITON_CACHE_AUTOTUNING",
        "off; on with `TRITON_CACHE_DIR`",
        "Cached timings agree between nodes only in a shared folder.",
        judge=_triton_cache,
    ),
    Rule(
        "PYTORCH_TUNABLEOP_ENABLED",
        "`0`; `1` with `PYTORCH_TUNABLEOP_TUNING=0`",
        "Tuning picks matrix kernels by timing them.",
        judge=_tunable_op,
    ),
    Rule(
        "OMP_NUM_THREADS",
        "a positive number",
        "The number of threads decides how a CPU sum is split.",
        pattern=r"\s*0*[1-9][0-9]{0,3}\s*(,\s*[0-9]+\s*)*",
        default="1",
    ),
    Rule(
        "OMP_DYNAMIC",
        "`false`",
        "OpenMP would choose the number of threads by the machine's load.",
        pattern=r"(?i)\s*(false|0|no|off)?\s*",
    ),
    _does_nothing("NCCL_DETERMINISTIC", "NCCL"),
    _does_nothing("CUDNN_DETERMINISTIC", "cuDNN"),
)

# Any value of these repeats, but two values can give different bits. They are recorded and compared.
OBSERVED = (
    "ATEN_CPU_CAPABILITY",
    "CUBLASLT_WORKSPACE_SIZE",
    "DISABLE_ADDMM_CUDA_LT",
    "HSA_OVERRIDE_GFX_VERSION",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "NCCL_BUFFSIZE",
    "NCCL_COLLNET_ENABLE",
    "NCCL_MAX_CTAS",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_CTAS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_NVLS_ENABLE",
    "NVIDIA_TF32_OVERRIDE",
    "NVTE_BWD_LAYERNORM_SM_MARGIN",
    "NVTE_FLASH_ATTN",
    "NVTE_FUSED_ATTN",
    "NVTE_FWD_LAYERNORM_SM_MARGIN",
    "NVTE_NORM_BWD_USE_CUDNN",
    "NVTE_NORM_FWD_USE_CUDNN",
    "NVTE_TORCH_COMPILE",
    "NVTE_UNFUSED_ATTN",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "ONEDNN_MAX_CPU_ISA",
    "PYTORCH_TUNABLEOP_TUNING",
    "TORCHDYNAMO_DISABLE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_CUBLASLT",
    "TORCH_BLAS_PREFER_HIPBLASLT",
    "TORCH_COMPILE_DISABLE",
)

NUMERICS_VARIABLES = tuple(
    sorted({*OBSERVED, *(rule.name for rule in RULES)} - {"NCCL_DETERMINISTIC", "CUDNN_DETERMINISTIC"})
)
