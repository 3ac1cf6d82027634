"""Inductor on an H100 that is not there. The generated code is kept and never run.

Autograd asks the driver for a CUDA tensor's stream. So graphs are traced on the CPU, and moved before they are lowered.
"""

import contextlib
import copy
import functools
import types

import torch
import triton
from torch._dynamo import device_interface, guards
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config, graph
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget

from megatron_det.compat.patches import Patches

GPU = torch.device("cuda", 0)
H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    gcnArchName="",
)


def default(module, name, value):
    """On every thread."""
    vars(module)["_config"][name].default = value


def install():
    """For the rest of this process."""
    patches, interface = Patches(), device_interface.CudaInterface
    with FakeTensorMode():  # which gives torch a device guard that does nothing
        pass
    for name, value in {
        "_lazy_init": lambda: None,
        "current_device": lambda: 0,
        "get_device_properties": lambda device=None: H100,
        "get_device_capability": lambda device=None: (9, 0),
    }.items():
        patches.set(torch.cuda, name, value)
    patches.set(interface, "is_available", staticmethod(lambda: True))
    patches.set(interface, "get_device_properties", staticmethod(lambda device=None: H100))
    patches.set(interface, "is_bf16_supported", staticmethod(lambda **options: True))
    patches.set(interface, "current_device", staticmethod(lambda: 0))
    device_interface.caching_worker_device_properties["cuda"] = [H100]
    torch.utils._triton.has_triton.cache_clear()
    triton.runtime.driver.set_active(
        types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    )
    patches.set(guards, "profile_guard_manager", lambda *args: 0.0)  # which only takes time
    default(config, "fx_graph_cache", False)
    default(torch._functorch.config, "enable_autograd_cache", False)
    default(config, "compile_threads", 1)
    default(torch._functorch.config, "force_non_lazy_backward_lowering", True)


def _on_the_gpu(module, inputs):
    def moved(value):
        if isinstance(value, torch.device):
            return GPU
        if not isinstance(value, FakeTensor):
            return value
        with value.fake_mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=GPU)

    module = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in module.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
        if "val" in node.meta:
            node.meta["val"] = tree_map(moved, node.meta["val"])
    module.recompile()
    return module, list(map(moved, inputs))


@contextlib.contextmanager
def generating():
    """Yields a list, which gets each graph that is compiled in the block, forward or backward, with its source."""
    sources = []

    def generate(lowering):
        sources.append((lowering.orig_gm.graph, lowering.codegen()[0].value))
        return types.SimpleNamespace(call=lambda args: None)

    def lower(module, inputs, **options):
        compile_fx.compile_fx_inner(*_on_the_gpu(module, inputs), **options)
        return make_boxed_func(module.forward)

    with Patches() as patches:
        patches.set(graph.GraphLowering, "compile_to_module", generate)
        patches.set(compile_fx, "compile_fx", functools.partial(compile_fx.compile_fx, inner_compile=lower))
        yield sources


@contextlib.contextmanager
def only_tracing():
    """Dynamo notes the shapes of the calls in this block as ever, and Inductor is spared their graphs."""
    with Patches() as patches:
        patches.set(compile_fx, "compile_fx", lambda module, *args, **options: module.forward)
        yield
