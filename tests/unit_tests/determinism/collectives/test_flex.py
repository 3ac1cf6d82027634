"""DeepEP's and HybridEP's order of addition in torch: against the order written out, and against their kernels."""

import functools

import pytest
import torch
import torch.distributed as dist

from megatron_det.collectives import flex
from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.testing import run_on_ranks

from .reference import OVER_NCCL, operands, raw

TOKENS = 64


def _sum(terms, rounded=True):
    total = sum((term.float() for term in terms), torch.zeros(()))
    return total.bfloat16() if rounded else total


@pytest.mark.parametrize("own", [None, 5], ids=["deepep", "hybridep"])
def test_a_tokens_copies_are_added_domain_by_domain(own):
    rows = operands(12, TOKENS * 8, torch.bfloat16).view(12, TOKENS, 8)
    wanted = torch.rand(TOKENS, 12, generator=torch.Generator().manual_seed(0)) < 0.7
    first, second, third = (rows * wanted.T[..., None]).split(4)
    domains = [_sum(second, False), _sum(first), _sum(third)] if own else map(_sum, (first, second, third))
    found = flex.Copies.of(wanted, 4, own).add_up(rows[wanted.T])
    assert raw(found) == raw(_sum(domains)) != raw(flex.Copies.of(wanted, 12).add_up(rows[wanted.T]))


def _layer(dispatcher, backend, dtype):
    """An MoE layer's output and gradients."""
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
    from megatron.core.transformer.spec_utils import build_module
    from megatron.core.transformer.transformer_config import TransformerConfig

    model_parallel_cuda_manual_seed(1)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=512,
        num_attention_heads=1,
        moe_ffn_hidden_size=16,
        num_moe_experts=8,
        moe_router_topk=4,
        moe_router_dtype="fp32",
        add_bias_linear=False,
        expert_model_parallel_size=dist.get_world_size(),
        moe_token_dispatcher_type=dispatcher,
        moe_flex_dispatcher_backend=backend,
        params_dtype=dtype,
    )
    torch.manual_seed(0)
    spec = get_moe_module_spec(use_te=False, num_experts=8)  # from 0.21 a function
    build = spec if isinstance(spec, functools.partial) else functools.partial(build_module, spec)
    layer = build(config=config).to(stack.device())
    torch.manual_seed(dist.get_rank())
    x = torch.randn(TOKENS, 1, 512).to(stack.device(), dtype).requires_grad_()
    (y := layer(x)[0]).backward(x.detach())
    return [y.detach(), x.grad, *(each.grad for each in layer.parameters())]


def _compared():
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(expert_model_parallel_size=dist.get_world_size())
    for backend in ("deepep", "hybridep"):
        with Patches() as patches:
            flex.install(dist.get_world_size(), patches)
            ours = _layer("flex", backend, torch.bfloat16 if stack.gpu_in_use() else torch.float32)
        if stack.gpu_in_use():
            assert list(map(raw, ours)) == list(map(raw, _layer("flex", backend, torch.bfloat16)))
        else:
            plain = _layer("alltoall", backend, torch.float32)
            torch.testing.assert_close(ours, plain)
            assert raw(ours[0]) != raw(plain[0])


def test_it_computes_what_the_all_to_all_dispatcher_does_in_another_order():
    run_on_ranks(_compared, 4, backend="det_gloo")


@pytest.mark.gpu
def test_it_has_the_bits_of_the_real_kernels():
    pytest.importorskip("hybrid_ep_cpp")
    run_on_ranks(_compared, 4, backend="det_nccl", env=OVER_NCCL)
