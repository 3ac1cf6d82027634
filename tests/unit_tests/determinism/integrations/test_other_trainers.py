"""The commands in docs/adopting.md that need a package which CI does not install, as fresh launches."""

import importlib.util
import json

import pytest

from megatron_det.cli import main

from .test_examples import EXAMPLES


def needs(module):
    return pytest.mark.skipif(importlib.util.find_spec(module) is None, reason=f"{module} is not installed")


@pytest.fixture
def verify(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(*argv):
        status = main(["verify", "--json", "--run-dir", str(tmp_path), *map(str, argv)])
        return status, json.loads(capsys.readouterr().out)

    return run


@needs("transformers")
@needs("accelerate")
@pytest.mark.parametrize("fault", [[], ["--unseeded-dropout"]], ids=["sound", "unseeded"])
def test_hugging_faces_trainer(verify, fault):
    status, report = verify("--nproc", 3, EXAMPLES / "hf_trainer.py", "--deterministic-collectives", *fault)
    assert (status, report["steps"]["count"]) == (len(fault), 4)
    assert (report["origin"] or {}).get("module") == ("transformer.h.1.mlp.dropout" if fault else None)
