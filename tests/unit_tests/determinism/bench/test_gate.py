"""`bench step`, really run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_det.compat import stack
from megatron_det.records.run import load_run

TINY = "--num-layers 1 --hidden-size 32 --seq-length 8 --vocab-size 256 --micro-batch-size 1 --warmup 1"
OURS = ("CUBLAS_WORKSPACE_CONFIG", "NCCL_ALGO")


def bench(launcher, flags, folder):
    env = {name: value for name, value in os.environ.items() if name not in OURS}
    command = [sys.executable, *launcher, "bench", "step", *TINY.split(), *flags.split()]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=500)


@pytest.fixture(scope="module")
def slowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slowed")
    flags = (
        "--nproc 2 --recipe dense --rounds 3 --profile-rounds 1 --global-batch-size 8 --run-dir runs --json "
        "--untie-embeddings-and-output-weights"
    )
    done = bench([Path(__file__).with_name("slowed.py")], flags, folder)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    return done, report, {result["variant"]: result for result in report["results"]}, folder


def test_the_gate_fails_on_a_slowed_down_run(slowed):
    done, report, results, _ = slowed
    assert list(results) == ["deterministic-mode", "deterministic-collectives", "layout-invariant"]
    assert (done.returncode, report["holds"], results["layout-invariant"]["holds"]) == (1, False, False)
    assert all(time >= 1 for _, time in results["layout-invariant"]["rounds"])


def test_the_leaderboard_names_the_slowed_range(slowed):
    leaders = {entry["name"]: entry for entry in slowed[2]["layout-invariant"]["leaderboard"]}
    assert leaders["parameter norm"]["seconds"] >= 0.99
    assert "op" in {entry["kind"] for entry in leaders.values()}


def test_default_mode_runs_with_none_of_our_settings(slowed):
    states = {path.stem: list(json.loads(path.read_text()).values()) for path in slowed[3].glob("*.json")}
    assert states == {
        "none": [False, False, False],
        "deterministic-mode": [True, True, False],
        "deterministic-collectives": [True, True, True],
        "layout-invariant": [True, True, True],
    }


def test_every_step_under_a_guarantee_is_recorded_with_its_digest(slowed):
    for variant in slowed[2]:
        run = load_run(slowed[3] / "runs" / "dense" / variant)
        assert run.finished and run.header["guarantee"] == variant
        assert len({line["state"] for line in run.steps.values()}) == 6


@pytest.mark.skipif(stack.gpu_in_use(), reason="on a GPU, cuBLAS's workspace outweighs so small a model")
def test_layout_invariance_holds_eight_more_bytes_a_parameter(slowed):
    extra = {variant: result["extra_bytes_per_parameter"]["held"] for variant, result in slowed[2].items()}
    # The digest's keys take 64 KiB, whatever the model's size.
    keys = 2**16 / slowed[1]["recipes"]["dense"]["parameters"]
    assert list(extra.values()) == pytest.approx([keys, keys, keys + 8], abs=0.05)


def test_the_gate_passes_within_its_limit_under_torchrun(tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    flags = "--recipe moe --deterministic-mode --trace --rounds 1 --profile-rounds 0 --max-ratio 1000"
    launcher = [*torchrun.split(), "--local-addr", "127.0.0.1", "-m", "megatron_det"]
    done = bench(launcher, f"{flags} --run-dir runs", tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("2 ranks on") == done.stdout.count("OK: the highest ratio") == 1
    kept = {
        path.name: {each.name for each in path.iterdir()} for path in (tmp_path / "runs" / "moe").iterdir()
    }
    assert kept["deterministic-mode+trace"] > kept["deterministic-mode"]


def _megatron_ranges():
    import torch
    from megatron.core import utils

    from megatron_det.bench.ranges import Ranges

    def names():
        with torch.autograd.profiler.profile() as profile:
            utils.nvtx_range_push("theirs")
            utils.nvtx_range_pop("theirs")
            utils.nvtx_range_push(suffix="unnamed")
            utils.nvtx_range_pop(suffix="unnamed")
        return [event.name for event in profile.function_events]

    with Ranges(""):
        inside = names()
    return inside, names()


def test_megatrons_nvtx_ranges_reach_the_profiler_only_while_asked_to():
    from megatron_det.testing import run_on_ranks

    assert run_on_ranks(_megatron_ranges, 1, backend=None) == [(["theirs", f"{__name__}.names.unnamed"], [])]


@pytest.mark.gpu
def test_on_a_gpu_the_leaderboard_has_ranges_ops_and_kernels(tmp_path):
    flags = "--recipe dense --layout-invariant --rounds 2 --global-batch-size 8 --max-ratio 1000 --json"
    done = bench(["-m", "megatron_det"], flags, tmp_path)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["device"] == "cuda"
    assert {entry["kind"] for entry in report["results"][0]["leaderboard"]} == {"range", "op", "kernel"}
