"""`compare` on a plain PyTorch program in a git repository."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_det.runtime import guard
from megatron_det.runtime.request_variable import Request

from . import forks

pytestmark = pytest.mark.only_in("te")

LAYERS = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width, eps=1e-5)
        self.up = nn.Linear(width, 48)
        self.down = nn.Linear(48, width)

    def forward(self, x):
        hidden = torch.tanh(self.up(self.norm(x)))
        return x + self.down(hidden)
"""
BUG = "eps=1e-5", "eps=1e-3"
ROUNDING = "torch.tanh(self.up(self.norm(x)))", "2 * torch.sigmoid(2 * self.up(self.norm(x))) - 1"
MORE_ROUNDING = "x + self.down(hidden)", "(3 * x + 3 * self.down(hidden)) / 3"
BROKEN = "import torch\n", "import torch, absent\n"


class Project:
    def __init__(self, folder, server):
        self.root, self.scratch, self._server = folder / "project", folder / "scratch", server
        self.root.mkdir(), self.scratch.mkdir()
        self.git("init", "--quiet", "--initial-branch=main")
        shutil.copy(Path(__file__).with_name("plain.py"), self.root / "train.py")
        (self.root / "layers.py").write_text(LAYERS)
        self.base = self.commit("Begin")

    def git(self, *words):
        identity = ["-c", "user.name=A", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *identity, *words], cwd=self.root, text=True).strip()

    def edit(self, old, new):
        text = (self.root / "layers.py").read_text()
        assert old in text
        (self.root / "layers.py").write_text(text.replace(old, new))

    def commit(self, subject):
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")

    def files(self):
        """Everything, git's own too."""
        return {
            path: (path.read_bytes(), path.stat().st_mtime_ns)
            for path in self.root.rglob("*")
            if path.is_file()
        }

    def run(self, *words, script="train.py", folder=None, **env):
        env["TMPDIR"] = str(self.scratch)
        return self._server.call(forks.command, folder or self.root, ["compare", script, *words], env)

    def report(self, *words, **options):
        ended = self.run("--json", *words, **options)
        assert ended.out.startswith("{"), str(ended)
        return ended.status, json.loads(ended.out)


@pytest.fixture
def project(tmp_path, server):
    return Project(tmp_path, server)


def test_a_commit_is_identical_rounding_or_differs(project, tmp_path):
    project.edit("class Block", "# A comment.\nclass Block")
    ended = project.run("--base", "main", "--dropout", "0.1")
    assert (ended.status, ended.out) == (0, "identical: no bit differs in 2 steps.\n"), str(ended)

    project.edit(*ROUNDING)
    status, report = project.report("--base", "main", "--dropout", "0.1")
    assert (status, report["verdict"], report["origin"], report["notes"]) == (1, "rounding", None, [])
    assert 0 < report["error"] < report["smallest_seen"] < 1e-4

    project.edit(*BUG)
    status, report = project.report(
        "--base", "main", "--allow-rounding", "--html", str(page := tmp_path / "a.html")
    )
    assert (status, report["verdict"]) == (1, "differs")
    assert [report["origin"][name] for name in ("step", "module", "phase")] == [1, "2.norm", "forward"]
    assert report["error"] > 100 * report["noise"]
    drawn = re.findall(r'class="series (\w+)"><circle [^>]*><title>(.*?):', page.read_text())
    first = next(index for index, (style, _) in enumerate(drawn) if style == "beyond")
    assert [title for _, title in drawn[first - 1 : first + 1]] == [
        "the input of 2.norm",
        "the output of 2.norm",
    ]


def test_a_scale_error_is_called_one(project):
    project.edit("self.down(hidden)", "self.down(1.01 * hidden)")
    status, report = project.report("--base", "main")
    assert (status, report["origin"]["module"], round(report["scale"], 4)) == (1, "2", 1.01)


@pytest.mark.parametrize("flags", [[], ["--interleaved"], ["--fsdp"]], ids=str)
def test_another_number_of_ranks_is_rounding(project, flags):
    status, report = project.report("--with-nproc", "3", "--allow-rounding", *flags)
    assert (status, report["verdict"]) == (0, "rounding"), report
    assert bool(report["left_out"]) == ("--interleaved" in flags)


@pytest.mark.parametrize(
    ("change", "module", "phase"),
    [
        ("--weight-decay=0.09", "", "optimizer"),
        ("--dropout 0.1", "3", "forward"),
        ("--width 24", "0", "weights"),
    ],
)
def test_other_flags_differ(project, change, module, phase):
    status, report = project.report("--with", change, "--allow-rounding")
    assert (status, report["origin"]["module"], report["origin"]["phase"]) == (1, module, phase)


def test_a_lower_precision_is_rounding_and_says_so(project):
    ended = project.run("--with", "--bf16", "--allow-rounding")
    assert ended.status == 0 and "lower precision" in ended.out, str(ended)


def test_noise_that_would_hide_a_bug_gives_no_verdict(project):
    project.edit(*BUG)
    status, report = project.report("--base", "main", "--allow-rounding", "--unseeded")
    assert (status, report["verdict"]) == (2, None) and report["smallest_seen"] > 1


