"""The FP8 stand-ins against float64 references. Every check runs in one process, which loads Transformer Engine."""

import importlib
import itertools
import math
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from megatron_det.cpu.engine import mamba
from megatron_det.cpu.engine.extension import tex
from megatron_det.cpu.engine.operands import widened
from megatron_det.errors import InputError
from megatron_det.testing import run_on_ranks

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the real kernels")

E4M3, E5M2 = tex.DType.kFloat8E4M3, tex.DType.kFloat8E5M2
FORMATS = {E4M3: (torch.float8_e4m3fn, 448.0), E5M2: (torch.float8_e5m2, 57344.0)}
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def nearest(values, fp8_dtype):
    """The format's nearest finite value, by search. A tie goes to the even code."""
    grid = torch.arange(128, dtype=torch.uint8).view(FORMATS[fp8_dtype][0]).double()
    grid, size = grid[grid.isfinite()], values.double().abs().contiguous()
    above = torch.searchsorted(grid, size).clamp(1, len(grid) - 1)
    up, down = grid[above] - size, size - grid[above - 1]
    return grid[torch.where((up < down) | (up == down) & (above % 2 == 0), above, above - 1)] * values.sign()


def rounded(values, fp8_dtype, block=None, power_of_two=False):
    """A matrix after quantization, block by block, in float64."""
    result = torch.empty(values.shape, dtype=torch.float64)
    height, width = block or values.shape
    for row, column in itertools.product(range(0, len(values), height), range(0, values.shape[1], width)):
        place = slice(row, row + height), slice(column, column + width)
        scale = FORMATS[fp8_dtype][1] / values[place].abs().max().item()
        scale = torch.tensor(2.0 ** math.floor(math.log2(scale)) if power_of_two else scale)
        result[place] = nearest(values[place].float() * scale, fp8_dtype) * (1 / scale).double()
    return result


def error(found, expected):
    return ((found.double() - expected).norm() / expected.norm()).item()


def delayed(te, scale):
    return te.Float8Quantizer(torch.tensor([scale]), torch.zeros(1), E4M3)


@check
def each_copy_holds_the_nearest_values_at_its_own_scales(te):
    x = torch.randn(2, 65, 136) * torch.logspace(-3, 3, 130).view(2, 65, 1)
    matrix = x.flatten(0, 1)
    for fp8_dtype, power_of_two in ((E4M3, False), (E5M2, True)):
        options = {"rowwise": True, "columnwise": True, "force_pow_2_scales": power_of_two}
        for quantizer, blocks in (
            (te.Float8CurrentScalingQuantizer(fp8_dtype, "cpu", **options), (None, None)),
            (te.Float8BlockQuantizer(fp8_dtype, block_scaling_dim=1, **options), ((1, 128), (128, 1))),
            (te.Float8BlockQuantizer(fp8_dtype, block_scaling_dim=2, **options), ((128, 128),) * 2),
        ):
            tensor = quantizer(x)
            for columnwise, block in zip((False, True), blocks, strict=True):
                expected = rounded(matrix, fp8_dtype, block, power_of_two).float().view(x.shape)
                assert torch.equal(widened(tensor, columnwise=columnwise), expected)
                assert 1e-3 < error(expected, x) < torch.finfo(FORMATS[fp8_dtype][0]).eps / 2
            # Transformer Engine's own Python reads the layout too.
            assert torch.equal(tensor.dequantize(), tex.dequantize(tensor, tex.DType.kFloat32))
            tensor.update_usage(rowwise_usage=False, columnwise_usage=True)
            assert torch.equal(tensor.dequantize(), expected)
            with pytest.raises(InputError, match="no rowwise copy"):
                widened(tensor)


@check
def a_tensor_with_no_usable_amax_has_a_finite_scale(te):
    def scale_inv(value, **options):
        quantizer = te.Float8CurrentScalingQuantizer(E4M3, "cpu", **options)
        return quantizer(torch.tensor([[value, 0.0]]))._scale_inv.item()

    assert [scale_inv(value) for value in (0.0, math.inf, math.nan, -896.0)] == [1, 1, 1, 2]
    assert scale_inv(1e-40, force_pow_2_scales=True) == 2.0**-127
    assert scale_inv(1.0, amax_epsilon=112.0) == 0.25


