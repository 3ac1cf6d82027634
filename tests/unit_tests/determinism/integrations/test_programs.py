"""`run` and `verify` on programs that are not built on megatron.training. The launches are forked."""

import dataclasses
import json
import shlex
import sys
import textwrap

import pytest

from megatron_det.cli import main
from megatron_det.errors import InputError
from megatron_det.records.run import load_run
from megatron_det.runtime.request_variable import Request
from megatron_det.testing import RankError, run_on_ranks
from megatron_det.verify import launches

from ..trainer.runs import steps
from .test_examples import EXAMPLES

SCRIPT = str(EXAMPLES / "unmodified.py")
START = """
import sys, torch, torch.distributed as dist
from torch import nn
torch.manual_seed(0)
def train(model, *optimizers):
    model.zero_grad()
    model(torch.ones(2, 4)).square().sum().backward()
    for optimizer in optimizers:
        optimizer.step()
"""


def _run(script, *argv):
    """As one rank of `run`. Returns the number of native floating-point sums."""
    from megatron_det.adapters import attachment
    from megatron_det.launch import run
    from megatron_det.testing.native_sums import record_native_sums

    with record_native_sums() as sums:
        run._rank_main(str(script), list(map(str, argv)))
        attachment.detach()
    return len(sums)


def run(ranks, *argv, **env):
    return sum(run_on_ranks(_run, ranks, *argv, backend=None, env=env, timeout=120))


def program(folder, text):
    (folder / "program.py").write_text(START + textwrap.dedent(text))
    return folder / "program.py"


@pytest.fixture
def forked(monkeypatch):
    def launch(self, command, request, env, output):
        run(int(command[5]), *command[6:], **request.environment())

    monkeypatch.setattr(launches.Launcher, "launch", launch)


@pytest.mark.parametrize(
    ("flag", "same"), [("--deterministic-collectives", True), ("--deterministic-mode", False)]
)
def test_a_ddp_script_that_asks_for_gloo_ignores_its_bucket_size_under_fixed_order_only(tmp_path, flag, same):
    for size in ("0.01", "25"):
        assert (run(3, SCRIPT, flag, "--bucket-mb", size, "--run-dir", tmp_path / size) == 0) == same
    assert [list(line) for line in steps(tmp_path / "25")] == [["step", "loss", "state", "aux-state"]] * 5
    assert (steps(tmp_path / "0.01") == steps(tmp_path / "25")) == same
    assert load_run(tmp_path / "25").finished


def test_verify_names_an_unseeded_dropout_in_the_first_step_of_fsdp2(forked, tmp_path, capsys):
    argv = ["verify", "--json", "--nproc", "2", SCRIPT, "--deterministic-collectives", "--fsdp"]
    assert main([*argv, "--unseeded-dropout", "--run-dir", str(tmp_path)]) == 1
    origin = json.loads(capsys.readouterr().out)["origin"]
    assert (origin["step"], origin["module"]) == (1, "2")
    assert "unmodified.py" in origin["location"]
    assert list(load_run(tmp_path / "first-traced").steps) == [1]


def test_a_layout_that_no_trainer_would_take_up_is_refused(forked, tmp_path):
    with pytest.raises(RankError, match="--layouts sets the TP, PP and EP sizes"):
        main(["verify", "--layouts", "pp2,dp1", SCRIPT, "--run-dir", str(tmp_path)])


def test_a_request_passes_through_a_shell_and_the_users_own_variables_join_it(monkeypatch):
    monkeypatch.setenv("MEGATRON_DET_JITTER", "1")
    monkeypatch.setenv("MEGATRON_DET_RUN_DIR", "mine")
    assert Request.current() == Request(run_dir="mine", perturbed=True)
    asked = Request(flags=["--trace-ranks", "0,1"], layout={"context_parallel_size": 2}, prefix="/a b/it's")
    value = asked.environment()["MEGATRON_DET_REQUEST"]
    assert shlex.quote(value) == value and "," not in value
    monkeypatch.setenv("MEGATRON_DET_REQUEST", value)
    assert Request.current() == dataclasses.replace(asked, run_dir="mine")
    for damaged in (value[:-9], '{"unknown": 1}', "7"):
        monkeypatch.setenv("MEGATRON_DET_REQUEST", damaged)
        with pytest.raises(InputError, match="Pass it on unchanged"):
            Request.current()


def test_the_record_is_the_one_that_a_recorder_of_the_programs_own_keeps(tmp_path):
    script = program(
        tmp_path,
        """
        import contextlib, megatron_det
        from torch.distributed.optim import ZeroRedundancyOptimizer
        dist.init_process_group("gloo")
        group = dist.new_group(backend="gloo")
        assert dist.get_backend(group) == "det_gloo"
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4), process_group=group)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        own = megatron_det.Recorder(sys.argv[1], model, optimizer) if sys.argv[1:] else None
        with own or contextlib.nullcontext():
            for step in (1, 2):
                train(model, optimizer)
                own and own.step(step)
        """,
    )
    run(2, script, "--deterministic-collectives", "--check-replicas", 1, "--run-dir", tmp_path / "found")
    moved = Request(run_dir=str(tmp_path / "own"), flags=["--trace"]).environment()
    run(2, script, tmp_path / "named", "--deterministic-collectives", **moved)
    found = [
        {name: line[name] for name in ("step", "state", "aux-state")} for line in steps(tmp_path / "found")
    ]
    assert found == steps(tmp_path / "own") and not (tmp_path / "named").exists()
    assert "trace" in load_run(tmp_path / "own").launches[0]


