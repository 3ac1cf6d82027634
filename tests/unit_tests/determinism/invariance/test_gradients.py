"""The gradients are right, and what the grid cannot carry is said."""

import math
import warnings

import pytest
import torch

from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError, DeterminismWarning
from megatron_det.invariance.api import LayoutInvariance
from megatron_det.testing import run_on_ranks

from ..trainer.runs import OVERLAP, SHARDED, arguments


def trainer(flags="", scale=1.0):
    from megatron_det.trainer.trainer import Trainer

    built = Trainer(arguments(f"--layout-invariant --num-layers 2 --clip-grad 0 {flags}"))
    built.config.grad_scale_func = lambda loss: loss * scale
    return built


def gradients(built):
    return [parameter.main_grad.clone() for parameter in built.model[0].parameters()]


def _errors(flags="", scale=1.0):
    """For each weight: our error against the float64 sum of the microbatches, and float32 accumulation's."""
    built = trainer(f"--global-batch-size 32 --untie-embeddings-and-output-weights {flags}", scale)
    terms = {parameter: [] for parameter in built.model[0].parameters()}
    for parameter, seen in terms.items():
        parameter.register_hook(lambda gradient, seen=seen: seen.append(gradient.clone()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DeterminismWarning)
        built.step()
    errors = []
    for parameter, seen in terms.items():
        exact = sum(term.double() for term in seen)
        errors.append([float((total - exact).norm()) for total in (parameter.main_grad, sum(seen))])
    built.close()
    return errors, [str(warning.message) for warning in caught if warning.category is DeterminismWarning]


def are_as_close_to_float64_as_float32_accumulation_is():
    for flags, scale in [("", 1.0), ("--gradient-grid 68", 1e-6), ("--gradient-grid 28", 1e6)]:
        errors, said = _errors(flags, scale)
        assert all(ours <= ordinary for ours, ordinary in errors) and not said


def warn_on_a_coarse_grid():
    errors, (warning,) = _errors(scale=1e-6)
    assert any(ours > ordinary for ours, ordinary in errors)
    assert not _errors(warning[warning.index("--gradient-grid") : -1], 1e-6)[1]


def never_wrap_around():
    for flags in ("", f"--reference-layout current {OVERLAP}"):
        built = trainer(flags, scale=1e6)
        before = [parameter.clone() for parameter in built.model[0].parameters()]
        with pytest.raises(DeterminismError, match=r"overflow.*--gradient-grid \d+"):
            built.step()
        assert all(map(torch.equal, before, built.model[0].parameters()))
        built.close()


def carry_nan_and_infinity_to_every_rank():
    for value, found, flags in [
        (math.nan, math.isnan, ""),
        (-math.inf, math.isinf, ""),
        (math.nan, math.isnan, f"--reference-layout current {SHARDED}"),
    ]:
        built = trainer(flags)
        if torch.distributed.get_rank() == 1:
            next(built.model[0].parameters()).register_hook(
                lambda gradient, v=value: torch.full_like(gradient, v)
            )
        assert found(built.step()["grad-norm"])
        built.close()


def reach_megatrons_nan_check():
    from megatron.core.rerun_state_machine import initialize_rerun_state_machine

    initialize_rerun_state_machine()
    built = trainer(scale=math.nan)
    built.model[0].ddp_config.check_for_nan_in_grad = True
    with pytest.raises(RuntimeError, match="found NaN"):
        built.step()


def _fuse_weight_gradients(built):
    """Stands in for Apex's kernel, which Megatron's own linear layers then call."""
    from types import SimpleNamespace

    from megatron.core.tensor_parallel import layers

    calls = []

    def add_product(inputs, output_gradient, main_grad):
        calls.append(main_grad.add_(output_gradient.flatten(0, -2).t().matmul(inputs.flatten(0, -2))))

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add_product)
    for module in built.model[0].modules():
        if isinstance(module, layers.ColumnParallelLinear | layers.RowParallelLinear):
            module.gradient_accumulation_fusion = True
    return calls


def are_the_same_from_kernels_that_add_into_main_grad():
    for flags in ("", "--overlap-grad-reduce", "--reference-layout current"):
        results = []
        for fused in (False, True):
            built = trainer(flags)
            calls = _fuse_weight_gradients(built) if fused else []
            results.append(
                [built.step() for _ in range(2)] + [g.cpu().numpy().tobytes() for g in gradients(built)]
            )
            assert bool(calls) == fused
            built.close()
        assert results[0] == results[1]


def refuse_a_write_outside_the_backward_pass():
    for flags in ("", "--reference-layout current"):
        built = trainer(flags)
        weight = next(built.model[0].parameters())
        built.model[0].register_forward_hook(
            lambda *_, weight=weight: weight.main_grad.add_(1) is None or None
        )
        with pytest.raises(DeterminismError, match="wrote to main_grad"):
            built.step()
        built.close()


def refuse_the_last_steps_gradients():
    built = trainer("--reference-layout current")
    built.step()
    built.model[0].zero_grad_buffer = lambda: None
    with pytest.raises(DeterminismError, match="not zeroed"):
        built.step()


def are_ordinary_again_after_detach():
    from megatron_det.trainer.trainer import Trainer

    built = trainer()
    built.run.invariance.detach()
    built.run.invariance = None
    detached = built.step()
    built.close()
    assert detached == Trainer(arguments("--deterministic-collectives --num-layers 2 --clip-grad 0")).step()


def _as_if_fused(call, given):
    with Patches() as patches:
        patches.set(given["model"][0].config, "gradient_accumulation_fusion", True)
        call()


def are_aligned_alike_with_any_optimizer():
    """cuBLASLt picks a fused layer's kernel by the alignment of `main_grad`."""
    found = []
    for flags in ("", "--overlap-grad-reduce", SHARDED):
        with Patches() as patches:
            patches.wrap(LayoutInvariance, "attach", _as_if_fused)
            built = trainer(f"--ffn-hidden-size 37 {flags}")
        assert not any(parameter.main_grad.storage_offset() % 64 for parameter in built.model[0].parameters())
        built.step(), built.step()
        found.append(gradients(built))
        built.close()
    assert any(gradient.numel() % 64 for gradient in found[0])
    assert all(all(map(torch.equal, found[0], other)) for other in found[1:])


@pytest.mark.parametrize(
    ("check", "ranks"),
    [
        (are_as_close_to_float64_as_float32_accumulation_is, 1),
        (warn_on_a_coarse_grid, 1),
        (never_wrap_around, 3),
        (carry_nan_and_infinity_to_every_rank, 3),
        (reach_megatrons_nan_check, 1),
        (are_the_same_from_kernels_that_add_into_main_grad, 3),
        (refuse_a_write_outside_the_backward_pass, 1),
        (refuse_the_last_steps_gradients, 1),
        (are_ordinary_again_after_detach, 1),
        (are_aligned_alike_with_any_optimizer, 1),
    ],
)
def test_gradients(check, ranks):
    run_on_ranks(check, ranks)


def _dropout_masks():
    built = trainer("--hidden-dropout 0.5 --global-batch-size 4")
    draws = []
    for layer in built.model[0].module.decoder.layers:
        layer.mlp.register_forward_hook(
            lambda _, inputs, output: draws.append(torch.rand(4, device=inputs[0].device).tolist())
        )
    built.step(), built.step()
    return draws


def test_each_step_microbatch_and_layer_has_a_stream_of_its_own():
    (draws,) = run_on_ranks(_dropout_masks, 1)
    assert len({tuple(draw) for draw in draws}) == len(draws) == 8
