"""A slice of the suite, through Megatron's own loop. `scripts/rounding_suite.py` runs all of it."""

import pytest

from . import forks, suite

pytestmark = [pytest.mark.only_in("te"), pytest.mark.needs("transformer_engine")]

CASES = {case.name: case for case in (*suite.BUGS, *suite.HARMLESS)}


@pytest.fixture(scope="module")
def compare(server):
    yield lambda name, precision: server.call(suite.compare, CASES[name], precision)
    server.call(suite.finish)


def test_each_half_has_bugs_and_harmless_changes_on_both_models():
    assert (
        len(suite.BUGS) >= 25 and len(suite.HARMLESS) >= 25 and len(CASES) == len(suite.BUGS + suite.HARMLESS)
    )
    for half in suite.HALVES.values():
        assert {(case.module is None, case.job) for case in half} >= {
            (a, b) for a in (0, 1) for b in ("dense", "moe")
        }


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("dense: --tensor-model-parallel-size 2 on 2 ranks", "bf16"),
        ("dense: --pipeline-model-parallel-size 2 on 2 ranks", "fp32"),
        (
            "dense: --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather on 2 ranks",
            "fp32",
        ),
        ("dense: --transformer-impl transformer_engine", "fp32"),
        ("dense: scale_moved_to_the_next_module", "fp32"),
        ("moe: --tensor-model-parallel-size 2 --sequence-parallel on 2 ranks", "bf16"),
        ("moe: --expert-model-parallel-size 2 on 2 ranks", "fp32"),
        ("moe: --micro-batch-size 4", "fp32"),
    ],
)
def test_a_harmless_change_is_rounding(compare, name, precision):
    verdict = compare(name, precision)
    assert verdict.verdict == "rounding" and verdict.smallest_seen < 1e-4, str(verdict)
    assert precision == "fp32" or verdict.coarse.verdict == "rounding"
    assert not verdict.left_out or "engine" in name or "moved" in name


def test_a_job_that_cannot_run_in_fp32_is_judged_in_its_own_precision(compare):
    verdict = compare("engine: --context-parallel-size 2 on 2 ranks", "bf16")
    assert (verdict.verdict, verdict.left_out) == ("rounding", []) and 0.01 < verdict.smallest_seen < 0.1
    assert "does not run in fp32" in str(verdict)


@pytest.mark.parametrize(
    ("name", "step", "phase"),
    [
        ("tp: input_gradient_not_reduced", 1, "backward"),
        ("dense: --rotary-base 15000", 1, "forward"),
        ("dense: --norm-epsilon 1e-6", 1, "forward"),
        ("dense: weight_cached_at_the_first_step", 2, "forward"),
        ("dense: weight_decay_on_a_norm", 2, "optimizer"),  # the scheduler applies it after step 1
        ("moe: loss_not_divided_by_the_microbatches", 1, "backward"),
        ("moe: routing_of_the_microbatch_before", 1, "forward"),
        ("moe: token_lost_in_the_combine", 1, "forward"),
    ],
)
def test_a_bug_in_bf16_is_found_at_its_module(compare, name, step, phase):
    verdict = compare(name, "bf16")
    assert CASES[name].is_named_by(verdict), str(verdict)
    assert (verdict.origin.step, verdict.origin.phase) == (step, phase)


FP8 = "--bf16 --fp8-format hybrid --fp8-recipe tensorwise --fp8-param-gather --use-distributed-optimizer"


@pytest.mark.parametrize(
    ("job", "verdict"),
    [
        (f"{suite.SCRIPT} {suite.DENSE} {suite.ENGINE} {FP8}", "rounding"),
        (f"{suite.SCRIPT} --vocab-size 100", "rounding"),  # which Megatron pads by the TP size
        ("--hidden-size 32 --seq-length 16 --hidden-dropout 0.1 --reference-layout tp=2", "identical"),
    ],
    ids=["fp8", "padded", "invariant"],
)
def test_the_command_on_another_tp_size(server, tmp_path, job, verdict):
    small = "--num-layers 1 --global-batch-size 2 --compare-steps 1 --allow-rounding --with-nproc 2"
    words = ["compare", *f"{job} {small}".split(), "--with", f"{suite.TP} 2"]
    ended = server.call(forks.command, tmp_path, words, {})
    assert ended.status == 0 and ended.out.startswith(verdict), str(ended)
