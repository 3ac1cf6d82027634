"""More of `stand_in_cases`: MoE and the optimizers. Import it only in a rank."""

import functools

import torch
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from torch.nn import functional as F
from transformer_engine.pytorch.router import fused_moe_aux_loss

from .stand_in_cases import BF16, CASES, beside, case, normal

__all__ = ["CASES"]

# Expert 1 gets no token, and token 3 no expert.
_ROUTES = torch.tensor([[1, 0, 1, 0], [0, 0, 1, 1], [1, 0, 0, 1], [0, 0, 0, 0], [1, 0, 1, 1]]).bool()


@case((False,), (True,))
def permute_and_merge(dtype, padded):
    experts, tokens = _ROUTES.T.nonzero().T
    rows = torch.tensor([0, 1, 2, 4, 5, 6, 8, 9, 10]) if padded else torch.arange(9)
    spread = F.one_hot(rows, 12 if padded else 9).T.double()

    def function(x, probs, weights):
        if padded:
            y, row_probs, row_map, offsets, _ = te.moe_permute_and_pad_with_probs(
                x, probs, _ROUTES, _ROUTES.sum(0), 4
            )
        else:
            (y, row_probs, row_map), offsets = te.moe_permute_with_probs(x, probs, _ROUTES, 9), None
        back = functools.partial(te.moe_unpermute, y, row_map, restore_shape=x.shape, pad_offsets=offsets)
        return y, row_probs, back(merging_probs=weights), back()

    def formula(x, probs, weights):
        merged = x * (weights * _ROUTES).sum(1, keepdim=True)
        return spread @ x[tokens], spread @ probs[tokens, experts], merged, x * _ROUTES.sum(1, keepdim=True)

    return beside(function, formula, normal(dtype, 5, 8), torch.rand(5, 4), torch.rand(5, 4))


@case()
def sort_chunks(dtype):
    sizes, order, rows = torch.tensor([2, 0, 3, 1]), torch.tensor([2, 3, 1, 0]), [2, 3, 4, 5, 0, 1]
    return beside(
        lambda x, probs: te.moe_sort_chunks_by_index_with_probs(x, probs, sizes, order),
        lambda x, probs: (x[rows], probs[rows]),
        normal(dtype, 6, 8),
        torch.rand(6),
    )


@case()
def padding(dtype):
    return beside(
        lambda x: te.Fp8Padding(3, 4)(x, [3, 0, 5])[0],
        lambda x: torch.cat([F.pad(x[:3], (0, 0, 0, 1)), F.pad(x[3:], (0, 0, 0, 3))]),
        normal(dtype, 8, 4),
    )


@case(("softmax", False, None), ("softmax", True, 4), ("sigmoid", False, 4), ("sqrtsoftplus", False, None))
def router(dtype, score, pre_softmax, groups):
    """Megatron's unfused router is the formula."""
    from megatron.core.transformer.moe import moe_utils

    bias = None if score == "softmax" else torch.rand(16)
    settings = 4, pre_softmax, groups, groups and 2, 2.5, score, bias
    counts = torch.arange(16) % 5

    def route(logits, fused):
        probs, _ = moe_utils.topk_routing_with_score_function(logits, *settings, fused=fused)
        chosen, scores = moe_utils.compute_routing_scores_for_aux_loss(logits, 4, score, fused=fused)
        if not fused:
            loss = (scores.sum(0) * counts).sum() * 16 * 0.3 / (4 * 6 * 6)
            return probs, scores * chosen, loss, loss
        totals = 6, torch.tensor(6)
        return (
            probs,
            scores * chosen,
            *(fused_moe_aux_loss(scores, counts, n, 16, 4, 0.3, True) for n in totals),
        )

    logits = (torch.rand(6, 16).argsort(-1) / 4 - 2).to(dtype)  # no two are equal
    return beside(lambda x: route(x, True), lambda x: route(x, False), logits)


def _trained(dtype, fused, plain):
    """How far three steps move a parameter."""
    parameter = torch.nn.Parameter(normal(dtype, 37))
    start, wide = parameter.detach().double(), torch.nn.Parameter(parameter.detach().double())
    optimizers = fused([parameter]), plain([wide])
    for _ in range(3):
        parameter.grad = normal(dtype, 37)
        wide.grad = parameter.grad.double()
        for optimizer in optimizers:
            optimizer.step()
    return [(parameter - start, wide - start)]


@case(("decoupled",), ("l2",), ("master",), ("remainders",), ("bf16_moments",))
def adam(dtype, kind):
    shared = {"lr": 0.3, "weight_decay": 0.1, "betas": (0.8, 0.9)}
    options = {
        "adam_w_mode": kind != "l2",
        "master_weights": dtype == BF16 and kind not in ("decoupled", "l2"),
    }
    if dtype == BF16 and kind == "bf16_moments":
        options.update(exp_avg_dtype=BF16, exp_avg_sq_dtype=BF16)
    options["store_param_remainders"] = dtype == BF16 and kind == "remainders"
    plain = torch.optim.Adam if kind == "l2" else torch.optim.AdamW
    return _trained(
        dtype, lambda p: te.optimizers.FusedAdam(p, **shared, **options), lambda p: plain(p, **shared)
    )


@case((0, 0, False), (0.9, 0.2, False), (0.9, 0, True), dtypes=[torch.float32])
def sgd(dtype, momentum, dampening, nesterov):
    shared = {
        "lr": 0.3,
        "weight_decay": 0.1,
        "momentum": momentum,
        "dampening": dampening,
        "nesterov": nesterov,
    }
    return _trained(
        dtype, lambda p: te.optimizers.FusedSGD(p, **shared), lambda p: torch.optim.SGD(p, **shared)
    )


@case()
def norms_and_scales_of_lists(dtype):
    flag, tensors, half = (
        torch.zeros(1, dtype=torch.int),
        [normal(dtype, 5), normal(dtype, 3, 4)],
        torch.tensor([0.5]),
    )
    each = torch.stack([x.double().norm() for x in tensors])
    want = each.norm().view(1), each
    pairs = [*zip(tex.multi_tensor_l2norm(8, flag, [tensors], True), want, strict=True)]
    pairs += zip(
        tex.multi_tensor_unscale_l2norm(8, flag, [tensors], half, True), (x / 2 for x in want), strict=True
    )
    for function, scale in ((tex.multi_tensor_scale, 0.5), (tex.multi_tensor_scale_tensor, half)):
        targets = [torch.zeros(x.shape) for x in tensors]
        function(8, flag, [tensors, targets], scale)
        pairs += zip(targets, (x.double() / 2 for x in tensors), strict=True)
    before = flag.clone()
    tex.multi_tensor_scale(8, flag, [[half / 0], [half]], 1.0)
    return [*pairs, (torch.cat([before, flag]), torch.tensor([0.0, 1.0]))]
