"""Transformer Engine's DotProductAttention over the stand-in for fused attention."""

import dataclasses
import itertools
import math

import pytest
import torch
import torch.distributed as dist

from megatron_det import register_backends
from megatron_det.compat import stack
from megatron_det.cpu import startup
from megatron_det.errors import InputError
from megatron_det.testing import run_on_ranks

RANKS = 4
ROUNDING = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-5}


@pytest.fixture(autouse=True)
def _stand_ins(monkeypatch):
    if not stack.uses_stand_ins():
        pytest.skip("tests the stand-ins")
    startup.prepare()
    allow(monkeypatch.setenv, "FUSED")


def allow(setenv, *backends):
    for name in ("FLASH", "FUSED", "UNFUSED"):
        setenv(f"NVTE_{name}_ATTN", str(int(name in backends)))


@dataclasses.dataclass(frozen=True)
class Case:
    format: str = "sbhd"
    mask: str = "causal"
    queries: tuple = (16, 16)  # the length of each sequence
    keys: tuple = ()  # where they differ
    groups: int = 8
    sizes: tuple = (8, 8)
    window: tuple | None = None
    softmax: str = "vanilla"
    dtype: torch.dtype = torch.float16
    heads = 8

    def sequences(self):
        """Queries, keys, values and the output's gradient, each as a list of [tokens, heads, size]."""
        generator, keys, (qk, v) = torch.Generator().manual_seed(0), self.keys or self.queries, self.sizes
        shapes = (self.queries, self.heads, qk), (keys, self.groups, qk), (keys, self.groups, v)
        return [
            [torch.randn(n, heads, size, generator=generator).to(self.dtype) for n in lengths]
            for lengths, heads, size in (*shapes, (self.queries, self.heads, v))
        ]

    def batch(self, sequences):
        if self.format == "thd":
            return torch.cat(sequences)
        return torch.nn.utils.rnn.pad_sequence(sequences, batch_first=self.format == "bshd")

    def module(self, **options):
        from transformer_engine.pytorch import DotProductAttention
        from transformer_engine.pytorch.attention.dot_product_attention import _attention_backends

        _attention_backends["backend_selection_requires_update"] = True
        return DotProductAttention(
            self.heads,
            self.sizes,
            num_gqa_groups=self.groups,
            qkv_format=self.format,
            attn_mask_type=self.mask,
            window_size=self.window,
            softmax_type=self.softmax,
            attention_type="cross" if self.keys else "self",
            **options,
        )

    def run(self, module, sequences):
        """The output, and the gradients of the queries, keys and values."""
        *inputs, grad = (self.batch(each).requires_grad_() for each in sequences)
        bounds = {}
        for name, lengths in (("q", self.queries), ("kv", self.keys or self.queries)):
            if "padding" in self.mask:
                bounds[f"cu_seqlens_{name}"] = torch.tensor([0, *itertools.accumulate(lengths)]).int()
                bounds[f"max_seqlen_{name}"] = max(lengths)
        out = module(*inputs, **bounds).view(grad.shape)
        out.backward(grad.detach())
        return [out.detach(), *(x.grad for x in inputs)]

    def reference(self, offset=None, factors=None):
        """The same in float64, by autograd, as lists of sequences."""
        results = []
        for index, (*inputs, grad) in enumerate(zip(*self.sequences(), strict=True)):
            q, k, v = inputs = [x.double().requires_grad_() for x in inputs]
            group = torch.arange(self.heads) * self.groups // self.heads
            shift = len(k) - len(q) if "bottom_right" in self.mask else 0
            seen = torch.ones(len(q), len(k), dtype=torch.bool)
            if "causal" in self.mask:
                seen = seen.tril(shift)
            if self.window:
                seen = seen.triu(shift - self.window[0]).tril(shift + self.window[1])
            weights = (torch.einsum("qhd,khd->hqk", q, k[:, group]) / math.sqrt(self.sizes[0])).exp() * seen
            total = weights.sum(-1, keepdim=True) + (0 if offset is None else offset.exp().view(-1, 1, 1))
            weights = weights / total.clamp(min=1e-100) * (1 if factors is None else factors[index])
            out = torch.einsum("hqk,khd->qhd", weights, v[:, group])
            out.backward(grad.double())
            results.append([out.detach(), *(x.grad for x in inputs)])
        return [list(each) for each in zip(*results, strict=True)]

    def agrees(self, found, expected):
        """For each of the four results, whether it is within rounding."""
        pairs = zip(found, map(self.batch, expected), strict=True)
        return [bool((x - y).abs().max() < ROUNDING[self.dtype] * y.abs().max()) for x, y in pairs]