@check
def delayed_scaling_saturates_and_keeps_the_largest_amax(te):
    quantizer = delayed(te, 4.0)
    tensor = quantizer(torch.tensor([[-500.0, 1.0, math.nan]]))
    assert widened(tensor)[0, :2].tolist() == [-112.0, 1.0] and widened(tensor)[0, 2].isnan()
    quantizer(torch.ones(1, 3))
    assert (quantizer.amax.item(), quantizer.scale.item(), tensor._scale_inv.item()) == (500, 4, 0.25)


@check
def the_noop_flag_leaves_values_and_amax(te):
    block = te.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True)
    for quantizer in (te.Float8CurrentScalingQuantizer(E4M3, "cpu"), block, delayed(te, 1.0)):
        tensor = quantizer(torch.full((4, 4), 7.0))
        for flag, expected in ((1.0, 7.0), (0.0, 14.0)):
            quantizer.update_quantized(torch.full((4, 4), 14.0), tensor, noop_flag=torch.tensor([flag]))
            assert widened(tensor).unique() == widened(tensor, columnwise=True).unique() == expected
            assert getattr(quantizer, "amax", expected) == expected


@check
def current_scaling_takes_the_amax_of_its_group(te):
    def with_a_larger_peer(group, amaxes, options):
        assert options.reduceOp == dist.ReduceOp.MAX and group is dist.group.WORLD
        return mock.Mock(wait=lambda: amaxes[0].clamp_(min=896.0))

    for reduces, expected in ((True, 2.0), (False, 1.0)):
        quantizer = te.Float8CurrentScalingQuantizer(E4M3, "cpu", with_amax_reduction=reduces)
        with mock.patch.object(dist.ProcessGroup, "allreduce", with_a_larger_peer):
            assert quantizer(torch.full((2, 2), 448.0))._scale_inv == expected


@check
def the_history_rolls_and_the_scale_follows_it(te):
    for algorithm, margin in (("max", 0), ("most_recent", 2)):
        history, scale, seen, expected = torch.zeros(3, 2), torch.ones(2), [0.0] * 3, 1.0
        for amax in (0.0, 9.0, 3.0, 0.0, 1.0, 2.0, math.inf, 5.0, 5.0, 6.0):
            history[0, 0] = amax / 2  # another rank saw more
            reduced = torch.tensor([amax, 0.0])
            tex.fused_amax_and_scale_update_after_reduction(
                reduced, [history], [scale], algorithm, E4M3, margin
            )
            if amax:
                seen = [*seen[1:], amax]
                chosen = max(seen) if algorithm == "max" else amax
                expected = 448 / 2**margin / chosen if math.isfinite(chosen) else expected
            assert torch.equal(scale, torch.tensor([expected, 1.0]))
            assert history.T.tolist() == [[0, *seen[1:]], [0, 0, 0]]


@check
def master_weights_are_cast_to_the_same_values_wherever_they_are_cut(te):
    utils = importlib.import_module("transformer_engine.pytorch.tensor.utils")
    master = (torch.randn(130, 144) * torch.logspace(-2, 2, 144)).bfloat16().float()
    block = te.Float8BlockQuantizer(E4M3, rowwise=True, columnwise=True)
    for quantizer, expected in (
        (te.Float8CurrentScalingQuantizer(E4M3, "cpu"), rounded(master, E4M3)),
        (block, rounded(master, E4M3, (128, 128), power_of_two=True)),
        (delayed(te, 0.5), nearest(master / 2, E4M3) * 2),
    ):
        weight = quantizer.make_empty(master.shape)
        shards = [master.view(-1)[:1001], master.view(-1)[1001:]]

        def as_two_ranks(amaxes, op, group):
            amaxes.view(2, -1).copy_(amaxes.view(2, -1).amax(0))

        assert not torch.equal(widened(weight), expected.float())
        with mock.patch.object(dist, "all_reduce", as_two_ranks):
            utils.quantize_master_weights([weight, weight], shards, [0, 1001], dist.group.WORLD)
        utils.post_all_gather_processing(weight)
        for columnwise in (False, True):
            assert torch.equal(widened(weight, columnwise=columnwise), expected.float())


