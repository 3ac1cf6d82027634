"""`verify --resume-at`. Its launches are forked here, which starts them sooner."""

import argparse
import dataclasses
import json
import os
import sys
from pathlib import Path

import pytest

from megatron_det.cli import main
from megatron_det.records.run import load_run
from megatron_det.runtime import interruption
from megatron_det.runtime.request_variable import VARIABLE, Request
from megatron_det.testing import run_on_ranks
from megatron_det.verify.launcher import Launcher

from ..integrations.test_examples import SCRIPT, needs_training

SMALL = "--deterministic-mode --num-layers 1 --global-batch-size 2 --train-iters 3 --hidden-dropout 0.1"
# It scales one module's output by the number of calls, which no checkpoint holds.
FORGETFUL = """
import itertools
from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
from megatron.core.transformer.mlp import MLP

MockGPTLowLevelDataset.size = 3
calls, forward = itertools.count(1), MLP.forward

def warming_up(*args, **kwargs):
    output, bias = forward(*args, **kwargs)
    return output * (next(calls) / 10), bias

MLP.forward = warming_up
"""


def _as_a_rank(argv):
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return main(argv)


@pytest.fixture
def verify(monkeypatch, tmp_path, capsys):
    def launch(self, command, request, env, output):
        asked = dataclasses.replace(request, save_at=None) if "unheeded" in request.prefix else request
        return run_on_ranks(_as_a_rank, 1, command[3:], backend=None, env=asked.environment(), timeout=120)[0]

    def run(flags):
        status = main(["verify", "--json", "--run-dir", str(tmp_path / "runs"), *flags.split()])
        printed = capsys.readouterr()
        return status, json.loads(printed.out) if printed.out else printed.err

    monkeypatch.setattr(Launcher, "launch", launch)
    return run


def test_the_built_in_trainer_resumes_exactly_and_keeps_no_save(verify, tmp_path):
    status, report = verify(f"--resume-at 2 {SMALL} --save {tmp_path}/ck --load {tmp_path}/ck")
    assert (status, report["steps"]["count"], report["arguments"]) == (0, 3, {})
    assert [each["resumed_from"] for each in load_run(tmp_path / "runs/resumed").launches] == [0, 2]
    assert not (tmp_path / "ck").exists()


def test_a_resume_that_was_not_tested_does_not_pass(verify, tmp_path):
    assert "two checks" in verify("--resume-at 2 --layouts 1x1,2x1")[1]
    status, error = verify(f"--resume-at 3 {SMALL}")
    assert status == 2 and "other than the last" in error

    status, error = verify(f"--resume-at 2 {SMALL} --run-dir {tmp_path}/unheeded")
    assert status == 2 and "no resume was tested" in error


@needs_training
def test_state_outside_the_checkpoint_is_traced_to_its_origin(verify, tmp_path):
    (tmp_path / "forgetful.py").write_text(FORGETFUL + Path(SCRIPT).read_text())
    status, report = verify(f"--resume-at 2 {tmp_path}/forgetful.py {SMALL}")
    assert (status, report["first_difference"]["step"]) == (1, 3)
    origin = [report["origin"][key] for key in ("step", "module", "phase")]
    assert origin == [3, "decoder.layers.0.mlp", "forward"]
    assert "state that its checkpoint does not hold" in report["notes"][0]


@pytest.mark.parametrize(("load", "kept"), [("pretrained", False), ("ck", True)])
def test_only_a_job_that_starts_from_anothers_checkpoint_resumes_without_finetune(monkeypatch, load, kept):
    monkeypatch.setenv(VARIABLE, Request(prefix="/runs/resumed", resume=True).environment()[VARIABLE])
    args = argparse.Namespace(load=load, save="ck", ckpt_step=5, finetune=True)
    for _ in range(2):
        interruption.apply(args)
    assert (args.load, args.ckpt_step, args.finetune) == ("/runs/resumed-checkpoints", None, kept)
