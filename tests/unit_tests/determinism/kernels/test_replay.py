"""`kernels replay`: what it reports of a bad case, and that one bad case costs no other its result."""

import json
import os
import time

import pytest
import torch

from megatron_det.cli import main
from megatron_det.kernels.entry import Case, Mode
from megatron_det.kernels.inputs import below, fp32, zeros
from megatron_det.verify import kernel_cases, kernel_workers


def stand_in(name, mode, runs):
    """Does what a case's id says."""
    if name == "crash":
        os.write(2, b"illegal memory access\n")
        os._exit(9)
    time.sleep(60 * (name == "hang"))
    return kernel_cases.Result(name, "same", str(os.getpid())), name == "poison"


@pytest.fixture
def outcomes(monkeypatch):
    monkeypatch.setattr(kernel_workers, "START_METHOD", "fork")
    monkeypatch.setattr(kernel_cases, "replay_in_worker", stand_in)
    monkeypatch.setattr(kernel_cases, "why_not", lambda case, mode: "")

    def run(names, **limits):
        cases = [Case(name, "", "") for name in names.split()]
        return [(r.outcome, r.detail) for r in kernel_workers.replay_all(cases, Mode.CPU, **limits)]

    return run


@pytest.mark.parametrize("jobs", [1, 3])
def test_a_crash_costs_one_case(outcomes, jobs):
    first, crash, last = outcomes("a crash b", jobs=jobs)
    assert (first[0], last[0]) == ("same", "same")
    assert crash == ("error", "the worker ended (exit status 9). illegal memory access")


def test_a_worker_whose_device_is_broken_is_replaced(outcomes):
    first, poison, last = outcomes("a poison b")
    assert first == poison != last


def test_a_hang_is_an_error_and_the_time_limit_is_not(outcomes):
    assert outcomes("hang", timeout=0.2) == [("error", "no result within 0.2 s")]
    assert outcomes("hang a", time_limit=0.2) == [("skipped", "the time limit was reached")] * 2


@pytest.mark.parametrize(
    ("target", "args", "options", "outcome", "detail"),
    [
        ("torch:exp", (fp32(4),), {}, "same", ""),
        ("time:perf_counter", (), {}, "differs", "output"),
        ("torch:log", (zeros(4).then(lambda x: x - 1),), {}, "error", "has NaN"),
        ("torch:exp", (fp32(4),), {"triton": True}, "error", "a fallback ran"),
        ("torch:exp", (fp32(4).grad,), {}, "same", ""),
        ("torch:detach", (fp32(4).grad,), {}, "error", "backward gave none"),
        ("torch:exp", (), {}, "error", "TypeError"),
    ],
)
def test_only_equal_bytes_from_the_real_kernel_pass(target, args, options, outcome, detail):
    result = kernel_cases.replay(Case("planted", "", target, args, **options), Mode.CPU, runs=2)
    assert result.outcome == outcome
    assert detail in result.detail


def test_the_report_says_what_ran_where_and_what_did_not(capsys):
    assert main(["kernels", "replay", "--json", "aten::sum", "TELinear"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["mode"] == ("gpu" if torch.cuda.device_count() else "cpu")
    assert (report["cases"][0]["id"], report["cases"][0]["outcome"]) == ("aten::sum", "same")
    assert report["platform"]["transformer_engine"] or report["cases"][1]["outcome"] == "skipped"


@pytest.mark.parametrize(
    ("word", "message"), [("nonesuch", "No kernel matches"), ("cupy", "No case could run")]
)
def test_replaying_nothing_is_not_a_pass(capsys, word, message):
    assert main(["kernels", "replay", word]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_an_atomic_sum_is_caught_at_the_cases_size():
    args = zeros(7, 256, dtype="float32"), 0, below(7, 512), fp32(512, 256)
    was = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        result = kernel_cases.replay(Case("atomic", "", "torch:index_add", args), Mode.GPU, runs=4)
    finally:
        torch.use_deterministic_algorithms(was)
    assert result.outcome == "differs", result
