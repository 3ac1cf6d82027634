"""`megatron-det selftest` passes here, names each planted fault, and shows nothing private."""

import contextlib
import io
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_det import cli
from megatron_det.testing import run_on_ranks

pytestmark = [pytest.mark.needs("transformer_engine"), pytest.mark.only_in("te")]


def _selftest(folder, words, fault=None):
    from . import faults

    os.chdir(folder)
    if fault:
        getattr(faults, fault)()
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return cli.main(["selftest", "-o", "report.json", *words]), out.getvalue(), err.getvalue()


def _without_a_launcher(*args):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_USE_AGENT_STORE"):
        del os.environ[name]
    return _selftest(*args)


def only(*words):
    return [each for word in words for each in ("--only", word)]


def selftest(folder, *words, fault=None, env=None):
    """The exit status, what it printed and the file."""
    ((status, out, err),) = run_on_ranks(_without_a_launcher, 1, folder, words, fault, backend=None, env=env)
    return status, out + err, json.loads((folder / "report.json").read_text())


def rows(report, result):
    return {row["check"]: row["detail"] for row in report["checks"] if row["result"] == result}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def test_everything_that_can_run_here_holds_and_the_rest_is_skipped(tmp_path):
    status, printed, report = selftest(tmp_path)
    assert (status, report["holds"], report["ranks"], rows(report, "failed")) == (0, True, 3, {})
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]

    def runs(*features):
        models = (", ".join(filter(None, [kind, each])) for each in features for kind in ("dense", "MoE"))
        return {f"{model}: {run}" for model in models for run in ("rerun", "resume", "replay")}

    held, skipped = rows(report, "held"), rows(report, "skipped")
    (kernels,) = (name for name in held if name.startswith("kernels"))
    assert held.keys() >= {"collectives", "our arithmetic", *runs("", "Transformer Engine", "FP8")}
    assert (
        skipped.keys() >= {*runs("CUDA graphs"), "MoE, DeepEP: replay"} and not held.keys() & skipped.keys()
    )
    assert skipped["MoE, CUDA graphs: resume"] == "needs a GPU"
    same, cases = map(int, re.findall(r"\d+", kernels))
    assert same > 100 and same + sum(int(name.split()[1]) for name in skipped if "kernels" in name) == cases

    stand_ins = {row["check"] for row in report["checks"] if row["stand_ins"]}
    assert stand_ins == {kernels, *runs("Transformer Engine", "FP8")}
    assert re.search(r"^held +MoE, FP8: replay .* \(stand-in kernels\)$", printed, re.M)
    assert re.search(r"^skipped +MoE, DeepEP: rerun +needs a GPU$", printed, re.M)

    guarantees = (
        "deterministic-mode",
        "deterministic-collectives",
        "layout-invariant",
        "reference-layout(current)",
    )
    costs = {
        (cost["what"], cost["variant"], cost["against"]) for cost in report["costs"] if cost["ratio"] > 0
    }
    assert costs == {
        *((f"{name} of 1 MiB", "det_gloo", "gloo") for name in ("all-reduce", "reduce-scatter")),
        *(
            (f"a step of {model}", name, "plain Megatron")
            for model in ("dense", "moe")
            for name in guarantees
        ),
    }


def test_the_jobs_with_graphs_and_the_flex_dispatcher_hold_over_stand_ins_on_four_ranks(tmp_path):
    words = only("CUDA graphs: replay", "dense, CUDA graphs: resume", "DeepEP: replay", "dense: replay")
    status, _, report = selftest(tmp_path, "--nproc", "4", *words, fault="graphs_and_deep_ep")
    assert (status, rows(report, "failed"), len(rows(report, "held"))) == (0, {}, 5)
    assert "tp2-pp2" in rows(report, "held")["dense: replay"]


@pytest.mark.parametrize(
    ("fault", "words", "failed", "held"),
    [
        ("transport", only("collectives", "arithmetic"), {"collectives": "det_gloo: .* is wrong on rank"}, 1),
        (
            "kernels",
            only("kernels", "arithmetic"),
            {
                "our arithmetic": "^rank 2: wrong on cpu: the sum of squares$",
                "kernel fusions.fused_bias_swiglu:swiglu": "differs",
            },
            1,
        ),
        ("fallback", only("collectives"), {"collectives": "The Triton kernel disagrees"}, 0),
        ("lost_sample", ["--nproc", "1", *only("dense: re")], {"dense: resume": "step 2 differs .* data"}, 1),
        (
            "no_graphs",
            ["--nproc", "1", *only("dense, CUDA graphs: rerun")],
            {"dense, CUDA graphs: rerun": "captured no CUDA graph"},
            0,
        ),
    ],
)
def test_a_fault_fails_its_check_by_name(tmp_path, fault, words, failed, held):
    status, printed, report = selftest(tmp_path, *words, fault=fault)
    found = rows(report, "failed")
    assert (status, report["holds"], len(rows(report, "held"))) == (1, False, held)
    assert {name for name in found if "swiglu" not in name} <= failed.keys()  # other kernels call that one
    for name, pattern in failed.items():
        assert re.search(pattern, found[name]) and re.search(rf"^failed +{re.escape(name)}  ", printed, re.M)


