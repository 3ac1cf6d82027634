import contextlib
import importlib.util
import io
import os
import sys
from pathlib import Path

import pytest
import torch

from megatron_det.compat import stack
from megatron_det.errors import DeterminismError
from megatron_det.kernels import manifest
from megatron_det.kernels.entry import TORCH
from megatron_det.kernels.inputs import Setting
from megatron_det.testing import run_on_ranks
from megatron_det.verify import kernel_cases

from ..trainer import runs

USER = """
import torch

@torch.compile(backend="eager")
def fused(x):
    return x.sin() + 1

@torch.compile(backend="eager")
def idle(x):
    return x

@torch.library.custom_op("mine::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x + x
"""
MANIFEST = """
[[kernel]]
source = "my_kernels.py"
names = ["fused"]
test = "test_fused.py"

[[kernel]]
source = "torch.ops"
names = ["mine::twice"]
exempt = "It is element-wise."
"""


def audited(step):
    """What rank 0 printed, and the error."""
    from megatron_det.runtime import audit

    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            with audit.audited():
                step()
        except DeterminismError as error:
            return out.getvalue(), str(error)
    return out.getvalue(), ""


def on_each_rank(folder):
    from megatron_det.trainer import loop

    rank, seen = torch.distributed.get_rank(), {}
    flags = f"--deterministic-collectives --train-iters 2 --num-layers 1 --bf16 {runs.DROPOUT}"
    for name, more in (("plain", ""), ("audited", "--audit-kernels")):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            loop.train(runs.arguments(f"{flags} --run-dir {folder / name} {more}"))
        seen[name] = out.getvalue()

    from megatron.core.fusions.fused_bias_swiglu import bias_swiglu_impl

    x = torch.randn(4, 8, device=stack.device(), requires_grad=True)
    seen["fusion"] = audited(lambda: bias_swiglu_impl(x, x[0]).sum().backward())
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy as loss

    labels = torch.zeros(4, 1, dtype=torch.int64, device=x.device)
    seen["refused"] = audited(
        lambda: loss(x.detach()[:, None].clone(), labels, torch.distributed.group.WORLD)
    )

    sys.path.insert(0, str(folder))
    mine = importlib.import_module("my_kernels")
    for name, where in (("unregistered", folder / "plain"), ("registered", folder)):
        os.chdir(where)
        if name == "registered":
            (folder / f"draft-{rank}").write_text(MANIFEST)
            (folder / f"draft-{rank}").replace(folder / "kernels.toml")
        seen[name] = audited(lambda: torch.ops.mine.twice(mine.fused(x.detach())) if rank == 1 else None)
    return seen


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    (folder / "my_kernels.py").write_text(USER)
    return folder, run_on_ranks(on_each_rank, 2, folder, backend="det_gloo")


def test_an_audit_lists_the_first_steps_operators_and_changes_no_bit(job):
    folder, (seen, _) = job
    assert runs.steps(folder / "audited") == runs.steps(folder / "plain") != []
    assert seen["audited"].count("Kernel audit") == 1 and "Kernel audit" not in seen["plain"]
    assert "aten::embedding_dense_backward" in seen["audited"] and "aten::add" in seen["audited"]


def test_a_fusion_is_listed_with_its_backward_and_an_idle_one_is_not(job):
    listing, error = job[1][0]["fusion"]
    assert "fused_bias_swiglu:bias_swiglu\n" in listing and "fused_bias_swiglu:bias_swiglu_back\n" in listing
    assert "weighted" not in listing and not error


def test_a_refused_kernel_fails(job):
    assert "fused_cross_entropy:calculate_logits_max is refused" in job[1][0]["refused"][1]


def test_an_unregistered_kernel_on_one_rank_fails_on_every_rank(job):
    for seen in job[1]:
        error = seen["unregistered"][1]
        assert "my_kernels:fused is unregistered (first on rank 1)" in error
        assert "mine::twice is unregistered" in error and "idle" not in error


def test_a_users_manifest_registers_their_kernels(job):
    listing, error = job[1][0]["registered"]
    assert "in your manifest   my_kernels:fused" in listing and not error


def run_the_example(folder, flags):
    from megatron_det.launch import run

    argv = [
        "--deterministic-mode",
        "--train-iters",
        "2",
        "--num-layers",
        "1",
        "--run-dir",
        str(folder),
        *flags,
    ]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        run._rank_main(str(Path(__file__).parents[4] / "examples/pretrain_script.py"), argv)
    return out.getvalue()


@pytest.mark.needs("megatron.training")
def test_a_users_script_is_audited_and_keeps_its_bits(tmp_path):
    run_on_ranks(run_the_example, 1, tmp_path / "plain", [], backend=None)
    (said,) = run_on_ranks(run_the_example, 1, tmp_path / "audited", ["--audit-kernels"], backend=None)
    assert said.count("Kernel audit") == 1 and "fused_bias_dropout:bias_dropout_add_fused_train" in said
    assert runs.steps(tmp_path / "audited") == runs.steps(tmp_path / "plain") != []


def operators_of_each_case():
    from megatron_det.kernels import activity

    missed = []
    for entry in manifest.entries():
        for case in entry.cases if entry.source == TORCH else ():
            function, args, kwargs = kernel_cases.build(case, Setting("cpu", "float32", 8))
            with activity.watching() as seen:
                output = function(*args, **kwargs)
                if getattr(output, "requires_grad", False):
                    output.sum().backward()
            missed += [entry.name] * (not {entry.name, entry.name + "_"} & seen.operators.keys())
    return missed


def test_each_operators_case_dispatches_that_operator():
    assert run_on_ranks(operators_of_each_case, 1) == [[]]


@pytest.mark.gpu
def test_on_a_gpu_compiled_functions_are_listed_and_no_bit_changes(job):
    test_an_audit_lists_the_first_steps_operators_and_changes_no_bit(job)
    test_a_fusion_is_listed_with_its_backward_and_an_idle_one_is_not(job)


def launch_and_audit():
    from megatron_det.numerics.ordered_sum_triton import ordered_sum_with_triton

    rows = torch.ones(3, 64, device="cuda")
    return audited(lambda: ordered_sum_with_triton(rows, rows.new_empty(64)))


@pytest.mark.gpu
@pytest.mark.needs("triton")
def test_a_triton_launch_is_listed_under_its_launcher():
    ((listing, error),) = run_on_ranks(launch_and_audit, 1)
    assert "ordered_sum_triton:ordered_sum_with_triton" in listing and not error
