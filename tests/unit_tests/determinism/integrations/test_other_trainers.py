"""The commands in docs/adopting.md that need the `trainers` environment, as fresh launches."""

import json
import subprocess
import sys

import pytest

from megatron_det.cli import main
from megatron_det.records.run import load_run

from ..trainer.runs import contents
from .test_examples import EXAMPLES


@pytest.fixture
def verify(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(*argv):
        status = main(["verify", "--json", "--run-dir", str(tmp_path), *map(str, argv)])
        return status, json.loads(capsys.readouterr().out)

    return run


@pytest.mark.needs("transformers")
@pytest.mark.parametrize("fault", [[], ["--unseeded-dropout"]], ids=["sound", "unseeded"])
def test_hugging_faces_trainer(verify, fault):
    status, report = verify("--nproc", 3, EXAMPLES / "hf_trainer.py", "--deterministic-collectives", *fault)
    assert (status, report["steps"]["count"]) == (len(fault), 4)
    assert (report["origin"] or {}).get("module") == ("transformer.h.1.mlp.dropout" if fault else None)


@pytest.mark.needs("ray")
def test_ray_actors(verify):
    status, report = verify("--", sys.executable, EXAMPLES / "ray_actors.py")
    assert (status, report["steps"]["count"]) == (0, 5)


@pytest.mark.needs("megatron.bridge")
def test_a_copy_of_the_bridge_example_saves_and_verify_leaves_its_checkpoint_alone(verify, tmp_path):
    saves, script = tmp_path / "saves", tmp_path / "saving.py"
    settings = f"CheckpointConfig(save={str(saves)!r}, save_interval=4, ckpt_format='torch_dist')"
    script.write_text((EXAMPLES / "bridge.py").read_text().replace("CheckpointConfig()", settings))
    subprocess.run([sys.executable, "-m", "megatron_det", "run", script], check=True, timeout=400)
    before = contents(saves)
    status, report = verify("--nproc", 3, script, "--deterministic-mode")
    assert (status, report["steps"]["count"]) == (0, 4) and load_run(tmp_path / "first").final
    assert contents(saves) == before and saves / "iter_0000004/.metadata" in before
    assert (tmp_path / "second-checkpoints/iter_0000004/.metadata").exists()