def test_a_change_that_the_probe_would_mask_is_not_called_harmless(project):
    project.edit("        self.norm =", "        torch.rand(1)\n        self.norm =")
    status, report = project.report("--base", "main", "--allow-rounding")
    assert (status, report["verdict"]) == (2, None) and "initial weights" in report["summary"]

    project.edit("        self.down =", "        self.up.weight.data *= 1.5\n        self.down =")
    origin = project.report("--base", "main")[1]["origin"]
    assert (origin["module"], origin["phase"]) == ("2.up", "weights")


def test_renamed_modules_are_left_out_and_their_parameters_compared(project):
    project.edit(*ROUNDING)
    project.edit("self.up", "self.expand")
    project.edit(
        "        self.norm =", "        torch.rand(1)\n        self.norm ="
    )  # other weights, and other masks
    status, report = project.report("--base", "main", "--allow-rounding", "--dropout", "0.1")
    assert (status, report["left_out"]) == (0, ["2.up", "2.expand"]), report
    assert all(part in str(report["notes"]) for part in ("2.up.weight as 2.expand.weight", "Dropout was off"))

    project.edit(
        "        self.down =", "        self.expand.bias.register_hook(lambda g: 2 * g)\n        self.down ="
    )
    origin = project.report("--base", "main")[1]["origin"]
    assert (origin["module"], origin["phase"]) == ("2.expand", "gradient")


def test_the_repository_may_be_a_librarys(project, tmp_path):
    shutil.copy(project.root / "train.py", script := tmp_path / "outside.py")
    project.edit(*BUG)
    where = {"script": str(script), "folder": tmp_path}
    words = "--base", "main", "--repo", "project"
    assert project.report(*words, **where, PYTHONPATH=str(project.root))[1]["origin"]["module"] == "2.norm"

    shutil.copy(project.root / "layers.py", tmp_path)  # as an install that is not editable
    ended = project.run(*words, **where)
    assert ended.status == 2 and "imports nothing from" in ended.err, str(ended)


def test_a_new_interpreter_imports_an_editable_install_from_the_commit(tmp_path):
    for place in ("tree", "copy"):
        (tmp_path / place / "library").mkdir(parents=True)
        for name in ("__init__", "part"):
            (tmp_path / place / "library" / f"{name}.py").write_text(f"print('{place}')")
    program = f"""
import importlib.util, sys
class Editable:
    def find_spec(name, *_):
        if name == "library":
            return importlib.util.spec_from_file_location(name, "{tmp_path}/tree/library/__init__.py")
sys.meta_path.append(Editable)
import library.part"""
    for commit, place in ((None, "tree"), ([f"{tmp_path}/tree", f"{tmp_path}/copy"], "copy")):
        env = {
            **os.environ,
            **Request(commit=commit).environment(),
            "PYTHONPATH": guard.python_path(os.environ),
        }
        assert (
            subprocess.check_output([sys.executable, "-c", program], env=env, text=True).split()
            == [place] * 2
        )


def test_no_older_file_is_destroyed(project):
    (log := project.root / "log.txt").write_text("old")
    for change in (["--base", "main"], ["--with-nproc", "2"]):
        ended = project.run(*change, "--log", "log.txt")
        assert ended.status == 2 and "would write over" in ended.err, str(ended)
    assert log.read_text() == "old"


def test_bisect_finds_the_bug_among_16_commits_and_touches_nothing(project):
    edits = {2: ROUNDING, 5: MORE_ROUNDING, 8: BROKEN, 9: BROKEN[::-1], 11: BUG, 13: ROUNDING[::-1]}
    commits = []
    for number in range(16):
        project.edit(*edits.get(number, ("class Block", f"# {number}\nclass Block")))
        commits.append(project.commit(f"Change {number}"))
    project.edit("class Block", "# Staged.\nclass Block")
    project.git("add", "layers.py")
    files = project.files()

    status, report = project.report("--base", project.base, "--bisect", "--allow-rounding")
    assert (status, report["commit"], report["origin"]["module"]) == (1, commits[11], "2.norm")
    assert report["skipped"] == [commits[8]] and "Change 8: it does not run." in str(report["notes"])
    assert project.files() == files and not list(project.scratch.glob("megatron-det-*"))


def test_without_allow_rounding_bisect_finds_the_first_bit_that_changed(project):
    project.commit("Nothing")
    project.edit(*ROUNDING)
    first = project.commit("Round")
    project.edit(*BUG)
    status, report = project.report("--base", project.base, "--bisect")
    assert (status, report["verdict"], report["commit"]) == (1, "rounding", first)


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_an_interrupted_bisection_leaves_nothing(project, name, status):
    project.edit("class Block", "INTERRUPTS = True\nclass Block")
    project.commit("Interrupt")
    project.edit("INTERRUPTS = True", "")
    project.edit(*BUG)
    project.commit("Break")
    files = project.files()
    ended = project.run("--base", project.base, "--bisect", "--interrupt", SIGNAL=name)
    assert ended.status == status, str(ended)
    assert project.files() == files and not [
        each for each in project.scratch.glob("megatron-det-*") if each.is_dir()
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the change"),
        (["--with-nproc", "2", "--bisect"], "Give --base"),
        (["--base", "absent"], "has no commit 'absent'"),
        (["--base", "main", "--repo", "/"], "--repo DIR"),
        (["--with", "'"], "Quote them"),
        (["--base", "main", "--html", "train.py"], "is an input"),
        (["--with", "--no-such-flag"], "nothing was compared"),
    ],
)
def test_unusable_input_is_refused(project, words, message):
    ended = project.run(*words)
    assert ended.status == 2 and message in ended.err and not ended.out, str(ended)
