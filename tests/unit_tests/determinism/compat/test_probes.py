import subprocess
import sys

import pytest


@pytest.mark.parametrize(("repository", "version"), [("site", "0.21.0+abc123"), (".", "0.21.0")])
def test_megatrons_version_has_a_commit_only_in_its_own_checkout(tmp_path, repository, version):
    core = tmp_path / "site/megatron/core"
    core.mkdir(parents=True)
    for folder in (core, core.parent):
        (folder / "__init__.py").touch()
    (core / "package_info.py").write_text("__version__ = '0.21.0+abc123'")
    (tmp_path / repository / ".git").mkdir()
    code = (
        "import sys, megatron_det.compat.probes as probes; sys.path.insert(0, sys.argv[1]); "
        "print(probes.megatron_version())"
    )
    found = subprocess.check_output([sys.executable, "-c", code, tmp_path / "site"], text=True)
    assert found.strip() == version
