"""In CI, no test goes unrun for want of a package."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest
from tests import environments

environments.HOMES["absent"] = "te"

@pytest.mark.needs("absent")
def test_marked(): ...

def test_unmarked():
    pytest.importorskip("absent")

def test_on_a_gpu():
    pytest.skip("needs a GPU")
"""


@pytest.mark.parametrize(
    ("flags", "listed", "summary"),
    [
        ("", "", "3 skipped"),
        ("--ci-env oldest", "test_it.py", "1 failed, 1 skipped, 1 deselected"),
        ("--ci-env oldest", "test_it.py::test_mark", "1 failed, 1 skipped, 1 error"),
        ("--ci-env te", "test_it.py", "1 failed, 1 skipped, 1 error"),
    ],
    ids=["outside CI", "run elsewhere", "in no list", "missing at home"],
)
def test_a_missing_package_is_an_error_unless_another_environment_runs_the_test(
    tmp_path, flags, listed, summary
):
    (tmp_path / "test_it.py").write_text(TESTS)
    env = {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TESTS_te": listed,
    }
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.environments", *flags.split()]
    ended = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True)
    assert ended.stdout.splitlines()[-1].startswith(f"{summary} in "), ended.stdout
