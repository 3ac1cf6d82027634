"""No launch of `verify` or `test` changes or removes a file that was there before it."""

import importlib.util
import os
import sys
import time

import pytest

from megatron_det.cli import main
from megatron_det.errors import InputError
from megatron_det.runtime import guard
from megatron_det.runtime.request_variable import Request
from megatron_det.testing import run_on_ranks
from megatron_det.verify.launcher import Launcher, command_for

from ..integrations.test_programs import WRITES
from ..trainer.runs import contents

STOPPED = [
    "open('out/model.pt', 'w')",
    "open('out/model.pt', 'a')",
    "open('link', 'r+b')",
    "os.open('out/model.pt', os.O_WRONLY | os.O_TRUNC)",
    "os.truncate('out/model.pt', 0)",
    "os.remove('out/model.pt')",
    "os.remove('model.pt', dir_fd=os.open('out', os.O_RDONLY))",
    "os.rename('out', 'moved')",
    "os.replace('new', 'out/model.pt')",
    "shutil.rmtree('out', ignore_errors=True)",
    "shutil.copy('new', 'out/model.pt')",
    "torch.save({}, 'out/model.pt')",
    "torch.save({}, Path('link'))",
    "torch.save({}, 'out/model.pt', _use_new_zipfile_serialization=False)",
    "torch.jit.save(torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)), 'out/model.pt')",
    "numpy.ones(1).tofile('out/model.pt')",
    "os.system('true && rm -rf ou*')",
    "os.system('echo 1 > out/model.pt')",
    "subprocess.run(['cp', 'new', 'out/model.pt'])",
    "subprocess.run('echo 1 | tee model.pt', shell=True, cwd='out')",
]
if importlib.util.find_spec("safetensors"):
    STOPPED.append("from safetensors.torch import save_file; save_file({}, 'out/model.pt')")
if importlib.util.find_spec("pyarrow"):
    STOPPED.append(
        "import pyarrow.parquet as q, pyarrow; q.write_table(pyarrow.table({'a': [1]}), 'out/model.pt')"
    )
ALLOWED = [
    "open('out/model.pt').read()",
    "open('out/.lock', 'w')",
    "open('__pycache__/old.pyc', 'w')",
    "open(os.devnull, 'w')",
    "torch.save({}, 'out/other.pt'); torch.save(1, 'out/other.pt'); assert torch.load('out/other.pt') == 1",
    "os.replace('new', 'out/other.pt'); os.system('cp out/model.pt copy; rm copy out/other.pt')",
]


@pytest.fixture
def owned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"out/model.pt": "weights", "out/.lock": "", "__pycache__/old.pyc": "code"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "link").symlink_to("out/model.pt")
    return tmp_path / "out"


def _try_each(folder):
    os.chdir(folder)
    time.sleep(0.02)  # a file's times come from a coarse clock
    guard.install_if_requested()
    names = {}
    exec("import numpy, os, shutil, subprocess, torch; from pathlib import Path", names)
    names["Path"]("new").write_text("new")
    for line in STOPPED:
        with pytest.raises(InputError, match=f"would .* {folder}/out/"):
            exec(line, names)
    for line in ALLOWED:
        exec(line, names)


def test_every_way_to_change_an_older_file_is_stopped(owned):
    before = contents(owned)
    run_on_ranks(_try_each, 1, owned.parent, backend=None, env=Request(began=time.time_ns()).environment())
    assert contents(owned) == before


@pytest.mark.parametrize(("name", "status"), [("out/model.pt", 2), ("out/new.pt", 0)])
def test_verify_stops_a_child_of_any_command_and_lets_it_write_a_new_file_twice(
    owned, monkeypatch, capfd, name, status
):
    monkeypatch.setenv("SAME", "1")
    writes = f"open({name!r}, 'w').write('new')"
    child = f"import subprocess; subprocess.run([sys.executable, '-c', {writes!r}], check=True)"
    assert main(["verify", "--", sys.executable, "-c", f"import sys\n{child}\n{WRITES}", "SAME"]) == status
    assert (f"would write over {owned}/model.pt" in capfd.readouterr().err) == bool(status)
    assert (owned / "model.pt").read_text() == "weights"


def test_a_sitecustomize_of_the_users_still_runs(owned, monkeypatch):
    (owned / "sitecustomize.py").write_text("import os; os.environ['SAME'] = '1'")
    monkeypatch.setenv("PYTHONPATH", str(owned))
    assert main(["verify", "--", sys.executable, "-c", WRITES, "SAME"]) == 0


def test_a_cases_script_is_stopped_before_it_saves_over_a_file(owned, tmp_path):
    (tmp_path / "program.py").write_text("import torch; torch.save({}, 'out/model.pt')")
    assert (
        Launcher().launch(command_for("program.py", None, []), Request(), os.environ, tmp_path / "log") == 2
    )
    assert f"would write over {owned}/model.pt" in (tmp_path / "log").read_text()
    assert (owned / "model.pt").read_text() == "weights"
