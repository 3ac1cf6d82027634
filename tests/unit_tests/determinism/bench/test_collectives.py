import json
import os
import subprocess
import sys

import pytest

from megatron_det.cli import main


def test_the_benchmark_reports_each_method_with_its_ratio_and_scratch_and_our_bytes_between_nodes():
    command = [
        sys.executable,
        "-m",
        "megatron_det",
        "bench",
        "collectives",
        "--sizes",
        "4mb",
        "--samples",
        "1",
    ]
    env = {**os.environ, "MEGATRON_DET_RANKS_PER_NODE": "1"}
    report = json.loads(subprocess.run([*command, "--json"], check=True, capture_output=True, env=env).stdout)
    assert report["ranks"] == 2
    assert [result["operation"] for result in report["results"]] == ["all-reduce", "reduce-scatter"]
    assert [result["bytes_between_nodes"] for result in report["results"]] == [4 << 20, 2 << 20]
    for result in report["results"]:
        seconds, scratch = result["seconds"], result["scratch_bytes"]
        assert result["ratio"]["fixed-order"] == seconds["fixed-order"] / seconds["native"]
        assert 0 < scratch["fixed-order"] < 2 * result["bytes"] <= scratch["gather-and-fold"]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required"),
        (["nothing"], "collectives"),
        (["collectives", "--sizes", "1KiB,big"], "such as"),
        (["collectives", "--samples", "0"], "not in the range"),
    ],
)
def test_a_mistake_on_the_command_line_gets_a_message_and_status_2(argv, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *argv])
    assert message in capsys.readouterr().err
