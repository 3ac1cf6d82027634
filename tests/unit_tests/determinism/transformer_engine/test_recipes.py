"""Each recipe on Transformer Engine's modules: over stand-in kernels on a CPU, and over its own on a GPU."""

import types

import pytest
import torch
import torch.distributed as dist

from megatron_det.records.run import load_run

from ..trace import faults
from ..trainer.runs import steps
from .recipes import RECIPES, launch

FAULTY = "decoder.layers.0.self_attention.linear_proj"


def plant_a_fault(model):
    """Inside one of Transformer Engine's modules, where none of its hooks shows it."""
    if dist.get_rank() == 1:
        module = faults.find(model, FAULTY)
        assert any(kind.__module__.startswith("transformer_engine") for kind in type(module).__mro__)
        forward = module.forward

        def faulty(*args, **kwargs):
            faults.nudge_output(module, args, output := forward(*args, **kwargs))
            return output

        module.forward = faulty


@pytest.fixture(scope="module", params=RECIPES)
def ran(request, device, tmp_path_factory):
    """Five launches: straight through, up to step 2, on from there, on from there with a fault, and on one rank."""
    recipe, folder = RECIPES[request.param], tmp_path_factory.mktemp(request.param)

    def run(name, flags, ranks=recipe.ranks, layout=recipe.layout, **options):
        flags = f"{recipe.model} {layout} --deterministic-collectives --run-dir {folder / name} {flags}"
        return launch(ranks, flags, env=recipe.env, **options)

    load = f"--load {folder}/saves"
    outcomes = [
        run("straight", "--trace-steps 3" + " --check-replicas 1" * ("fsdp" not in recipe.model)),
        run("resumed", f"--save {folder}/saves --save-interval 2 --exit-interval 2"),
        run("resumed", load),
    ]
    run("faulty", f"{load} --trace-steps 3 --exit-interval 3", plant=plant_a_fault)
    run("alone", f"{load} --no-load-rng --exit-interval 3 {recipe.alone}", 1, "")
    return types.SimpleNamespace(recipe=recipe, folder=folder, outcomes=outcomes, device=device)


def test_it_repeats_and_resumes_bit_for_bit(ran):
    straight = steps(ran.folder / "straight")
    assert steps(ran.folder / "resumed") == straight
    assert len({line["state"] for line in straight}) == len({line["aux-state"] for line in straight}) == 4
    assert not [text for said, _ in ran.outcomes for text in said if "bits will change" in text]


def test_a_fault_inside_a_module_changes_the_bits_and_is_traced_to_it(ran):
    comparison = faults.compare(ran.folder / "straight", ran.folder / "faulty")
    assert comparison.first.step == 3
    assert faults.where(comparison.origin)[:4] == (3, 1, FAULTY, "forward"), str(comparison)


def test_no_floating_point_sum_is_native(ran):
    assert [sums for _, sums in ran.outcomes] == [set()] * 3


def test_it_agrees_with_one_rank(ran):
    (alone,), spread = steps(ran.folder / "alone"), steps(ran.folder / "straight")[2]
    assert spread["lm loss"] == pytest.approx(alone["lm loss"], rel=ran.recipe.tolerance / 10)
    assert spread["grad-norm"] == pytest.approx(alone["grad-norm"], rel=ran.recipe.tolerance)


def test_the_record_says_whose_kernels_ran(ran):
    platform = load_run(ran.folder / "straight").header["platform"]
    assert (
        (platform.get("kernels") == "stand-ins")
        == (ran.device == "stand-ins")
        == (platform["device"] == "cpu")
    )


@pytest.mark.parametrize("name", ["deepseek", "context", "fp8-blockwise", "fp8-delayed", "fp16", "fsdp"])
def test_it_repeats_on_native_collectives(name, device, tmp_path):
    recipe = RECIPES[name]
    if device == "gpu" and torch.cuda.device_count() < recipe.ranks:
        pytest.skip("native NCCL needs a GPU for each rank")
    for run in "ab":
        flags = (
            f"{recipe.model} {recipe.layout} --deterministic-mode --train-iters 2 --run-dir {tmp_path / run}"
        )
        _, native_sums = launch(recipe.ranks, flags, env=recipe.env)
        assert native_sums
    first, second = steps(tmp_path / "a")
    assert steps(tmp_path / "b") == [first, second] and first["state"] != second["state"]