def test_an_error_in_the_job_fails_each_of_its_checks_and_keeps_its_traceback(tmp_path):
    status, _, report = selftest(tmp_path, "--nproc", "1", *only("dense: re"), fault="error_in_a_step")
    said = "in the job, rank 0: RuntimeError: an illegal access"
    assert (status, rows(report, "failed")) == (1, {"dense: rerun": said, "dense: resume": said})
    assert all("in broken_step" in row["error"] for row in report["checks"] if row["result"] == "failed")


def test_a_rank_that_crashes_or_hangs_costs_one_check(tmp_path):
    words = ["--timeout", "12", *only("collectives", "arithmetic", "cost of sums")]
    status, _, report = selftest(tmp_path, *words, fault="crash_and_hang")
    assert status == 1 and report["costs"]
    assert rows(report, "failed") == {
        "collectives": "rank 1: died (SIGSEGV)",
        "our arithmetic": "rank 2: no result within 12 s",
    }


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        (only("DeepEP"), {}, "No chosen check can run here"),
        (only("arithmetic"), {"CUBLAS_WORKSPACE_CONFIG": ":1:1"}, "Set CUBLAS_WORKSPACE_CONFIG=:4096:8"),
        (only("nothing"), {}, "--only nothing is in no check's name"),
        (["-o", "/dev/null/report.json"], {}, "cannot write /dev/null/report.json"),
        (["--run-dir", "/dev/null/runs"], {}, "Give a writable --run-dir"),
        (["--nproc", "0"], {}, "Give 1 or more"),
    ],
)
def test_unusable_input_has_status_2_and_holds_nothing(tmp_path, words, env, message):
    ((status, _, said),) = run_on_ranks(_without_a_launcher, 1, tmp_path, words, backend=None, env=env)
    assert status == 2 and message in said
    assert not any(json.loads(path.read_text())["holds"] for path in tmp_path.glob("*.json"))


def _as_a_task_of_slurm(parent, port, words):
    """Each task is a node, with a name, a user and a folder of its own."""
    rank = os.environ["RANK"]
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID="0", SLURM_NTASKS="3", SLURM_STEP_NUM_TASKS="3")
    os.environ.update(MASTER_PORT=str(port), LOGNAME=f"zelda{rank}")
    socket.gethostname = lambda: f"gpu-node{rank}"
    (folder := Path(parent, f"secret project {rank}")).mkdir()
    return _without_a_launcher(folder, words, "private_error")


def test_under_slurm_a_fault_reaches_every_node_and_the_file_has_nothing_private(tmp_path):
    words = only("collectives", "dense: re")
    ended = run_on_ranks(_as_a_task_of_slurm, 3, tmp_path, free_port(), words, backend=None)
    assert [(status, bool(out)) for status, out, _ in ended] == [(1, True), (1, False), (1, False)]
    (file,) = tmp_path.glob("*/*")
    report = json.loads(text := file.read_text())
    assert rows(report, "failed") == {
        "collectives": "rank 1: OSError: <user>@<host> cannot reach <host> (<address>), or open <path>"
    }
    assert list(rows(report, "held")) == ["dense: rerun"]
    assert "do not share the folder" in rows(report, "skipped")["dense: resume"]
    assert 'faults.py\\", line' in text
    private = ("zelda", "gpu-node", "lab.example", "secret", "project", "10.1.2.3", "127.0.0.1", "/")
    assert [word for word in private if word in text + ended[0][1]] == []


def test_two_torchrun_nodes_resume_replay_and_measure(tmp_path):
    job = f"-m torch.distributed.run --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    job += " --local-addr 127.0.0.1 --nproc-per-node 1 --node-rank"
    ours = ["-m", "megatron_det", "selftest", "--json", *only("collectives", "MoE: re", "cost")]
    with contextlib.ExitStack() as exits:
        nodes = []
        for node in "01":
            command = [sys.executable, *job.split(), node, *ours]
            nodes.append(exits.enter_context(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE)))
            exits.callback(nodes[-1].terminate)
        printed = [node.communicate(timeout=300)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0] and not printed[1]
    report = json.loads(printed[0])
    assert list(rows(report, "held")) == ["collectives", "MoE: rerun", "MoE: resume", "MoE: replay"]
    assert report["ranks"] == 2 and len(report["costs"]) == 10 and not list(tmp_path.iterdir())
