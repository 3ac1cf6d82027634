"""What several families share."""

from typing import Any

from megatron_det.kernels.inputs import HALF, TOKENS, Input, call, normal

T, H = TOKENS, 256
X = normal(T, H)
WIDE = normal(T, 2 * H)

TE = "transformer_engine"
NEEDS_TE = (TE,)

INFERENCE = "Training does not reach it."
NO_KERNEL = "The file takes only types, versions or settings from the package."
MOVES_DATA = "It moves or allocates memory, and does no arithmetic."
NO_CASE = "It has no case yet: check a run that uses it with `megatron-det verify`."
SEVERAL_GPUS = "It needs several GPUs, and a case has one: check a run with `megatron-det verify`."
ATOMICS = "It adds floating-point numbers with atomics."
PINNED = "Deterministic mode pins its autotuner where Megatron has `megatron.core.tuning`."


def config(**changes: Any) -> Input:
    """A `TransformerConfig` for one small layer."""
    sizes = {"num_layers": 1, "hidden_size": H, "num_attention_heads": 4, "params_dtype": HALF}
    fixed = {"deterministic_mode": True, "gradient_accumulation_fusion": False}
    return call("megatron.core.transformer:TransformerConfig", **{**sizes, **fixed, **changes})