def recipes():
    module = importlib.import_module("transformer_engine.common.recipe")
    return module.Float8CurrentScaling(), module.Float8BlockScaling(), module.DelayedScaling()


def linear_reference(recipe, x, weight, bias, dy):
    """The output, and the gradients of the input, the weight and the bias."""

    def cast(values, fp8_dtype, block):
        if recipe.float8_block_scaling():
            return rounded(values, E4M3, block, power_of_two=True)
        return nearest(values, fp8_dtype) if recipe.delayed() else rounded(values, fp8_dtype)

    weight, row, column = cast(weight.detach(), E4M3, (128, 128)), (1, 128), (128, 1)
    return (
        cast(x, E4M3, row) @ weight.T + bias.detach(),
        cast(dy, E5M2, row) @ weight,
        cast(dy, E5M2, column).T @ cast(x, E4M3, column),
        dy.double().sum(0),
    )


def passed_through(te, recipe, function, x, dy):
    x = x.clone().requires_grad_()
    with te.autocast(recipe=recipe):
        y = function(x)
    y.backward(dy)
    return y.detach(), x.grad


@check
def linear_multiplies_the_quantized_values_and_adds_to_main_grad(te):
    x, dy, before = torch.randn(32, 144), torch.randn(32, 48), torch.randn(48, 144)
    for recipe in recipes():
        layer = te.Linear(144, 48, fuse_wgrad_accumulation=True)
        layer.weight.main_grad, layer.bias.data = before.clone(), torch.arange(48.0)  # exact in bf16
        found = (*passed_through(te, recipe, layer, x, dy), layer.weight.main_grad - before, layer.bias.grad)
        assert max(map(error, found, linear_reference(recipe, x, layer.weight, layer.bias, dy))) < 1e-5
        assert 1e-2 < error(found[2], dy.double().T @ x.double()) < 0.1
    assert layer.fp8_meta["scaling_fwd"].scale[0] == torch.tensor(448 / x.abs().max().item())
    assert layer.fp8_meta["scaling_bwd"].scale[0] == torch.tensor(57344 / dy.abs().max().item())


@check
def layernorm_linear_quantizes_the_norms_output(te):
    x, dy = torch.randn(32, 144), torch.randn(32, 48)
    for recipe in recipes():
        layer = te.LayerNormLinear(144, 48)
        wide, gamma = x.double().requires_grad_(), torch.ones(144, dtype=torch.float64, requires_grad=True)
        normed = F.layer_norm(wide, (144,), gamma)
        y, dnormed, dweight, _ = linear_reference(recipe, normed.detach(), layer.weight, layer.bias, dy)
        normed.backward(dnormed)
        found = (*passed_through(te, recipe, layer, x, dy), layer.weight.grad, layer.layer_norm_weight.grad)
        assert max(map(error, found, (y, wide.grad, dweight, gamma.grad))) < 1e-5
        assert error(found[0], normed.detach() @ layer.weight.double().T) > 1e-2


@check
def padded_experts_each_have_their_own_scales(te):
    rows = [5, 0, 19]
    x, dy = torch.randn(24, 32) * torch.logspace(-2, 1, 24)[:, None], torch.randn(24, 16)
    for recipe in recipes():
        layer = te.GroupedLinear(3, 32, 16)

        def experts(x, layer=layer):
            padded, padded_rows = te.Fp8Padding(3)(x, rows)
            assert list(padded_rows) == [16, 0, 32]
            return te.Fp8Unpadding(3)(layer(padded, padded_rows), rows)

        y, dx = passed_through(te, recipe, experts, x, dy)
        for index, part in ((0, slice(0, 5)), (2, slice(5, 24))):
            weight, bias = getattr(layer, f"weight{index}"), getattr(layer, f"bias{index}")
            expected = linear_reference(recipe, x[part], weight, bias, dy[part])
            assert max(map(error, (y[part], dx[part], weight.grad, bias.grad), expected)) < 1e-5
            assert error(y[part], x[part].double() @ weight.double().T) > 1e-2
        assert not layer.weight1.grad.any()


