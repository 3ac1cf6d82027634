"""Patches for faults in Megatron, on any device. None changes a result that was right."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from megatron_det.compat.megatron import adam_state, cuda_graphs, fused_gradients, requantising
from megatron_det.compat.patches import Patches


def install(patches: Patches) -> None:
    adam_state.install(patches)
    cuda_graphs.capture_with_the_layers_generator(patches)
    fused_gradients.install(patches)
    requantising.requantise_on_load(patches)
    _pair_batched_sends(patches)
    _keep_cached_loss_mask(patches)
    _pass_gloo_groups(patches)
    _bind_router_gemm(patches)
    _accept_force_all_reduce(patches)
    _allow_sequence_parallel_norms(patches)
    _wait_for_fsdp_on_gloo(patches)
    _gather_bytes_on_gloo(patches)
    _skip_lone_reduction(patches)
    _name_a_class_for_fsdp(patches)
    _find_stragglers_on_the_gpu(patches)
    _free_permuted_tokens(patches)


def _pair_batched_sends(patches: Patches) -> None:
    """With two interleaved stages, both neighbours are one rank, and messages pair up by their order.

    In 0.16 that order swaps activations and gradients: the run repeats perfectly, and is wrong.
    """
    from megatron.core.pipeline_parallel import p2p_communication

    @patches.around(p2p_communication, "_batched_p2p_ops")
    def paired(batched: Any, **call: Any) -> Any:
        peer = call["next_pipeline_rank"]
        if peer != call["prev_pipeline_rank"]:
            return batched(**call)
        ops = [
            dist.P2POp(dist.isend if "send" in name else dist.irecv, call[name], peer, call["group"])
            for name in ("tensor_send_next", "tensor_recv_prev", "tensor_send_prev", "tensor_recv_next")
            if call[name] is not None
        ]
        return dist.batch_isend_irecv(ops) if ops else []


def _keep_cached_loss_mask(patches: Patches) -> None:
    """Before 0.21, the dataset masks its first sample's padding in the loss mask that it caches for all.

    So a sample's loss depends on which one its process read first, and a resume or another layout diverges.
    """
    from megatron.core.datasets.gpt_dataset import GPTDataset

    @patches.around(GPTDataset, "__getitem__")
    def patched_getitem(get_sample: Any, self: Any, index: Any) -> Any:
        is_first = getattr(self, "cached_loss_mask", None) is None
        sample = get_sample(self, index)
        if is_first and getattr(self, "cached_loss_mask", None) is not None:
            self.cached_loss_mask = torch.ones_like(self.cached_loss_mask)  # no other kind is cached
        return sample


def _pass_gloo_groups(patches: Patches) -> None:
    """0.16 refuses gloo groups beside explicit ones, and 0.21 refuses their absence. Ours may have either."""
    from megatron.core.process_groups_config import ProcessGroupCollection

    @patches.around(ProcessGroupCollection, "setup_process_groups_for_optimizer")
    def with_gloo(
        setup: Any, pg_collection: Any, model_chunks: Any, use_gloo_process_groups: bool = True
    ) -> Any:
        if not (use_gloo_process_groups and hasattr(pg_collection, "check_twins")):
            return setup(pg_collection, model_chunks, use_gloo_process_groups)
        pg_collection.check_twins()
        return {
            **setup(pg_collection, model_chunks, False),
            "intra_dp_cp_group_gloo": pg_collection.intra_dp_cp_gloo,
            "intra_expt_dp_group_gloo": pg_collection.intra_expt_dp_gloo,
        }


def _bind_router_gemm(patches: Patches) -> None:
    """Without Transformer Engine, 0.16's router tests a name that it never bound."""
    from megatron.core.transformer.moe import moe_utils

    if not hasattr(moe_utils, "te_general_gemm"):
        patches.set(moe_utils, "te_general_gemm", None)


def _accept_force_all_reduce(patches: Patches) -> None:
    """`finalize_model_grads` passes an argument that the FSDP2 wrapper does not take in 0.16."""
    from megatron.core.distributed import TorchFullyShardedDataParallel as Wrapper

    finish = Wrapper.finish_grad_sync
    if "force_all_reduce" not in inspect.signature(finish).parameters:
        patches.set(Wrapper, "finish_grad_sync", lambda self, force_all_reduce=False: finish(self))


