"""Megatron's and Transformer Engine's own capture code, over the stand-in for CUDA graphs."""

import sys

import torch

from megatron_det.collectives.communicator import Communicator
from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.cpu.engine.extension import tex
from megatron_det.runtime import switches
from megatron_det.runtime.run import Run

from ..collectives import graphs


def with_graphs():
    """For `launch`'s `before`. The launch fails unless it has replayed a graph by step 3."""
    if stack.gpu_in_use():
        return
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import cuda_graphs

    graphs.install()
    patches = Patches()
    patches.around(switches, "before_validation")(lambda choose, job, gpu: choose(job, gpu=True))
    patches.set(random, "_CUDAGRAPH_NEEDS_GENERATOR_REGISTRATION", True)
    patches.set(cuda_graphs, "_ensure_generator_state_is_cudagraph_safe", lambda generator: generator)
    for name in ("_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool", "_cuda_releasePool"):
        patches.set(torch._C, name, lambda device, pool: None)
    for name in ("fused_attn_fwd", "fused_attn_bwd"):
        patches.around(tex, name)(graphs.as_one_kernel)
    for name, module in list(sys.modules.items()):
        if name.startswith(("megatron.", "transformer_engine.")) and "make_weak_ref" in vars(module):
            patches.set(module, "make_weak_ref", lambda tensor, **options: tensor)

    @patches.around(Run, "step")
    def after_a_replay(step, run, number, metrics):
        assert graphs.replays or number < 3
        step(run, number, metrics)

    @patches.around(Communicator, "collective")
    def one_kernel(collective, owner, call, inputs, outputs, body, *, wait, **options):
        if not torch.cuda.is_current_stream_capturing():
            return collective(owner, call, inputs, outputs, body, wait=wait, **options)
        works, inputs, outputs = [], [each.data for each in inputs], [each.data for each in outputs]
        graphs.launch(
            lambda: works.append(collective(owner, call, inputs, outputs, body, wait=True)), outputs
        )
        return works[0]