def test_every_trained_module_is_covered_also_one_that_comes_later(tmp_path):
    script = program(
        tmp_path,
        """
        first = nn.Linear(4, 4)
        train(first, early := torch.optim.SGD(first.parameters()))
        second = nn.Linear(4, 4)
        train(second, late := torch.optim.SGD(second.parameters(), lr=float(sys.argv[1])))
        """,
    )
    for rate in ("0.1", "0.2"):
        run(1, script, rate, "--run-dir", tmp_path / rate)
    a, b = steps(tmp_path / "0.1"), steps(tmp_path / "0.2")
    assert a[0] == b[0] and a[1]["state"] != b[1]["state"]


def test_a_program_may_have_a_hook_of_its_own_on_every_optimizer(tmp_path):
    script = program(
        tmp_path,
        """
        from torch.optim.optimizer import register_optimizer_step_post_hook
        seen, model = [], nn.Linear(4, 4)
        register_optimizer_step_post_hook(lambda *_: seen.append(None))
        train(model, torch.optim.SGD(model.parameters()))
        assert len(seen) == 1
        """,
    )
    assert run(1, script, "--run-dir", tmp_path / "run") == 0 and len(steps(tmp_path / "run")) == 1


def test_an_average_of_the_weights_is_covered_though_the_program_froze_the_collector(tmp_path):
    script = program(
        tmp_path,
        """
        import gc
        model, average = nn.Linear(4, 4), nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters())
        gc.freeze()
        for _ in range(2):
            train(model, optimizer)
            average.weight.data.lerp_(model.weight.data, float(sys.argv[1]))
        """,
    )
    for name, rate in {"a": 0.1, "b": 0.1, "other": 0.2}.items():
        run(1, script, rate, "--run-dir", tmp_path / name)
    assert [main(["diff", str(tmp_path / "a"), str(tmp_path / name)]) for name in ("b", "other")] == [0, 1]


def test_a_pipelined_loop_on_megatrons_optimizer_is_recorded_and_traced(tmp_path):
    script = program(
        tmp_path,
        """
        from megatron_det.trainer.trainer import Trainer
        from tests.unit_tests.determinism.trainer import runs
        dist.init_process_group("gloo")
        trainer = Trainer(runs.arguments(f"--num-layers 2 --bf16 {runs.PP2}"))
        assert trainer.config.deterministic_mode
        from megatron_det.records.exchange import Exchange
        from megatron_det.records.state import StateDigest
        for _ in range(2):
            trainer.step()
        open(sys.argv[1], "w").write(StateDigest(trainer.model, trainer.optimizer, Exchange())())
        """,
    )
    flags = "--deterministic-collectives", "--trace", "--run-dir", tmp_path / "run"
    assert run(2, script, tmp_path / "state", *flags) == 0
    _, last = steps(tmp_path / "run")
    assert last["state"] == (tmp_path / "state").read_text() and last["grad-norm"] > 0


TRAINS = "model = nn.Linear(4, 4); train(model, torch.optim.SGD(model.parameters()))"


@pytest.mark.parametrize(
    ("text", "flag", "message"),
    [
        ("", "--deterministic-mode", "no step recorded"),
        (TRAINS, "--layout-invariant", "megatron_det.LayoutInvariance"),
        (TRAINS + "; sys.exit(3)", "--deterministic-mode", "SystemExit: 3"),
    ],
)
def test_a_program_that_is_refused_or_fails_leaves_no_finished_record(tmp_path, text, flag, message):
    with pytest.raises(RankError, match=message):
        run(1, program(tmp_path, text), flag, "--run-dir", tmp_path / "run")
    assert not (tmp_path / "run").exists() or not load_run(tmp_path / "run").finished


def _command(*argv):
    return main(list(map(str, argv)))


def test_run_takes_a_module(tmp_path, monkeypatch):
    program(tmp_path, TRAINS + "; assert __spec__.name == 'program' and sys.argv[1:] == ['-m']")
    argv = "run", "--run-dir", tmp_path / "run", "-m", "program", "-m"
    monkeypatch.syspath_prepend(tmp_path)
    assert run_on_ranks(_command, 1, *argv, backend=None) == [0] and len(steps(tmp_path / "run")) == 1
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["run", "-m", "no_such_module"]) == 2


WRITES = """
import os, sys
from pathlib import Path
from megatron_det.records.writer import RecordWriter
from megatron_det.runtime.request_variable import Request
os.environ["PERTURBED"] = str(int(Request.current().perturbed))
launch = dict.fromkeys(["guarantee", "arguments", "platform", "resumed_from"])
writer = RecordWriter(Path(os.environ["MEGATRON_DET_RUN_DIR"]), launch)
writer.admit(None)
writer.append(1, {"loss": float(os.environ[sys.argv[1]])})
writer.close(None)
print(*Request.current().flags)
"""


def test_verify_runs_any_command_twice_and_again_with_a_trace(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAME", "1")
    assert main(["verify", "--", sys.executable, "-c", WRITES, "SAME"]) == 0 and not list(tmp_path.iterdir())
    assert main(["verify", "--", sys.executable, "-c", WRITES, "PERTURBED"]) == 1
    assert "--trace-steps 1:1" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("-- false", "before its first step, with status 1"),
        ("-- no-such-program", "cannot run no-such-program"),
        ("-- true", "recorded no step"),
        ("--", "Give a command"),
        ("--nproc 2 -- true", "cannot add --nproc"),
        ("--deterministic-mode -- true", "cannot add --deterministic-mode"),
    ],
)
def test_a_command_that_does_not_start_never_differs(tmp_path, monkeypatch, capfd, argv, message):
    monkeypatch.chdir(tmp_path)
    assert main(["verify", *argv.split()]) == 2 and message in capfd.readouterr().err