@check
def gathered_columnwise_copies_are_put_in_order(te):
    whole = torch.arange(24, dtype=torch.uint8).view(6, 4)
    gathered = torch.stack([tex.fp8_transpose(part, E4M3, out=None) for part in whole.chunk(3)])
    assert not torch.equal(gathered.view(4, 6), whole.T)
    assert torch.equal(tex.swap_first_dims(gathered, out=None).view(4, 6), whole.T)


@check
def mxfp8_scales_each_32_elements_by_a_power_of_two(te):
    x = torch.randn(64, 96) * torch.logspace(-3, 3, 96)
    found = te.MXFP8Quantizer(E4M3)(x)
    for columnwise, block in ((False, (1, 32)), (True, (32, 1))):
        assert torch.equal(widened(found, columnwise=columnwise).double(), rounded(x, E4M3, block, True))


@check
def nvfp4_takes_the_nearest_value_or_one_of_two_at_random(te):
    x, grid = torch.randn(32, 64), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    blocks, whole = x.double().view(32, 4, 16), 448 * 6 / x.abs().max().double()
    scales = nearest(blocks.abs().amax(-1, keepdim=True) / 6 * whole, E4M3) / whole
    expected = grid[((blocks / scales).abs()[..., None] - grid).abs().argmin(-1)] * scales * blocks.sign()
    torch.testing.assert_close(widened(te.NVFP4Quantizer()(x)), expected.view(32, 64).float())
    draws = torch.stack([widened(te.NVFP4Quantizer(stochastic_rounding=True)(x)) for _ in range(100)])
    assert (draws.mean(0) - x).abs().mean() < (draws[0] - x).abs().mean() / 4
    turned = widened(te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True)(x), columnwise=True)
    assert (turned.T @ turned - x.T @ x).norm() < 0.2 * (x.T @ x).norm() < (turned - x).norm() * x.norm()


@check
def gathered_nvfp4_scales_are_padded_with_zeros(te):
    scales = torch.arange(1, 16, dtype=torch.uint8).view(5, 3)
    assert torch.equal(te.distributed.pad_columnwise_scale_inv(scales), F.pad(scales, (0, 1, 0, 123)))


@check
def mambas_scan_is_its_recurrence(te):
    inputs = torch.randn(2, 9, 2 * 8 + 2 * 6 + 4), torch.randn(20, 3), torch.randn(20), torch.randn(4)
    (zxbcdt, taps, bias, dt_bias), a, d = (each.double() for each in inputs), -torch.rand(4), torch.randn(4)
    z, xbc, dt = zxbcdt.split([8, 20, 4], -1)
    x, b, c = F.silu(F.conv1d(xbc.mT, taps[:, None], bias, padding=2, groups=20).mT[:, :9]).split(
        [8, 6, 6], -1
    )
    x, dt, state, ys = x.view(2, 9, 4, 2), F.softplus(dt + dt_bias)[..., None, None], 0, []
    b, c = (each.view(2, 9, 2, 1, 3).repeat_interleave(2, 2) for each in (b, c))
    for t in range(9):
        state = state * (dt[:, t] * a[:, None, None]).exp() + dt[:, t] * x[:, t, ..., None] * b[:, t]
        ys.append((state * c[:, t]).sum(-1) + d[:, None] * x[:, t])
    found = mamba.mamba_split_conv1d_scan_combined(*inputs, a, d, 4, headdim=2, ngroups=2)
    torch.testing.assert_close(
        found, (torch.stack(ys, 1).flatten(2) * F.silu(z)).float(), rtol=1e-3, atol=1e-3
    )


def run_checks():
    te, failures = importlib.import_module("transformer_engine.pytorch"), {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            with mock.patch.object(torch.version, "cuda", None):  # as in a CPU build of torch
                function(te)
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures():
    return run_on_ranks(run_checks, 1)[0]


@pytest.mark.parametrize("name", CHECKS)
def test_stand_ins(failures, name):
    assert failures[name] is None, failures[name]
