"""`kernels check` on a user's own project."""

import json
import subprocess

import pytest

from megatron_det.cli import main

from .test_scan import TRITON

ENTRY = '[[kernel]]\nsource = "src/k.py"\nnames = ["double"]\ntest = "test_k.py::TestK::test_double"\n'
TEST = "class TestK:\n    def test_double(self):\n        assert 1\n"


def git(folder, *args):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", "-C", folder, *identity, *args], check=True, capture_output=True)


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "my project"
    (root / "src").mkdir(parents=True)
    # Importing it would fail, which shows that nothing does.
    (root / "src/k.py").write_text(TRITON + "raise SystemExit\n")
    (root / "test_k.py").write_text(TEST)
    (root / "kernels.toml").write_text(ENTRY)
    monkeypatch.chdir(root)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    return root


@pytest.fixture
def repository(project):
    for command in ("init -b main", "add .", "commit -m first"):
        git(project, *command.split())
    return project


@pytest.fixture
def check(capsys):
    def run(*args):
        status = main(["kernels", "check", "--json", *(args or ["src"])])
        out, err = capsys.readouterr()
        if status == 2:
            return err
        run.report = json.loads(out)
        assert status == (not run.report["holds"])
        return [(problem["kind"], problem["name"]) for problem in run.report["problems"]]

    return run


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_registered_kernel_passes_and_what_was_skipped_is_said(project, check):
    assert check() == []
    assert check.report["kernels"] == 1
    assert "not a git checkout" in check.report["notes"][0]


def test_an_unregistered_kernel_fails(project, check):
    (project / "src/new.py").write_text("import torch\n@torch.compile\ndef fresh(x): return x\n")
    assert check() == [("unregistered", "fresh")]


def test_without_a_manifest_every_kernel_is_unregistered(project, check):
    (project / "kernels.toml").unlink()
    assert check() == [("unregistered", "double")]


def test_a_stale_entry_fails_when_its_file_is_among_the_paths(project, check):
    (project / "kernels.toml").write_text(ENTRY + ENTRY.replace("k.py", "gone.py", 1))
    assert check() == [("stale", "double")]
    assert check("src/k.py") == []


@pytest.mark.parametrize("test", ["test_k.py::TestK::test_other", "test_k.py::test_double", "absent.py", ""])
def test_an_entry_whose_test_does_not_exist_fails(project, check, test):
    edit(project / "kernels.toml", "test_k.py::TestK::test_double", test)
    assert check() == [("no test", "double")]


def test_an_exempt_entry_needs_no_test(project, check):
    edit(project / "kernels.toml", "test =", "exempt =")
    assert check() == []


@pytest.mark.parametrize("committed", [False, True])
def test_a_changed_kernel_fails_until_its_test_changes(repository, check, committed):
    git(repository, "switch", "-c", "topic")
    edit(repository / "src/k.py", "BLOCK = 64", "BLOCK = 64  # a comment")
    assert check("src", "--base", "main") == []
    edit(repository / "src/k.py", "x + x", "2 * x")
    edit(repository / "test_k.py", "assert 1", "assert 1  # a comment")
    if committed:
        git(repository, "commit", "-am", "second")
    assert check("src", "--base", "main") == [("changed", "double")]
    edit(repository / "test_k.py", "assert 1", "assert 2")
    assert check("src", "--base", "main") == []


def test_a_clone_is_compared_with_its_origin(repository, check, tmp_path):
    git(tmp_path, "clone", repository, "clone")
    edit(tmp_path / "clone/src/k.py", "x + x", "2 * x")
    assert check(str(tmp_path / "clone")) == [("changed", "double")]


def test_a_shallow_clone_skips_the_comparison_and_says_so(repository, check, tmp_path):
    git(repository, "commit", "--allow-empty", "-m", "second")
    git(tmp_path, "clone", "--depth=1", repository.as_uri(), "clone")
    assert check(str(tmp_path / "clone"), "--base", "HEAD~1") == []
    assert "shallow" in check.report["notes"][0]


@pytest.mark.parametrize("base", ["typo", "--help"])
def test_a_base_that_does_not_exist_is_refused(repository, check, base):
    assert "Check the name" in check("src", f"--base={base}")


def test_a_hazard_is_flagged_with_its_note_and_does_not_fail(project, capsys):
    edit(project / "src/k.py", "tl.store", "tl.atomic_add")
    edit(project / "kernels.toml", "test =", 'note = "They are integers."\ntest =')
    assert main(["kernels", "check", "--manifest", "kernels.toml"]) == 0
    assert "src/k.py:18: floating-point atomics: double. They are integers." in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_like_clean_ones(project, check, encoding):
    edit(project / "kernels.toml", '"src/k.py"', r"'.\src\k.py'")
    for name in ("kernels.toml", "src/k.py", "test_k.py"):
        (project / name).write_text((project / name).read_text(), encoding=encoding, newline="\r\n")
    assert check() == []


def test_source_in_a_legacy_encoding_is_read(project, check):
    (project / "src/k.py").write_text("# coding: latin-1\n# caf\xe9" + TRITON, encoding="latin-1")
    assert check() == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[kernel", "not valid TOML"),
        (ENTRY.replace("[[kernel]]", "[kernel]"), "Start each entry with [[kernel]]"),
        (ENTRY.replace("names", "name"), "Use names"),
        (ENTRY.replace('["double"]', "[1]"), "needs source"),
        (ENTRY + "exempt = true", "text in quotes"),
        (ENTRY + 'exempt = "a"\nrefused = "b"', "both refused and exempt"),
        (ENTRY + ENTRY, "entry 2: double in src/k.py is already registered"),
        ("format_version = 2", "format_version 2"),
    ],
)
def test_a_bad_manifest_is_refused_with_the_fix(project, check, text, message):
    (project / "kernels.toml").write_text(text)
    assert message in check()


def test_unusable_paths_are_refused(project, check):
    assert "no file or folder" in check("absent")
    assert "no Python, CUDA or HIP source" in check("kernels.toml")
    (project / "src/k.py").write_text("@triton.jit\ndef (")
    assert "src/k.py is not valid Python" in check()
