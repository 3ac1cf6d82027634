import json
import os
import re
import subprocess
import sys

import pytest

from megatron_det.cli import doctor, main
from megatron_det.determinism import check
from megatron_det.rules.variables import RULES
from megatron_det.testing.ranks import run_on_ranks

pytestmark = pytest.mark.usefixtures("fresh_torch")


def test_each_rule_is_shown_with_its_value_source_and_verdict(capsys, system_folder):
    os.environ.update(NCCL_DETERMINISTIC="1", OMP_NUM_THREADS="2")
    (system_folder / "nccl.conf").write_text("NCCL_ALGO=ring\n")
    before = dict(os.environ)
    assert main(["doctor"]) == 0
    rows = {
        cells[0]: cells[1:]
        for line in capsys.readouterr().out.splitlines()
        if (cells := re.split("  +", line))
    }
    assert rows.keys() >= {"Transformer Engine", "Apex", "Triton", "NCCL", *(rule.name for rule in RULES)}
    assert rows["NCCL_ALGO"] == ["ring", str(system_folder / "nccl.conf"), "ok"]
    assert rows["CUBLAS_WORKSPACE_CONFIG"] == [":4096:8", "default", "ok"]
    assert rows["NCCL_DETERMINISTIC"] == ["1", "environment", "warning"]
    assert os.environ == before


@pytest.mark.parametrize(("flags", "status"), [([], 1), (["--deterministic-collectives"], 0)])
def test_the_exit_status_follows_the_guarantee_asked_for(capsys, flags, status):
    os.environ["NCCL_ALGO"] = "Ring,Tree"
    assert main(["doctor", "--json", *flags]) == status
    report = json.loads(capsys.readouterr().out)
    assert (report["holds"], len(report["problems"])) == (not status, status)


@pytest.mark.parametrize(("loops", "said"), [(object(), "in use"), (None, "absent: .* C compiler")])
def test_it_says_whether_the_c_loops_are_in_use(capsys, monkeypatch, loops, said):
    monkeypatch.setattr("megatron_det.numerics.host_loops", lambda: loops)
    main(["doctor"])
    assert re.search(f"^C loops +{said}$", capsys.readouterr().out, re.M)


def test_an_impossible_rank_count_is_unusable_input(capsys):
    assert main(["doctor", "--nproc", "0"]) == 2
    assert "--nproc" in capsys.readouterr().err


def test_local_ranks_are_compared_and_their_summation_order_is_checked():
    command = [sys.executable, "-m", "megatron_det", "doctor", "--nproc", "3", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout)
    assert (report["holds"], report["ranks"], report["order"]["holds"]) == (True, 3, True)


def _with_one_odd_rank():
    import contextlib
    import io

    if os.environ["RANK"] == "2":
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return doctor._on_every_rank(check(), False), printed.getvalue()


def test_a_rank_that_differs_is_named_once_and_fails_every_rank():
    statuses, printed = zip(*run_on_ranks(_with_one_odd_rank, 3, env=check().defaults), strict=True)
    assert statuses == (1, 1, 1)
    assert "NVIDIA_TF32_OVERRIDE is '0' on rank 2" in printed[0]
    assert printed[1:] == ("", "")