def _skip_lone_reduction(patches: Patches) -> None:
    """Over one rank, this reduction returns a view, to which a local expert may not add its bias (0.16 to 0.21)."""
    from megatron.core.tensor_parallel import layers

    @patches.around(layers, "reduce_from_tensor_model_parallel_region")
    def unless_alone(
        reduce: Any, input_: torch.Tensor, group: Any = None, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        return input_ if group is not None and group.size() == 1 else reduce(input_, group, *args, **kwargs)


def _allow_sequence_parallel_norms(patches: Patches) -> None:
    """Without Transformer Engine or Apex (0.16 to 0.21), the norm refuses sequence parallelism.

    It works on each token alone. All it lacks is the mark that has its gradients summed over the ranks.
    """
    from megatron.core.models.backends import WrappedTorchNorm as Norm

    @patches.around(Norm, "__new__")
    def marked(new: Any, cls: type, config: Any, *args: Any, **kwargs: Any) -> Any:
        if not config.sequence_parallel:
            return new(cls, config, *args, **kwargs)
        unsplit = copy.copy(config)
        unsplit.sequence_parallel = False
        norm = new(cls, unsplit, *args, **kwargs)
        for parameter in norm.parameters():
            parameter.sequence_parallel = True
        return norm


def _name_a_class_for_fsdp(patches: Patches) -> None:
    """Without Transformer Engine, 0.16's FSDP adapter tests TP modules against a `TELinear` that is no class."""
    adapter = sys.modules.get("megatron.core.distributed.fsdp.mcore_fsdp_adapter")
    if not isinstance(getattr(adapter, "TELinear", object), type):
        patches.set(adapter, "TELinear", type("TELinear", (), {}))


def _find_stragglers_on_the_gpu(patches: Patches) -> None:
    """`--log-straggler` (0.16 to 0.21) broadcasts a host tensor unless the backend is named exactly nccl."""
    from megatron.core.utils import StragglerDetector

    @patches.around(StragglerDetector, "configure")
    def on_our_backend(configure: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        configure(self, *args, **kwargs)
        if dist.is_initialized() and dist.get_backend().startswith("det_nccl"):
            self.dev = torch.cuda.current_device()


def _free_permuted_tokens(patches: Patches) -> None:
    """In deterministic mode the unfused `unpermute` (0.16 to 0.21) uses `index_add_`, which saves its source.

    Backward reads only the shape of it, so each MoE layer would keep the experts' output for nothing.
    """
    from megatron.core.transformer.moe import token_dispatcher

    zero = torch.zeros((), device="cpu")

    @patches.around(token_dispatcher, "unpermute")
    def keeping_the_shape(unpermute: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = unpermute(*args, **kwargs)
        node = tokens.grad_fn
        if node is not None and node.name() == "ToCopyBackward0":
            node = node.next_functions[0][0]
        if node is not None and node.name() == "IndexAddBackward0" and hasattr(node, "_raw_saved_source"):
            with contextlib.suppress(
                RuntimeError
            ):  # Recompute or offloading has taken it with hooks of its own.
                node._raw_saved_source.register_hooks(torch.Tensor.size, zero.expand)
        return tokens


def fsdp_buffers() -> Any:
    """The module in which Megatron-FSDP communicates, or None where it cannot be imported."""
    try:
        from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer
    except ImportError:
        return None
    return param_and_grad_buffer


def _wait_for_fsdp_on_gloo(patches: Patches) -> None:
    """Megatron-FSDP (0.16 to 0.21) counts on stream order to protect a buffer that a gather is filling.

    gloo and det_gloo work on a thread instead, also for the ranks that share a GPU.
    """
    if (buffers := fsdp_buffers()) is None:
        return

    @patches.around(buffers, "_coalescing_manager")
    @contextlib.contextmanager
    def waiting(coalescing: Any, group: Any = None, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with coalescing(group, *args, **kwargs) as manager:
            yield manager
        backend = dist.get_backend(group)
        if "nccl" not in backend and "gloo" in backend:
            manager.wait()


def _gather_bytes_on_gloo(patches: Patches) -> None:
    """With FP8 weights, DDP (0.16 to 0.21) gathers buckets of two types in one call, and gloo converts them to one."""
    from megatron.core.distributed import param_and_grad_buffer

    @patches.around(param_and_grad_buffer, "dist_all_gather_func")
    def as_bytes(gather: Any, whole: torch.Tensor, mine: torch.Tensor, group: Any, **options: Any) -> Any:
        if dist.get_backend(group) == "gloo":
            whole, mine = whole.view(torch.uint8), mine.view(torch.uint8)
        return gather(whole, mine, group=group, **options)