CASES = {
    "causal": Case(),
    "bf16": Case(dtype=torch.bfloat16),
    "no mask, bshd": Case("bshd", "no_mask"),
    "grouped queries": Case(groups=2),
    "multi-latent": Case(sizes=(24, 16)),
    "padding": Case("bshd", "padding", (16, 5), (7, 12)),
    "padding and causal": Case("sbhd", "padding_causal", (9, 16)),
    "top left": Case(queries=(6, 6), keys=(16, 16)),
    "bottom right": Case(mask="causal_bottom_right", queries=(6, 6), keys=(16, 16)),
    "queries with no key": Case("bshd", "padding_causal_bottom_right", (8, 6), (16, 3)),
    "window": Case(window=(3, 0)),
    "window on both sides": Case(mask="no_mask", window=(3, 2)),
    "packed": Case("thd", "padding_causal", (5, 16, 1), groups=4),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_output_and_gradients_agree_with_float64(case):
    assert all(case.agrees(case.run(case.module(), case.sequences()), case.reference()))


def test_the_comparison_sees_a_window_that_is_one_key_wider():
    case = Case(window=(3, 0))
    assert not any(case.agrees(case.run(case.module(), case.sequences()), Case(window=(4, 0)).reference()))


def test_a_learnable_softmax_offset_and_its_gradient_agree_with_float64():
    case = Case(softmax="learnable")
    module, offset = case.module(), torch.linspace(-1, 2, case.heads).double().requires_grad_()
    module.softmax_offset.data.copy_(offset)
    assert all(case.agrees(case.run(module, case.sequences()), case.reference(offset)))
    torch.testing.assert_close(module.softmax_offset.grad.double(), offset.grad, atol=5e-3, rtol=5e-3)


def test_the_largest_logit_is_that_of_the_visible_keys():
    case = Case("bshd")
    q, k, v, _ = map(case.batch, case.sequences())
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()).tril() / math.sqrt(8)
    _, largest = case.module(return_max_logit=True)(q, k, v)
    torch.testing.assert_close(largest, scores.amax((0, 2, 3)).half())


def test_dropout_follows_the_generator_and_the_backward_pass_sees_its_mask():
    case = Case("bshd", "no_mask", sizes=(16, 16))
    module, (q, k, _, grad) = case.module(attention_dropout=0.25), case.sequences()
    identity = [torch.eye(16).half()[:, None].repeat(1, case.heads, 1)] * 2  # the output is then the weights
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        kept = case.run(module, [q, k, identity, grad])[0].transpose(1, 2) != 0
        torch.manual_seed(0)
        replayed, following = (case.run(module, case.sequences()) for _ in range(2))
    assert 0.7 < kept.float().mean() < 0.8
    assert all(case.agrees(replayed, case.reference(factors=kept / 0.75)))
    assert not any(case.agrees(following, case.reference(factors=kept / 0.75)))
    assert all(case.agrees(case.run(module.eval(), case.sequences())[:1], case.reference()[:1]))


@pytest.mark.parametrize(
    "case",
    [Case(dtype=torch.float32), Case(sizes=(4, 4)), Case("thd", "padding_causal", (5, 16), sizes=(4, 4))],
)
def test_unfused_attention_serves_the_rest_with_no_advice_to_install_anything(case, monkeypatch, caplog):
    monkeypatch.setenv("NVTE_MASKED_SOFTMAX_FUSION", "0")
    with pytest.raises(InputError, match=r"--bf16 or --fp16.*multiples of 8"):
        case.run(case.module(), case.sequences())
    allow(monkeypatch.setenv, "FLASH", "FUSED", "UNFUSED")
    assert all(case.agrees(case.run(case.module(), case.sequences()), case.reference()))
    assert "flash-attn" not in caplog.text


def test_asking_for_flash_attention_names_the_flag(monkeypatch):
    allow(monkeypatch.setenv, "FLASH")
    with pytest.raises(InputError, match=r"FlashAttention needs a GPU.*--attention-backend auto"):
        Case().run(Case().module(), Case().sequences())


SPLIT_CASES = [
    *itertools.product(
        ("p2p", "all_gather", "a2a"),
        (Case(groups=4), Case("bshd", "no_mask"), Case("thd", "padding_causal", (8, 24))),
    ),
    ("p2p", Case(sizes=(24, 16), dtype=torch.bfloat16)),
    ("all_gather", Case(window=(3, 0))),
    ("a2a", Case(window=(3, 0))),
    ("a2a+p2p", Case(groups=4)),
]


def part_of(rank, tensors):
    """Of each sequence, the two chunks that context parallelism gives to this rank."""
    return [[torch.cat([x.chunk(2 * RANKS)[i] for i in (rank, -1 - rank)]) for x in each] for each in tensors]


def attend_in_parts():
    register_backends()
    results, ranks = {}, list(range(RANKS))
    for backend in ("gloo", "det_gloo"):
        world = dist.new_group(backend=backend)
        levels = [
            dist.new_subgroups_by_enumeration(groups, backend=backend)[0]
            for groups in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
        ]
        for kind, case in SPLIT_CASES:
            module = case.module()
            group = levels if kind == "a2a+p2p" else world
            module.set_context_parallel_group(group, ranks, torch.cuda.Stream(), kind)
            results[backend, kind, case] = case.run(module, part_of(dist.get_rank(), case.sequences()))
    return results


def test_each_kind_of_context_parallelism_agrees_with_float64():
    for rank, results in enumerate(
        run_on_ranks(attend_in_parts, RANKS, env={"NVTE_FUSED_ATTN": "1"}, timeout=60)
    ):
        assert len(results) == 2 * len(SPLIT_CASES)
        for (backend, kind, case), found in results.items():
            expected = case.reference()
            assert all(case.agrees(found, part_of(rank, expected))), (rank, backend, kind, case)
            assert not any(case.agrees(found, part_of((rank + 1) % RANKS, expected)))
