"""The files that commit 1787275 wrote still open, compare and resume. `data/1787275/README.md` lists them."""

import json
import shutil
from importlib.metadata import version

import pytest

from megatron_det.compat.cpu import portable_cpu

from . import shell
from .interface import _keys, report
from .second_release import CAPTURE, CHECK, FILES, JOBS, PLANTED, folders
from .test_stored_files import assert_continued_without_warning

every_environment = pytest.mark.parametrize("old", sorted(FILES.glob("torch-*")), ids=lambda path: path.name)


@pytest.fixture
def here(tmp_path):
    """A copy of the files that were written with this environment's torch and megatron-core."""
    torch, core = (".".join(version(name).split(".")[:2]) for name in ("torch", "megatron-core"))
    if not (folder := FILES / f"torch-{torch}_mcore-{core}").exists():
        pytest.skip(f"the release wrote no files with torch {torch} and megatron-core {core}")
    for program in ("planted.py", "examples/pretrain_script.py"):
        shutil.copy(FILES / program, tmp_path)
    return shutil.copytree(folder, tmp_path, dirs_exist_ok=True)


@pytest.fixture
def launch(forked, here):
    def run(command):
        status, printed = forked(here, shell.command, command.split())
        assert status == 0, printed
        return printed

    return run


def assert_has_every_value_of(old, run, tmp_path):
    """A later release may record more, and must have all that this one did."""
    status, found = report("diff", old, run)
    assert (status, found["verdict"]) == (0, "identical"), found
    assert {"state", "aux-state"} <= set(found["metrics"])
    assert report("golden", "record", old, "-o", tmp_path / "golden.json")[0] == 0
    status, golden = report("golden", "compare", tmp_path / "golden.json", run)
    assert status == 0 and not [each for each in golden["left_out"] if each["only_in"] == "golden"], golden
    return found


def assert_the_operator_is_found(a, b):
    status, found = report("diff", a, b)
    origin = [found["origin"][key] for key in ("step", "module", "phase", "operator")]
    assert (status, origin) == (1, [2, "1", "forward", "aten.mul"]), found


@every_environment
def test_old_records_traces_and_operators_compare_with_each_other(old):
    for job in (old / name for name in JOBS if (old / name).exists()):
        status, found = report("diff", job / "whole", job / "stopped")
        assert (status, found["verdict"], found["steps"]["count"]) == (0, "identical", 2), found
    assert report("diff", old / "moe/whole", old / "tp2/whole")[0] == 1
    assert_the_operator_is_found(old / "planted/right", old / "planted/off")


@pytest.mark.parametrize(
    ("name", "layout"), [(name, layout) for name, job in JOBS.items() for layout in job.resumes]
)
def test_an_old_checkpoint_resumes_to_the_old_bits(here, launch, name, layout):
    if not (job := here / name).exists():
        pytest.skip("this megatron-core has no megatron.training")
    printed = launch(f"{JOBS[name].command} {layout} {folders(name)} --load {name}/saves")
    about_the_resume = [line for line in printed.splitlines() if "(from arguments)" not in line]
    assert_continued_without_warning(job / "stopped", "\n".join(about_the_resume))
    found = assert_has_every_value_of(job / "whole", job / "stopped", here)
    assert found["steps"]["count"] == 4
    if "--trace-steps" in JOBS[name].command and layout == JOBS[name].layout:
        assert found["trace"]["steps"]["count"] == 2


def test_a_programs_new_record_and_operators_compare_with_the_old(here, launch):
    launch(f"{PLANTED} --run-dir new")
    assert_has_every_value_of(here / "planted/right", here / "new", here)
    assert_the_operator_is_found(here / "new", here / "planted/off")


def _replay_with_the_jobs_kernels(path):
    portable_cpu.enable()
    return shell.command(["replay", path, "--runs", "2", "--json"])


def test_an_old_capture_replays(here, forked):
    status, printed = forked(here, _replay_with_the_jobs_kernels, "captured/captures/step-2-rank-0.pt")
    assert status == 0, printed
    found = json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0]
    assert (found["repeats"], found["matches"]) == (True, True)


@every_environment
def test_the_report_of_check_keeps_its_keys_and_verdicts(old):
    def summary(found):
        (job,) = found["jobs"]
        verdicts = {name: answer["accepted"] for name, answer in job["guarantees"].items()}
        return found["format_version"], job["case"], job["read_by"], job["ranks"], job["asked"], verdicts

    then = json.loads((old / "check.json").read_text())
    status, now = report(*CHECK.split())
    assert (status, summary(now)) == (2, summary(then))
    assert set(_keys(then)) <= set(_keys(now))


def test_a_new_capture_says_that_it_needs_the_portable_profile(launch):
    launch(f"{CAPTURE} --run-dir new")
    assert "match" in launch("replay new/captures/step-2-rank-0.pt --runs 2")
