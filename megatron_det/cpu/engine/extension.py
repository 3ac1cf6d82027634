"""The modules that take the place of compiled ones, such as `transformer_engine_torch`."""

import enum
import importlib.machinery
import re
import types
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from megatron_det.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])

# For the functions that have no stand-in: what their names contain, and what avoids them.
_WAYS_OUT = {
    "overlap|userbuffers|ubuf": "Remove --tp-comm-overlap",
    "nvfp4|fp4|hadamard": "Remove --fp4-format",
    "mxfp8|e8m0|swizzle": "Pass --fp8-recipe tensorwise, blockwise or delayed",
    "fp8|quantize|amax|scale_inv": "Remove --fp8-format and --fp8-param-gather",
    "mla_.*rope": "Pass --no-rope-fusion",
    "cross_entropy": "Remove --cross-entropy-loss-fusion",
    "pad_routing_map": "Remove --moe-router-padding-for-quantization",
    "indices_converter": "Pass --moe-token-dispatcher-type alltoall",
    "triton kernel megatron": "Turn off the feature that this module belongs to",
    "thd": "Train on unpacked sequences",
    "attn|fa_prepare|kv_cache": "Pass --attention-backend unfused",
    "rope": "Pass --no-rope-fusion",
    "softmax": "Pass --no-masked-softmax-fusion",
    "topk|moe_aux_loss|router": "Remove --moe-router-fusion",
    "permute|sort_chunks": "Remove --moe-permute-fusion",
    "^ep_": "Pass --moe-token-dispatcher-type alltoall",
    "scaled_.*(glu|relu)|situglu": "Remove --use-transformer-engine-op-fuser",
    "group": "Remove --moe-grouped-gemm",
    "capturable": "Remove --optimizer-cuda-graph",
    "sgd|newton_schulz": "Pass --optimizer adam",
    "": "Pass --transformer-impl local",
}


class MissingKernel(InputError):
    """A compiled function, or one of its options, has no stand-in."""


def missing(name: str) -> NoReturn:
    way_out = next(text for pattern, text in _WAYS_OUT.items() if re.search(pattern, name.lower()))
    raise MissingKernel(f"{name} needs a GPU, and has no stand-in on the CPU. {way_out}, or run on a GPU.")


class _Opaque(type):
    """A compiled class or enum. An enum's members come into being as Python names them, each with a `name`."""

    def __getattr__(cls, name: str) -> Any:
        if not name[0].isupper():
            raise AttributeError(name)
        member: Any = type.__call__(cls, len(cls._members()))
        member.name = name
        setattr(cls, name, member)
        return member

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._members()[args[0]] if cls._members() else missing(cls.__name__)

    def _members(cls) -> list[Any]:
        return [value for value in vars(cls).values() if isinstance(value, cls)]


class Extension(types.ModuleType):
    """Any name can be imported from it. A function that has no stand-in raises when it is called."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__spec__ = importlib.machinery.ModuleSpec(name, None)
        self.__all__: list[str] = []

    def provides(self, function: F) -> F:
        """A decorator for the stand-in of the compiled function of the same name."""
        return self.provides_as(function.__name__)(function)

    def provides_as(self, name: str) -> Callable[[F], F]:
        def register(function: F) -> F:
            setattr(self, name, function)
            self.__all__.append(name)
            return function

        return register

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)

        def absent(*args: Any, **kwargs: Any) -> NoReturn:
            missing(name)

        value = _Opaque(name, (int,), {}) if name[0].isupper() else absent
        setattr(self, name, value)
        return value


tex = Extension("transformer_engine_torch")


@tex.provides
class DType(enum.IntEnum):
    kByte = 0
    kInt32 = 2
    kFloat32 = 4
    kFloat16 = 5
    kBFloat16 = 6
    kFloat8E4M3 = 7
    kFloat8E5M2 = 8
    kFloat8E8M0 = 9
    kFloat4E2M1 = 10
    kFloat8UE5M3 = 11


TORCH_DTYPES = {
    DType.kByte: torch.uint8,
    DType.kInt32: torch.int32,
    DType.kFloat32: torch.float32,
    DType.kFloat16: torch.float16,
    DType.kBFloat16: torch.bfloat16,
    DType.kFloat8E4M3: torch.float8_e4m3fn,
    DType.kFloat8E5M2: torch.float8_e5m2,
}


@tex.provides
class NVTE_Fused_Attn_Backend(enum.IntEnum):
    NVTE_No_Backend = -1
    NVTE_F16_arbitrary_seqlen = 1
    NVTE_FP8 = 2


def _numbered(name: str, members: list[str]) -> None:
    tex.provides(enum.IntEnum(name, members, start=0))  # type: ignore[misc,type-var]


_numbered("FP8FwdTensors", [f"GEMM{n}_{role}" for n in (1, 2, 3) for role in ("INPUT", "WEIGHT", "OUTPUT")])
_numbered("FP8BwdTensors", [f"GRAD_{role}{n}" for n in (1, 2, 3) for role in ("OUTPUT", "INPUT")])


@tex.provides
def get_cudnn_version() -> int:
    return 91900


@tex.provides
def get_cublasLt_version() -> int:
    return 130100


@tex.provides
def get_num_cublas_streams() -> int:
    return 1
