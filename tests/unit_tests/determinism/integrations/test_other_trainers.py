"""The commands in docs/adopting.md that need the `trainers` environment."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from megatron_det.adapters import ray_actors
from megatron_det.cli import main
from megatron_det.compat.patches import Patches
from megatron_det.records.run import load_run

from ..adapters.manual import recipe
from ..adapters.server import BRIDGE, serving
from ..trainer.runs import contents
from .test_examples import EXAMPLES

HUGGING_FACE = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2")
# What `ray job submit` tells a driver.
JOB = {"runtime_env": {"env_vars": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}}, "metadata": {}}


@pytest.fixture(scope="module")
def call():
    """Ray starts its own processes. The other launches are forks."""
    with serving() as serve:
        yield serve


@pytest.fixture(autouse=True)
def _ray_gets_its_share(monkeypatch):
    """Ray lowers its workers' priority, and beside another test they would take minutes to start."""
    monkeypatch.setenv("RAY_worker_niceness", "0")


def verify(call, folder, modules, *argv):
    (folder / "logs").mkdir()
    ended = call(folder / "logs", modules, "verify", "--json", "--run-dir", folder / "runs", *argv)
    assert ended.out.startswith("{"), str(ended)
    return ended.status, json.loads(ended.out)


@pytest.mark.needs("ray")
def test_ray_actors(tmp_path, capsys):
    command = [sys.executable, str(EXAMPLES / "ray_actors.py")]
    assert main(["verify", "--json", "--run-dir", str(tmp_path), "--", *command]) == 0
    assert json.loads(capsys.readouterr().out)["steps"]["count"] == 5


@pytest.mark.needs("ray")
def test_a_grpo_loop_on_ray_repeats_and_resumes(tmp_path, capsys):
    """Each launch is one trainer's command in the manual, with the example in place of that trainer's driver.

    adapters/test_loops.py has the replays and the negative controls.
    """

    def run(driver, folder, flags=""):
        for place, example in {driver: "grpo.py", "reloadable_groups.py": "reloadable_groups.py"}.items():
            (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(EXAMPLES / example, tmp_path / place)
        line = recipe(driver.partition("/")[0]).replace("$ARGS", flags).replace("/shared/runs/a", folder)
        launcher, _, words = line.partition("megatron-det ")
        submitted = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(JOB)} if "ray job submit" in launcher else {}
        command = [sys.executable, "-m", "megatron_det", *words.split()]
        env = {**os.environ, **submitted, "PYTHONPATH": str(tmp_path)}
        subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=400)
        return load_run(tmp_path / folder)

    whole = run("miles/train.py", "whole")
    run("slime/train.py", "parts", "--rollouts 2 --save saved")
    parts = run("verl/trainer/main_ppo.py", "parts", "--load saved")
    assert (
        whole.header["guarantee"] == "deterministic-collectives" and whole.header["launches"][0]["ranks"] == 3
    )
    assert [launch["resumed_from"] for launch in parts.launches] == [0, 2]
    assert len({line["state"] for line in parts.steps.values()}) == 4
    assert main(["diff", str(whole.path), str(parts.path)]) == 0
    assert (
        "4 steps (1 to 4): forward-only-data, forward-only, data, loss, grad-norm, state"
        in capsys.readouterr().out
    )


@pytest.mark.needs("ray")
def test_a_driver_that_leaves_it_to_ray_to_connect_attaches_its_workers_too():
    """As those of miles and slime do."""
    import ray

    asked = []
    with Patches() as patches:
        patches.set(ray, "init", lambda runtime_env=None: asked.append(runtime_env))
        ray_actors.install(print, lambda: None, patches)
        ray._private.auto_init_hook.auto_init_ray()
    assert [list(each) for each in asked] == [["worker_process_setup_hook"]]


@pytest.mark.needs("ray")
def test_check_starts_no_cluster_and_says_that_it_cannot_read_a_driver(call, tmp_path):
    ended = call(tmp_path, (), "check", EXAMPLES / "grpo.py")
    assert ended.status == 2 and "cannot read" in ended.err, str(ended)


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("fault", [[], ["--unseeded-dropout"]], ids=["sound", "unseeded"])
def test_hugging_faces_trainer(call, tmp_path, fault):
    job = EXAMPLES / "hf_trainer.py", "--deterministic-collectives", *fault
    status, report = verify(call, tmp_path, HUGGING_FACE, "--nproc", 3, *job)
    assert (status, report["steps"]["count"]) == (len(fault), 4)
    assert (report["origin"] or {}).get("module") == ("transformer.h.1.mlp.dropout" if fault else None)


@pytest.mark.needs("megatron.bridge")
def test_a_copy_of_the_bridge_example_saves_and_verify_leaves_its_checkpoint_alone(call, tmp_path):
    saves, script, runs = tmp_path / "saves", tmp_path / "saving.py", tmp_path / "runs"
    settings = f"CheckpointConfig(save={str(saves)!r}, save_interval=4, ckpt_format='torch_dist')"
    script.write_text((EXAMPLES / "bridge.py").read_text().replace("CheckpointConfig()", settings))
    ended = call(tmp_path, BRIDGE, "run", script)
    assert ended.status == 0, str(ended)
    before = contents(saves)
    status, report = verify(call, tmp_path, BRIDGE, "--nproc", 3, script, "--deterministic-mode")
    assert (status, report["steps"]["count"]) == (0, 4) and load_run(runs / "first").final
    assert contents(saves) == before and saves / "iter_0000004/.metadata" in before
    assert (runs / "second-checkpoints/iter_0000004/.metadata").exists()
