"""What is installed on this machine, found without initialising CUDA or importing the package in question.

Importing Transformer Engine or starting CUDA would freeze the settings that the caller is about to check.
"""

import ast
import ctypes
import functools
import importlib.metadata
import importlib.util
import re
import runpy
import sys
from pathlib import Path

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def _package_file(package: str, relative: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # ValueError: a stand-in in sys.modules, which has no spec
        return None
    folders = spec.submodule_search_locations if spec else None
    return next((path for folder in folders or () if (path := Path(folder, relative)).exists()), None)


def _version(package: str, marker: str, *distributions: str) -> str | None:
    """The imported version, or else the installed one. `marker` is a path that the real package has."""
    if _package_file(package, marker) is None:
        return None
    if imported := getattr(sys.modules.get(package), "__version__", None):
        return str(imported)
    for distribution in (package, *distributions):
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "unknown"


def transformer_engine_version() -> str | None:
    return _version("transformer_engine", "pytorch")


def engine_suits_the_stand_ins() -> bool:
    """Compiled functions take their arguments by position, so no probe tells whether those are the same."""
    return (transformer_engine_version() or "").startswith("2.21.")


def apex_version() -> str | None:
    """NVIDIA Apex's version. The PyPI package of that name is unrelated, and does not count."""
    return _version("apex", "multi_tensor_apply")


def triton_version() -> str | None:
    return _version("triton", "language", "pytorch-triton", "triton-rocm", "pytorch-triton-rocm")


def megatron_version() -> str | None:
    """From the source that an import finds: a checkout on PYTHONPATH may hide an installed wheel."""
    source = _package_file("megatron.core", "package_info.py")
    version = getattr(sys.modules.get("megatron.core"), "__version__", None)
    if source is None:
        return version
    version = str(version or runpy.run_path(str(source)).get("__version__", "unknown"))
    # Megatron appends the commit of any repository around it, such as the one that holds the user's venv.
    is_checkout = (source.parents[2] / ".git").exists()
    return version if is_checkout else version.partition("+")[0]


def nccl_version() -> str | None:
    """The version of NCCL (RCCL on ROCm) that torch was built with. Imports torch."""
    import torch

    if not (torch.distributed.is_available() and torch.distributed.is_nccl_available()):
        return None
    return ".".join(map(str, torch.cuda.nccl.version()))


def library_versions() -> dict[str, str | None]:
    """The optional libraries that decide bits, with None for those that are absent."""
    return {
        "transformer_engine": transformer_engine_version(),
        "apex": apex_version(),
        "triton": triton_version(),
        "nccl": nccl_version(),
    }


def _takes(source: Path | None, function: str, parameter: str) -> bool:
    if source is None:
        return False
    for node in ast.parse(source.read_bytes()).body:
        if isinstance(node, ast.FunctionDef) and node.name == function:
            return any(argument.arg == parameter for argument in (*node.args.args, *node.args.kwonlyargs))
    return False


def fused_aux_loss_is_deterministic() -> bool:
    """Whether Transformer Engine's fused MoE loss can be asked for a fixed order, and Megatron asks."""
    kernel = _package_file("transformer_engine", "pytorch/router.py")
    return _takes(kernel, "fused_moe_aux_loss", "deterministic") and megatron_orders_fused_aux_loss()


def megatron_orders_fused_aux_loss() -> bool:
    caller = _package_file("megatron.core", "transformer/moe/moe_utils.py")
    return _takes(caller, "switch_load_balancing_loss_func", "deterministic")


def engine_is_older_than(major: int, minor: int) -> bool:
    """False if Transformer Engine is absent, or does not say its version."""
    found = re.match(r"(\d+)\.(\d+)", transformer_engine_version() or "")
    return found is not None and (int(found[1]), int(found[2])) < (major, minor)


def engine_refuses_pickles() -> bool:
    """Whether Transformer Engine loads pickled extra state only when told to, as it does from 2.17.1."""
    return _package_file("transformer_engine", "pytorch/_extra_state.py") is not None


@functools.cache
def torch_is_rocm() -> bool:
    source = _package_file("torch", "version.py")
    return source is not None and bool(runpy.run_path(str(source)).get("hip"))


def rocm_chips() -> tuple[str, ...]:
    """The architecture of each AMD GPU, such as "gfx1201", in the kernel driver's order."""
    chips = []
    for path in sorted(KFD_NODES.glob("[0-9]*/properties"), key=lambda path: int(path.parent.name)):
        try:
            properties = dict(line.partition(" ")[::2] for line in path.read_text().splitlines())
        except OSError:  # a GPU outside this container's cgroup
            continue
        if target := int(properties.get("gfx_target_version", "0")):  # 0 is a CPU
            chips.append(f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}")
    return tuple(chips)


@functools.cache
def cuda_chips() -> tuple[str, ...]:
    """The architecture of each NVIDIA GPU, such as "sm_90", from the management library."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return ()
    if nvml.nvmlInit_v2() != 0:
        return ()
    chips = []
    count, handle, major, minor = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) != 0:
            continue
        if nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor)) == 0:
            chips.append(f"sm_{major.value}{minor.value}")
    nvml.nvmlShutdown()
    return tuple(chips)


def recomputes_past_the_last_layer() -> bool:
    """Megatron 0.16's uniform recomputation takes every run of layers to be full, also a stage's last."""
    block = _package_file("megatron.core", "transformer/transformer_block.py")
    unbounded = "custom(layer_idx, layer_idx + self.config.recompute_num_layers)"
    return block is not None and unbounded in block.read_text(encoding="utf-8")
