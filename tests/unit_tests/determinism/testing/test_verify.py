"""verify needs every step from every launch, and writes only in its own folder."""

import argparse
import json
import os

import pytest

from megatron_det.checkpoints import save_folder
from megatron_det.cli import main
from megatron_det.errors import InputError
from megatron_det.records.writer import RecordWriter
from megatron_det.runtime import configuration, outputs
from megatron_det.runtime.flags import split_flags
from megatron_det.runtime.request_variable import VARIABLE, Request
from megatron_det.verify import launches

from ..integrations.test_examples import SCRIPT, attached, needs_training
from ..trainer.runs import contents, steps

FULL = {step: {"lm loss": 1 / step, "state": f"{step:032x}"} for step in range(1, 5)}
SHORT = {
    "stops-early": ({1: FULL[1]}, "lacks step 2"),
    "starts-late": ({4: FULL[4]}, "lacks step 1"),
    "no-digest": ({**FULL, 3: {"lm loss": 1 / 3}}, "lacks state at step 3"),
}


def launches_record(monkeypatch, *records):
    records = iter(records)

    def launch(recipe, run_dir, nproc, *more, perturbed=False):
        writer = RecordWriter(run_dir, dict.fromkeys(["guarantee", "arguments", "platform", "resumed_from"]))
        writer.admit(None)
        for step, line in next(records).items():
            writer.append(step, line)
        writer.close(None)

    monkeypatch.setattr(launches.Recipe, "launch", launch)


@pytest.mark.parametrize("flags", [[], ["--layouts", "1x1,2x1"]], ids=["twice", "layouts"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("case", SHORT)
def test_a_launch_that_lacks_a_step_is_never_identical(case, order, flags, monkeypatch, tmp_path, capsys):
    short, message = SHORT[case]
    launches_record(monkeypatch, *[FULL, short][::order] * 2, FULL, FULL)
    assert main(["verify", "--run-dir", str(tmp_path / "text"), *flags]) == 1
    out = capsys.readouterr().out
    assert message in out and "bit-identical" not in out
    assert main(["verify", "--run-dir", str(tmp_path / "json"), "--json", *flags]) == 1
    assert json.loads(capsys.readouterr().out)["identical"] is False
    assert main(["verify", "--run-dir", str(tmp_path / "control"), *flags]) == 0


def test_a_folder_with_an_earlier_launchs_checkpoints_is_refused(monkeypatch, tmp_path, capsys):
    launches_record(monkeypatch, FULL, FULL)
    (tmp_path / "second-checkpoints").mkdir()
    assert main(["verify", "--run-dir", str(tmp_path)]) == 2
    assert "second-checkpoints holds an earlier run" in capsys.readouterr().err


def test_a_launch_whose_ranks_come_to_another_layout_is_refused(monkeypatch):
    asked = Request(layout={"tensor_model_parallel_size": 2}, data_parallel_size=2)
    monkeypatch.setenv(VARIABLE, asked.environment()[VARIABLE])

    def configure(**own):
        def validate():
            own["data_parallel_size"] = 4 // own["tensor_model_parallel_size"] // own["context_parallel_size"]

        configuration.configure(split_flags([])[0], configuration.Source(own.copy, own.update), validate, {})

    configure(tensor_model_parallel_size=4, context_parallel_size=1)
    with pytest.raises(InputError, match="was to have DP=2, and has DP=1"):
        configure(tensor_model_parallel_size=1, context_parallel_size=2)


def test_every_output_is_redirected_once_and_what_it_holds_is_still_read(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(VARIABLE, Request(prefix=str(tmp_path / "first")).environment()[VARIABLE])
    for root in ("save", "dataloader_save"):
        (tmp_path / root / "iter_0000002").mkdir(parents=True)
    (tmp_path / "save" / save_folder.TRACKER).write_text("2")
    (tmp_path / "dataloader_save/iter_0000002/state.pt").write_text("position")
    args = argparse.Namespace(
        **{name: name for name in outputs.NAMES}, load="save", record_memory_history=True
    )
    for _ in range(2):
        outputs.redirect(args)
    assert {os.path.dirname(getattr(args, name)) for name in outputs.NAMES} == {str(tmp_path)}
    assert capsys.readouterr().err.count("keeps no --save save") == 1
    assert args.load == "save" and (tmp_path / "first-dataloader/iter_0000002/state.pt").exists()


@needs_training
def test_a_scripts_launch_leaves_the_real_jobs_checkpoints_alone(tmp_path, monkeypatch):
    def forked(self, command, request, env, output):
        attached(1, " ".join(command[5:]), **request.environment())

    monkeypatch.setattr(launches.Launcher, "launch", forked)
    job = tmp_path / "job"
    flags = (
        f"--deterministic-mode --num-layers 1 --save {job}/ck --load {job}/ck --save-interval 9 "
        f"--tensorboard-dir {job}/tb --non-persistent-ckpt-type global --non-persistent-save-interval 1 "
        f"--non-persistent-global-ckpt-dir {job}/np"
    )
    attached(1, f"{flags} --exit-interval 1")
    before = contents(job)
    recipe = launches.Recipe(SCRIPT, f"{flags} --train-iters 4".split())
    recipe.launch(tmp_path / "first", None)
    assert contents(job) == before and job / "np/iter_0000001/.metadata" in before
    assert [line["step"] for line in steps(tmp_path / "first")] == [2, 3, 4]
