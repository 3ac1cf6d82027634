import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.cli import main
from megatron_det.numerics.ulp import same_bits, ulp_distance


def record(folder, steps=range(1, 6), changes=None, **header):
    lines = [
        {"step": step, "lm loss": 4.0, "grad-norm": 1.5, "num-zeros": 0, "state": f"{step:016x}"}
        | (changes or {}).get(step, {})
        for step in steps
    ]
    folder.mkdir()
    (folder / "steps.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    header = {"format_version": 1, "status": "finished", "last_step": max(steps), **header}
    (folder / "run.json").write_text(json.dumps(header))
    return folder


@pytest.fixture
def diff(tmp_path, capsys):
    """Compare a folder with a clean run: the exit status, and the JSON report or the text."""
    clean = record(tmp_path / "clean", arguments={"seed": 1, "run_dir": "a"}, platform={"torch": "2.11"})

    def run(other, *flags):
        status = main(["diff", str(clean), str(other), *flags])
        out, err = capsys.readouterr()
        return status, json.loads(out, parse_constant=pytest.fail) if flags else out + err

    return run


@given(st.sampled_from([np.float32, np.float64]), st.floats(2**-20, 2**20), st.integers(1, 9), st.booleans())
def test_the_distance_counts_representable_values(dtype, value, count, negative):
    start = end = dtype(-value if negative else value)
    for _ in range(count):
        end = np.nextafter(end, dtype(np.inf))
    assert ulp_distance(float(start), float(end)) == (count, dtype.__name__)


def test_zeros_have_signs_and_nans_are_equal():
    assert same_bits(math.nan, math.nan) and same_bits(1, 1.0)
    assert not same_bits(0.0, -0.0) and not same_bits(math.nan, 1.0)
    assert ulp_distance(-(2.0**-149), 2.0**-149) == (3, "float32")
    assert ulp_distance(sys.float_info.max, math.inf) == (1, "float64")
    assert ulp_distance(math.nan, 1.0) is None


def test_the_first_difference_is_named_with_its_distance(diff, tmp_path):
    changes = {3: {"state": "0", "grad-norm": 1.5 + 2**-23}, 4: {"lm loss": math.nan}}
    other = record(tmp_path / "b", changes=changes, arguments={"seed": 2}, platform={"torch": "2.13"})
    status, text = diff(other)
    assert status == 1
    for part in ("step 3 in grad-norm", "1.5 against 1.5000001192092896 (1 float32 ULP", "seed: 1 against 2"):
        assert part in text
    _, report = diff(other, "--json")
    assert [(each["step"], each["metric"], each["ulps"]) for each in report["differences"]] == [
        (3, "grad-norm", 1),
        (3, "state", None),
        (4, "lm loss", None),
    ]
    assert report["arguments"] == {"seed": {"a": 1, "b": 2}}
    assert report["platform"] == {"torch": {"a": "2.11", "b": "2.13"}}


def test_the_sign_of_zero_is_a_difference(diff, tmp_path):
    assert diff(record(tmp_path / "b", changes={2: {"num-zeros": -0.0}}))[0] == 1


def test_a_shorter_run_says_what_was_compared(diff, tmp_path):
    status, text = diff(record(tmp_path / "b", range(3, 5), {3: {"iteration-time": 0.3}}))
    assert status == 0
    assert "bit-identical over 2 steps (3 to 4)" in text and "5 steps (1 to 5)" in text
    assert "Not compared: iteration-time (time or memory)" in text


@pytest.mark.parametrize("header", [{"status": "running"}, {"status": "failed"}, {"last_step": 9}])
def test_an_unfinished_run_is_never_identical(diff, tmp_path, header):
    other = record(tmp_path / "b", **header)
    status, text = diff(other)
    assert status == 1 and "identical" not in text.replace(str(tmp_path), "")
    assert diff(other, "--json")[1]["verdict"] == "incomplete"


def test_a_torn_last_line_is_left_out(diff, tmp_path):
    steps = record(tmp_path / "b", status="running", last_step=None) / "steps.jsonl"
    steps.write_bytes(steps.read_bytes()[:-9])
    assert diff(steps.parent, "--json")[1]["steps"] == {"first": 1, "last": 4, "count": 4, "differing": 0}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(diff, tmp_path, encoding):
    for path in record(tmp_path / "b").iterdir():
        path.write_text(path.read_text() + "\n", encoding=encoding, newline="\r\n")
    assert diff(tmp_path / "b")[0] == 0


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("run.json", None, "has no run.json"),
        ("run.json", "", "not valid JSON"),
        ("run.json", "[]", "no format_version"),
        ("run.json", '{"format_version": 2}', "Upgrade"),
        ("run.json", '{"format_version": 1, "launches": [3]}', "fields of a run record"),
        ("steps.jsonl", "", "no step in common"),
        ("steps.jsonl", '{"step": 9, "lm loss": 1}', "no step in common"),
        ("steps.jsonl", '{"step": 1, "other": 1}', "no metric in common"),
        ("steps.jsonl", '{"step\n{"step": 2}', "line 1: not valid JSON"),
        ("steps.jsonl", '{"step": 1}\n{"step": 1}', "line 2: step 1 appears twice"),
        ("steps.jsonl", '{"step": 1, "lm loss": "4"}', "not a number"),
    ],
)
def test_unusable_input_gets_one_message(diff, tmp_path, name, text, message):
    path = record(tmp_path / "b") / name
    path.unlink() if text is None else path.write_text(text)
    status, output = diff(path.parent)
    assert status == 2 and message in output and output.count("\n") == 1


def test_a_record_cannot_drive_the_terminal(diff, tmp_path):
    assert "\x1b" not in diff(record(tmp_path / "b", arguments={"name": "\x1b[2J"}))[1]


def test_diff_imports_neither_torch_nor_numpy(tmp_path):
    code = "import sys; sys.modules.update(torch=None, numpy=None)\n"
    code += "from megatron_det.cli import main; sys.exit(main())"
    runs = [record(tmp_path / name) for name in "ab"]
    subprocess.run([sys.executable, "-c", code, "diff", *runs], check=True)
