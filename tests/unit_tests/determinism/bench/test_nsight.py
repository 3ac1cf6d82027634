import json

import pytest

from megatron_det.bench.nsight import read_ranges
from megatron_det.cli import main
from megatron_det.errors import InputError

PROGRESS = (
    "Generating SQLite file a.sqlite from a.nsys-rep\nProcessing [a.sqlite] with [/opt/nvtx_sum.py]... \n"
)
HEADER = "Time (%),Total Time (ns),Instances,Avg (ns),Med (ns),Min (ns),Max (ns),StdDev (ns),Style,Range\n"


def report(ranges):
    rows = (f'1.0,{ms * 10**6},{calls},1.0,1.0,1,1,0.0,PushPop,"{name}"\n' for name, ms, calls in ranges)
    return PROGRESS + HEADER + "".join(rows) + "\n"


DEFAULT = report([(":step", 2000, 2), (":aten::index_add_, op_id = 7", 10, 1), (":attention", 500, 8)])
SLOWER = report(
    [
        (":step", 4500, 3),
        (":aten::index_add_, seq = 4, op_id = 9", 100, 1),
        (":aten::index_add_, op_id = 31, sizes = [[4, 2], []]", 210, 1),
        (":attention", 700, 8),
    ]
)


@pytest.fixture
def gate(tmp_path, capsys):
    def run(*texts, flags=""):
        paths = [tmp_path / f"{index}.csv" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        status = main(["bench", "step", *flags.split(), "--nvtx-sum", *map(str, paths)])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in flags else out + err

    return run


def test_two_reports_give_a_leaderboard_and_a_gate_on_the_mean_step(gate):
    status, found = gate(DEFAULT, SLOWER, flags="--json")
    (result,) = found["results"]
    assert (status, found["holds"], result["ratio"]["value"]) == (1, False, pytest.approx(1.5))
    extra = [(each["kind"], each["name"], round(each["extra_seconds"], 6)) for each in result["leaderboard"]]
    assert extra == [("range", "step", 2.5), ("range", "attention", 0.2), ("op", "aten::index_add_", 0.3)]
    assert gate(DEFAULT, SLOWER, flags="--max-ratio 1.6")[0] == 0
    assert "1.400x" in gate(DEFAULT, SLOWER, flags="--step-range attention")[1]


def test_one_report_of_a_whole_benchmark_is_split_by_its_labels(gate):
    times = {
        "dense default": 100,
        "dense layout-invariant": 110,
        "moe default": 200,
        "moe layout-invariant": 400,
    }
    status, found = gate(report((f":[{label}] step", ms, 2) for label, ms in times.items()), flags="--json")
    assert status == 1
    assert [(each["recipe"], each["holds"]) for each in found["results"]] == [("dense", True), ("moe", False)]


def test_a_gate_that_was_asked_for_never_passes_without_a_step(gate):
    stepless = DEFAULT.replace(":step", ":other")
    status, text = gate(stepless, SLOWER, flags="--max-ratio 9")
    assert status == 2 and "0.csv has no range named 'step'" in text
    status, text = gate(stepless, SLOWER)
    assert status == 0 and "Nothing was gated" in text and "aten::index_add_" in text
    assert gate(DEFAULT)[0] == 2


@pytest.mark.parametrize(
    "data",
    [
        DEFAULT.encode("utf-8-sig"),
        DEFAULT.replace("\n", "\r\n").encode("utf-16"),
        DEFAULT.removeprefix(PROGRESS).replace(",", "\t").replace("\t op_id", ", op_id").encode(),
        DEFAULT.replace("2000000000", '"2,000,000,000"').replace('":', '"').encode(),
        DEFAULT.replace("(ns)", "(µs)").replace("000,", ",").encode(),
        (DEFAULT + PROGRESS + "Time (%),Total Time (ns),Instances,Name\n1,2,3,kernel\n").encode(),
    ],
    ids=["BOM", "UTF-16", "tabs", "grouped digits", "microseconds", "a second report"],
)
def test_other_forms_of_a_report_read_the_same(data, tmp_path):
    (tmp_path / "a.csv").write_bytes(data)
    assert read_ranges(tmp_path / "a.csv") == {
        ("range", "step"): pytest.approx((2, 2)),
        ("op", "aten::index_add_"): pytest.approx((0.01, 1)),
        ("range", "attention"): pytest.approx((0.5, 8)),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rows"),
        (PROGRESS + "SKIPPED: a.sqlite does not contain NV Tools Extension (NVTX) data.\n", "has no rows"),
        (HEADER, "has no rows"),
        (DEFAULT[:-30], "line 6 has"),
        (DEFAULT.replace("2000000000", '"2,5"'), "line 4: '2,5' is not a number"),
    ],
    ids=["empty", "no NVTX data", "a header alone", "cut short", "a decimal comma"],
)
def test_an_unusable_report_is_named(text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_ranges(tmp_path / "a.csv")
