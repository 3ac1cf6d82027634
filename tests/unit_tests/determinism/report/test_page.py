import collections
import json
import math
import re
import shutil
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_det import Recorder
from megatron_det.cli import main
from megatron_det.records.compare import compare_runs
from megatron_det.report import render

from .runs import MARKUP, compare, full_of_markup, run, with_trace


def body(page):
    """The body is well-formed XML too, so a strict parser can read it."""
    return ElementTree.fromstring(re.search("<body>.*</body>", page, re.S)[0])


def text(root, section):
    return " ".join(root.find(f".//*[@id='{section}']").itertext())


def line(root, section, style):
    path = root.find(f".//*[@id='{section}']//g[@class='series {style}']/path").get("d")
    return [(float(x), float(y)) for x, y in re.findall(r"[ML]([^ ]+) ([\d.-]+)", path)]


def _record(folder, fault_at):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model[1].forward = lambda x: x.tanh() + (step == fault_at) * 1e-3
    with Recorder(folder, model, optimizer, trace=True, arguments={"fault_at": fault_at}) as recorder:
        for step in range(1, 6):
            optimizer.zero_grad()
            loss = model(torch.ones(2, 4)).square().mean()
            loss.backward()
            optimizer.step()
            recorder.step(step, {"lm loss": loss})
    return str(folder)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("traced")
    with torch.random.fork_rng([]):
        return _record(folder / "a", None), _record(folder / "b", 3)


def test_a_planted_fault_is_shown_with_its_origin_without_importing_torch(traced, tmp_path):
    code = "import sys; sys.modules['torch'] = None; from megatron_det.cli import main; sys.exit(main())"
    command = [
        sys.executable,
        "-c",
        code,
        "diff",
        *traced,
        "--json",
        "--html",
        tmp_path / "new" / "page.html",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (1, "differs")

    root = body((tmp_path / "new" / "page.html").read_text())
    assert root.find(".//h1").text == "The runs differ, first at step 3"
    facts = {each[0].text: each[1].text for each in root.find(".//dl")}
    assert facts.items() >= {"step": "3", "rank": "0", "module": "1", "phase": "forward"}.items()
    shades = collections.defaultdict(set)
    for cell in root.iterfind(".//*[@id='map']//rect[title]"):
        shades[cell[0].text.partition(":")[0]].add(cell.get("class"))
    assert shades["step 2"] <= {"equal", "untraced"} and "equal" not in shades["step 5"]
    band = root.find(".//path[@class='band']").get("d")
    assert band.startswith(f"M{round(line(root, 'curves', 'm0')[2][0]) - 1} ")
    assert "fault_at unset 3" in text(root, "settings")


def test_identical_runs_say_so_and_have_no_origin(traced, tmp_path):
    again = str(shutil.copytree(traced[0], tmp_path / "again"))
    assert main(["diff", traced[0], again, "--html", str(tmp_path / "page.html")]) == 0
    root = body((tmp_path / "page.html").read_text())
    assert "bit-identical over 5 steps" in root.find(".//h1").text
    assert root.find(".//*[@id='origin']") is None
    assert line(root, "curves", "a") == line(root, "curves", "b") != []
    assert {cell.get("class") for cell in root.iter("rect")} <= {"equal", "untraced"}


def test_a_page_that_cannot_be_written_is_status_2(traced, tmp_path, capsys):
    assert main(["diff", *traced, "--html", str(tmp_path)]) == 2
    assert "cannot write" in capsys.readouterr().err


def test_untraced_and_unfinished_runs_are_called_that():
    root = body(render(compare_runs(run([1.0, 2.0]), run([1.0], status="running"))))
    assert root.find(".//h1").text.startswith("Incomplete")
    assert "--trace" in text(root, "map")


def test_the_page_says_what_was_left_out_and_shades_either_digest():
    a, b = run([1.0, 2.0, math.nan], "a"), run([1.0, 2.0, math.nan], "b")
    a.steps[2]["validation lm loss"] = 3.0
    a.steps[3]["aux-state"], b.steps[3]["aux-state"] = "0a", "0b"
    root = body(render(compare_runs(a, b)))
    assert "validation lm loss at step 2, which only a has" in text(root, "notes")
    assert "NaN or infinite: lm loss at step 3" in text(root, "notes")
    assert "aux-state 1 3" in text(root, "metrics")
    assert root.find(".//path[@class='band']") is not None


def test_one_ulp_stands_above_zero_and_below_many():
    root = body(render(compare([1.0, 1.0, 1.0], [1.0, 1 + 2**-23, 1 + 2**-13])))
    (_, zero), (_, one), (_, many) = line(root, "curves", "m0")
    assert zero - 20 > one > many + 20
    assert "lm loss, step 3: 1,024" in text(root, "curves")


def test_a_long_run_of_a_large_model_makes_a_small_page_that_keeps_a_spike_of_one_step():
    losses = [2 + 1 / step for step in range(1, 100_001)]
    spiked = [*losses[:61_233], 9.0, *losses[61_234:]]
    page = render(with_trace(compare(losses, spiked), [f"layers.{n}" for n in range(900)], 61_234))
    assert len(page) < 300_000
    root = body(page)
    for section in ("curves", "close-up"):
        assert min(y for _, y in line(root, section, "b")) < min(y for _, y in line(root, section, "a")) - 100
    assert "step 61,234: 9" in text(root, "close-up")


def test_a_nan_breaks_the_line_and_is_marked():
    root = body(render(compare([1.0, 2.0, 3.0], [1.0, math.nan, 3.0])))
    curve, cross = root.findall(".//*[@id='curves']//g[@class='series b']/path")
    assert curve.get("d").count("M") == 2 and cross.get("class") == "not-finite"
    assert "nan" in text(root, "metrics")


@given(st.lists(st.tuples(*[st.floats() | st.integers()] * 2), min_size=1, max_size=4))
def test_any_numbers_are_drawn_inside_the_chart(pairs):
    root = body(render(compare(*zip(*pairs, strict=True))))
    for style in ("a", "b", "m0"):
        assert all(0 <= x <= 520 and 0 <= y <= 190 for x, y in line(root, "curves", style))


def test_names_from_the_runs_stay_text():
    page = render(full_of_markup())
    assert "<script" not in page and "<img" not in page
    root = body(page.encode().decode())
    for section in ("origin", "curves", "map", "metrics", "settings"):
        assert MARKUP in text(root, section)
