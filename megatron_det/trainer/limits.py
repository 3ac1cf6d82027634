"""Values that parse, and that torch or Megatron cannot compute with. Nothing here imports torch."""

import argparse
import contextlib
import re
from collections.abc import Iterator

from megatron_det.compat import probes
from megatron_det.errors import InputError

_FLOAT32_MAX = 3.4028234e38
_ANY_SIZE = ("seed", "ddp_bucket_size", "save_interval", "exit_interval", "log_interval", "digest_interval")
_TIMEOUT_MINUTES = (0.001, 1e10)
_NO_MEMORY = re.compile(
    r"out of memory|can't allocate memory|size calculation overflowed|multiplication overflow"
)


def check(args: argparse.Namespace) -> None:
    """Refuse completed arguments that would end in an error from deep inside a step."""
    for name, value in vars(args).items():
        flag = "--" + name.replace("_", "-")
        if isinstance(value, float) and value > _FLOAT32_MAX:
            raise InputError(f"{flag} {value:g} does not fit in float32, which ends at 3.4e38. Lower it.")
        if isinstance(value, int) and value >= 2**63 and name not in _ANY_SIZE:
            raise InputError(f"{flag} does not fit in 64 bits. Lower it.")
    if args.lr / (1 - args.adam_beta1) > _FLOAT32_MAX:
        raise InputError(
            f"--lr {args.lr:g} makes Adam's first step, lr / (1 - beta1), too large for float32. Lower it."
        )
    low, high = _TIMEOUT_MINUTES
    if not low <= args.distributed_timeout_minutes <= high:
        raise InputError(f"--distributed-timeout-minutes is out of range. Give {low:g} to {high:g}.")
    channels = args.kv_channels or args.hidden_size // args.num_attention_heads
    if args.position_embedding_type == "rope" and channels % 2:
        source = "--kv-channels" if args.kv_channels else "--hidden-size / --num-attention-heads"
        raise InputError(f"rope turns a head's channels in pairs, and {source} is {channels}. Make it even.")
    stages = args.pipeline_model_parallel_size * (args.virtual_pipeline_model_parallel_size or 1)
    is_uniform = (args.recompute_granularity, args.recompute_method) == ("full", "uniform")
    layers = args.num_layers // stages
    if is_uniform and layers % args.recompute_num_layers and probes.recomputes_past_the_last_layer():
        raise InputError(
            f"This Megatron needs --recompute-num-layers to divide a stage's {layers} layers. Change one of them."
        )


@contextlib.contextmanager
def megatron_refusals() -> Iterator[None]:
    """Megatron checks its settings with `assert` and `ValueError`, in its configs and as it builds the layers."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, AssertionError, ImportError) as error:
        raise InputError(f"Megatron refuses these settings: {error}") from None


@contextlib.contextmanager
def memory_refusals() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _NO_MEMORY.search(str(error)):
            raise
        cause = str(error).partition("\n")[0] or "MemoryError"
        raise InputError(
            f"The run does not fit in memory ({cause}). Make the model or --micro-batch-size smaller, "
            "or spread it over more ranks."
        ) from None
