"""The plugin in a user's own session, found through its entry point."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch.distributed as dist

import megatron_det

ROOT = Path(megatron_det.__file__).parent.parent

LIGHT = """
import sys

def test_light(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("megatron_det.testing.plugin")
    assert "torch" not in sys.modules
"""

MARKED = """
import pytest

@pytest.mark.gpu(count=1000)
def test_many_devices(): ...

@pytest.mark.ranks(2)
def test_fails_on_one_rank():
    import torch.distributed as dist
    assert dist.get_rank() == 0, "planted"

@pytest.mark.ranks(1)
def test_skips_on_a_rank():
    pytest.skip("not on this rank")

@pytest.mark.ranks
def test_forgets_the_count(): ...

@pytest.mark.ranks(1)
def test_options_reach_the_ranks():
    import torch
    from megatron_det.testing import assert_replays
    seen = []
    assert_replays(lambda: seen.append(bool(torch.empty(1).isnan())) or 1)
    assert seen == [False, True, False, False]
"""


def session(folder, source, *flags):
    """Run pytest on `source`, beside a distribution that has this project's entry points."""
    points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"]
    info = folder / "site" / "installed-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: installed\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[pytest11]\n" + "\n".join(map(" = ".join, points.items())))
    (folder / "test_user.py").write_text(source)
    path = os.pathsep.join([str(info.parent), str(ROOT), os.environ.get("PYTHONPATH", "")])
    env = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "MEGATRON_DET"))
    }
    command = [sys.executable, "-m", "pytest", "--strict-markers", "-rA", *flags]
    return subprocess.run(command, cwd=folder, env=env | {"PYTHONPATH": path}, capture_output=True, text=True)


@pytest.mark.parametrize("conftest", ["", "pytest_plugins = ['megatron_det.testing.plugin']"])
def test_it_loads_once_and_without_torch(tmp_path, conftest):
    (tmp_path / "conftest.py").write_text(conftest)
    done = session(tmp_path, LIGHT)
    assert done.returncode == 0, done.stdout + done.stderr


def test_markers_and_options_do_what_they_say(tmp_path):
    output = session(tmp_path, MARKED, "--replay-runs", "4", "--replay-stress").stdout
    for text in (
        "needs 1000 CUDA device(s)",
        "rank 1 failed",
        "AssertionError: planted",
        "not on this rank",
        "@pytest.mark.ranks(4)",
        "PASSED test_user.py::test_options_reach_the_ranks",
        "2 failed, 1 passed, 2 skipped",
    ):
        assert text in output, output


@pytest.mark.ranks(3, backend="det_gloo")
@pytest.mark.parametrize("word", ["parameter"])
def test_a_marked_test_runs_on_ranks_with_its_arguments(tmp_path, word):
    assert (dist.get_world_size(), dist.get_backend(), word) == (3, "det_gloo", "parameter")
    assert tmp_path.is_dir()
