"""Damaged records and golden files never give a bare pass, a traceback or a changed input."""

import json
import random
import shutil

import pytest
import torch

from megatron_det import Recorder
from megatron_det.records import run as run_format

SEEDS = range(120)


def train(folder, steps, *, nudged=None):
    """Two launches. A step's number decides its weights, so that any two runs agree but at `nudged`."""
    model = torch.nn.BatchNorm1d(2)
    for part in (steps[:3], steps[3:]):
        with Recorder(folder, model, arguments={"seed": 1}, resumed_from=max(0, part[0] - 1)) as recorder:
            for step in part:
                torch.nn.init.constant_(model.weight, step)
                loss = 1 / step + 1e-9 * (step == nudged)
                evaluation = {"validation lm loss": step / 7} if step % 4 == 0 else {}
                recorder.step(step, {"lm loss": loss, "grad-norm": step / 3, **evaluation})


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for name, steps, nudged in (("a", 8, None), ("b", 8, None), ("other", 8, 5), ("short", 6, None)):
        train(root / name, range(1, steps + 1), nudged=nudged)
    return root


def places(value):
    """Each (container, key) in a JSON document."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            if key != "platform":
                yield from places(value[key])


def damage_text(rng, path):
    lines = path.read_text().splitlines(keepends=True)
    first, second = rng.sample(range(len(lines)), 2)
    kind = rng.choice(["drop", "drop several", "swap", "repeat", "cut"])
    if kind == "swap":
        lines[first], lines[second] = lines[second], lines[first]
    elif kind == "repeat":
        lines.insert(first, lines[second])
    elif kind == "cut":
        lines[first:] = [lines[first][: rng.randrange(len(lines[first]) - 1)]]
    else:
        del lines[first : first + (1 if kind == "drop" else rng.randint(2, 5))]
    path.write_text("".join(lines))


def damage_fields(rng, path):
    text, by_line = path.read_text(), path.suffix == ".jsonl"
    document = list(map(json.loads, text.splitlines())) if by_line else json.loads(text)
    (one, key), (other, its_key) = rng.sample(list(places(document)), 2)
    kind = rng.choice(["drop", "drop", "swap", "swap", "null"])
    if kind == "drop":
        del one[key]
    elif kind == "null":
        one[key] = None
    else:
        one[key], other[its_key] = json.loads(json.dumps([other[its_key], one[key]]))
    path.write_text("".join(json.dumps(each) + "\n" for each in (document if by_line else [document])))


def damage(rng, path, strangers):
    kind = rng.choice([damage_text] * 3 + [damage_fields] * 6 + ["remove", "replace"])
    if kind == "remove":
        path.unlink()
    elif kind == "replace":
        shutil.copy(rng.choice(strangers), path)
    else:
        kind(rng, path)


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def run_samples(folder):
    lines = map(json.loads, (folder / "steps.jsonl").read_text().splitlines())
    found = {(name, line["step"]): value for line in lines for name, value in line.items()}
    return {key: value for key, value in found.items() if key[0] != "step" and value is not None}


def golden_samples(path):
    metrics = {
        name: one["values"] for name, one in json.loads(path.read_text()).items() if isinstance(one, dict)
    }
    return {(name, int(step)): value for name in metrics for step, value in metrics[name].items()}


def assert_a_pass_is_earned(report, ours, theirs, seed):
    """What both sides have is equal, and the report counts every sample that one lacks."""
    assert all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys()), seed
    named = [each["metric"] for each in report.get("left_out", ()) for _ in range(each["steps"]["count"])]
    assert sorted(named) == sorted(name for name, _ in ours.keys() ^ theirs.keys()), seed
    assert all(name in " ".join(report["notes"]) for name in named), seed


@pytest.fixture
def check(originals, tmp_path, command):
    """Runs a command, which must leave its inputs alone. Returns its report if it passed."""
    shutil.copytree(originals, tmp_path / "in")
    assert command("golden", "record", tmp_path / "in/a", "-o", tmp_path / "in/golden.json")[0] == 0

    def run(*words):
        before = contents(tmp_path / "in")
        status, text = command(*words, "--json")
        assert contents(tmp_path / "in") == before
        assert status in (0, 1) or (status == 2 and text.count("\n") == 1), text
        return json.loads(text) if status == 0 else None

    return run


def test_a_damaged_record(originals, tmp_path, check, monkeypatch):
    a, b, golden, out = (tmp_path / name for name in ("in/a", "in/b", "in/golden.json", "out.json"))
    whole, passes = run_samples(a), 0
    for seed in SEEDS:
        rng = random.Random(seed)
        monkeypatch.setattr(run_format, "MOST_BYTES_IN_MEMORY", rng.choice([0, 2**20]), raising=False)
        shutil.copytree(originals / rng.choice(["b", "b", "other"]), b, dirs_exist_ok=True)
        name = rng.choice(["steps.jsonl", "steps.jsonl", "run.json"])
        damage(rng, b / name, [a / "run.json", a / "steps.jsonl", originals / "short" / name, golden])
        page = ["--html", tmp_path / "page.html"] * (seed % 10 == 0)
        if report := check("diff", *rng.sample([a, b], 2), *page):
            passes += 1
            assert_a_pass_is_earned(report, whole, run_samples(b), seed)
            assert {step for _, step in run_samples(b)} == set(range(1, 9)), seed
        if check("golden", "compare", golden, b):
            assert run_samples(b) == whole, seed
        out.unlink(missing_ok=True)
        if report := check("golden", "record", b, "-o", out):
            assert golden_samples(out) == run_samples(b) and report["steps"] == 8, seed
            lost = {name for name, _ in whole.keys() - golden_samples(out).keys()}
            assert all(name in " ".join(report["notes"]) for name in lost), seed
        else:
            assert not out.exists()
    assert 0 < passes < len(SEEDS)


def test_a_damaged_golden_file(tmp_path, check):
    golden, passes = tmp_path / "in/golden.json", 0
    original = golden.read_bytes()
    for seed in SEEDS:
        rng = random.Random(seed)
        golden.write_bytes(original)
        run = tmp_path / "in" / rng.choice(["b", "b", "other"])
        damage(rng, golden, [run / "run.json", run / "steps.jsonl"])
        if (report := check("golden", "compare", golden, run)) and report["precision"] != "five-decimals":
            passes += 1
            assert_a_pass_is_earned(report, golden_samples(golden), run_samples(run), seed)
    assert 0 < passes < len(SEEDS)
