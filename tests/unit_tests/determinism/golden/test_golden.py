"""`golden record` and `golden compare`."""

import json
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.errors import InputError
from megatron_det.golden import values as golden_format
from megatron_det.golden.compare import compare_golden
from megatron_det.golden.values import Metrics, Series, load_golden, write_golden

from .files import lines, next_float32, unmarked, write_events, write_json, write_run

EVENTS = "events.out.tfevents.1"


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "run", lines())


@pytest.fixture
def golden(tmp_path, run, command):
    assert command("golden", "record", run, "-o", tmp_path / "golden.json")[0] == 0
    return tmp_path / "golden.json"


@pytest.fixture
def compare(tmp_path, command):
    """Compares a golden file with a run that has these steps."""
    folders = (tmp_path / f"actual-{number}" for number in range(100))
    return lambda golden, steps, *flags: command(
        "golden", "compare", golden, write_run(next(folders), steps), *flags
    )


def newer():
    """`lines`, with what only the later releases record."""
    steps = {step: {**line, "aux-state": f"a{step:015x}"} for step, line in lines().items()}
    steps[10]["validation lm loss"] = steps[20]["validation lm loss"] = 4.5
    return steps


def changed(step, metric, change):
    steps = lines()
    steps[step][metric] = change(steps[step][metric])
    return steps


def test_a_recorded_file_has_megatron_lms_fields_and_every_bit(golden):
    document = json.loads(golden.read_text())
    assert list(document) == ["lm loss", "grad-norm", "params-norm", "num-zeros", "state"]
    for name, metric in document.items():
        values = {str(step): line[name] for step, line in lines().items()}
        span = {"start_step": 1, "end_step": 20, "step_interval": 1}
        assert metric == {**span, "value_precision": "full", "values": values}


def test_a_run_matches_its_own_values_bit_for_bit(golden, compare):
    status, text = compare(golden, lines())
    assert status == 0
    assert text.splitlines()[0].endswith("golden.json bit for bit.")


@pytest.mark.parametrize("metric", ["lm loss", "grad-norm", "params-norm"])
def test_one_ulp_in_one_step_of_one_metric_fails(golden, compare, metric):
    status, text = compare(golden, changed(15, metric, next_float32), "--json")
    differing = {
        name: one["first_difference"] for name, one in json.loads(text)["metrics"].items() if not one["holds"]
    }
    assert status == 1 and list(differing) == [metric]
    assert (differing[metric]["step"], differing[metric]["ulps"]) == (15, 1)


def test_each_metric_reports_its_own_first_step(golden, compare):
    steps = changed(3, "num-zeros", lambda count: count + 2)
    steps[9]["state"] = steps[12]["state"] = "0"
    status, text = compare(golden, steps)
    assert status == 1
    assert "num-zeros: first differs at step 3: golden 103, actual 105 (2 apart)" in text
    assert "state: first differs at step 9" in text


def test_an_unmarked_file_compares_at_five_decimals_and_says_so(tmp_path, compare):
    values = {step: round(line["lm loss"], 5) for step, line in lines().items()}
    golden = write_json(tmp_path / "old.json", {"lm loss": unmarked(values)})
    status, text = compare(golden, changed(1, "lm loss", next_float32))
    assert status == 0 and "at five decimals, not bit for bit" in text
    status, text = compare(golden, changed(1, "lm loss", lambda loss: loss + 1e-5))
    assert status == 1 and "golden 5.0, actual 5.00001 (about 21 float32 ULPs apart)" in text


def test_an_unmarked_count_has_been_through_float32(tmp_path, compare):
    golden = write_json(tmp_path / "old.json", {"num-zeros": unmarked({1: float(2**29)})})
    assert compare(golden, {1: {"num-zeros": 2**29 + 3}}, "--metric", "num-zeros")[0] == 0
    assert compare(golden, {1: {"num-zeros": 2**29 + 64}}, "--metric", "num-zeros")[0] == 1


def test_the_oldest_form_counts_samples_from_zero(tmp_path, compare):
    losses = [round(line["lm loss"], 5) for line in lines().values()]
    metric = {"start_step": 0, "end_step": 20, "step_interval": 5, "values": losses[::5]}
    golden = write_json(tmp_path / "old.json", {"lm loss": metric, "iteration_timing_avg": 0.1})
    assert compare(golden, lines())[0] == 0
    assert "first differs at step 6" in compare(golden, changed(6, "lm loss", lambda loss: loss + 1))[1]
    assert (
        "lm loss at 16 steps (2 to 5, 7 to 10, 12 to 15, 17 to 20), which only" in compare(golden, lines())[1]
    )
    assert "missing at step 16" in compare(golden, lines(15))[1]


def test_a_placeholder_is_no_sample_and_a_nan_is_a_value(tmp_path, command, compare):
    gap = write_json(tmp_path / "gap.json", {"lm loss": unmarked({1: 5.0, 2: "nan"})})
    nan = write_json(tmp_path / "nan.json", {"lm loss": unmarked({1: 5.0, 2: math.nan})})
    assert compare(gap, lines())[0] == 0
    assert compare(nan, lines())[0] == 1
    assert compare(nan, changed(2, "lm loss", lambda _: math.nan))[0] == 0
    status, text = command("golden", "compare", nan, gap)
    assert status == 1 and "missing at step 2" in text


def test_a_missing_step_metric_or_digest_fails(golden, compare):
    def without(metric):
        return {step: {k: v for k, v in line.items() if k != metric} for step, line in lines().items()}

    assert "lm loss: missing at step 20" in compare(golden, lines(19))[1]
    assert compare(golden, lines(19))[0] == compare(golden, without("grad-norm"))[0] == 1
    status, text = compare(golden, without("state"))
    assert status == 1 and "state: missing" in text and "INCOMPLETE" in text


@pytest.mark.parametrize("digest", ["state", "aux-state"])
def test_a_digest_is_recorded_and_needed_at_each_golden_step(tmp_path, command, compare, digest):
    golden = tmp_path / "golden.json"
    assert command("golden", "record", write_run(tmp_path / "run", newer()), "-o", golden)[0] == 0
    assert compare(golden, newer())[0] == 0
    steps = newer()
    steps[7][digest] = "0"
    status, text = compare(golden, steps)
    assert status == 1 and f"{digest}: first differs at step 7" in text
    assert compare(golden, steps, "--approximate")[0] == 0
    del steps[7][digest]
    status, text = compare(golden, steps)
    assert status == 1 and f"{digest}: missing at step 7" in text


def test_older_files_and_records_compare_with_newer_ones_and_say_what_is_left(
    tmp_path, golden, command, compare
):
    status, text = compare(golden, newer())
    assert status == 0 and "except for what was not compared" in text
    assert "aux-state, validation lm loss (no golden samples)" in text
    command("golden", "record", write_run(tmp_path / "newer", newer()), "-o", golden)
    status, text = compare(golden, lines(), "--json")
    left_out = [(each["metric"], each["only_in"]) for each in json.loads(text)["left_out"]]
    assert status == 0 and left_out == [("aux-state", "golden"), ("validation lm loss", "golden")]
    assert command("golden", "compare", golden, write_events(tmp_path / "logs" / EVENTS, lines()))[0] == 0
    unevaluated = newer()
    del unevaluated[10]["validation lm loss"], unevaluated[20]["validation lm loss"]
    assert compare(golden, unevaluated)[0] == 1


def test_what_golden_values_lack_or_were_not_asked_for_is_named(tmp_path, golden, compare):
    assert (
        "num-zeros, params-norm, state (not asked for)" in compare(golden, lines(), "--metric", "lm loss")[1]
    )
    document = json.loads(golden.read_text())
    del document["grad-norm"]["values"]["7"]
    status, text = compare(write_json(golden, document), lines())
    assert status == 0 and "Not compared: grad-norm at step 7, which only" in text
    del document["grad-norm"]["values"]["20"]
    status, text = compare(write_json(golden, document), lines())
    assert status == 2 and "declares steps 1 to 20, and has values from 1 to 19" in text


@pytest.mark.parametrize(
    ("steps", "unrecorded"),
    [
        ([1, 5, 10, 15, 20], []),
        ([1, 6, 11, 16], []),
        ([1, 2], range(3, 21)),
        ([1, 20], range(2, 20)),
        ([1, 5, 10, 15], [20]),
        (range(4, 21), [1, 2, 3]),
        ({*range(1, 21)} - {9}, [9]),
    ],
)
def test_values_cover_a_whole_run_at_their_own_interval(steps, unrecorded):
    golden, actual = (
        Metrics("", {"loss": Series(dict.fromkeys(each, 1.0))}) for each in (steps, range(1, 21))
    )
    comparison = compare_golden(golden, actual, whole=True)
    assert (comparison.holds, comparison.results[0].unrecorded) == (not unrecorded, list(unrecorded))


def test_a_record_that_lost_lines_neither_matches_nor_is_recorded(tmp_path, command):
    damaged = write_run(tmp_path / "run", {step: line for step, line in lines().items() if step != 9})
    status, text = command("golden", "record", damaged, "-o", tmp_path / "golden.json")
    assert status == 2 and "step 9" in text and not (tmp_path / "golden.json").exists()
    assert (
        command(
            "golden", "compare", write_json(tmp_path / "old.json", {"lm loss": unmarked({1: 5.0})}), damaged
        )[0]
        == 1
    )


def test_recording_and_comparing_speak_of_a_nan_and_keep_a_memory_loss(tmp_path, command, compare):
    steps, golden = {1: {"memory loss": 1.0}, 2: {"memory loss": math.nan}}, tmp_path / "golden.json"
    recorded = command("golden", "record", write_run(tmp_path / "run", steps), "-o", golden)
    for status, text in (recorded, compare(golden, steps)):
        assert status == 0 and "NaN or infinite: memory loss at step 2" in text


def test_a_file_is_not_compared_with_itself(golden, run, command):
    assert command("golden", "compare", golden, golden)[0] == 2
    assert command("golden", "compare", run, run / "run.json")[0] == 2


def test_time_and_memory_never_decide(tmp_path, compare):
    measured = {"iteration-time": unmarked({1: 0.5}), "mem-allocated-bytes": unmarked({1: 9.0})}
    golden = write_json(tmp_path / "old.json", {"lm loss": unmarked({1: 5.0}), **measured})
    status, text = compare(golden, {1: {"lm loss": 5.0, "iteration-time": 7.0}})
    assert status == 0 and "iteration-time, mem-allocated-bytes (time or memory)" in text


@pytest.mark.parametrize(
    "document",
    [
        {"iteration-time": unmarked({1: 0.5})},
        {"lm loss": unmarked({1: "nan"})},
    ],
)
def test_a_comparison_of_nothing_never_passes(tmp_path, compare, document):
    status, text = compare(write_json(tmp_path / "old.json", document), lines())
    assert status == 2 and "nothing to compare" in text


def test_a_run_that_did_not_finish_neither_matches_nor_is_recorded(tmp_path, golden, command):
    killed, before = write_run(tmp_path / "killed", lines(), status="running"), golden.read_bytes()
    assert command("golden", "compare", golden, killed)[0] == 1
    assert command("golden", "record", killed, "-o", golden)[0] == 2
    assert golden.read_bytes() == before


def test_recording_never_overwrites_the_run(run, command):
    assert command("golden", "record", run, "-o", run / "steps.jsonl")[0] == 2


def test_an_approximate_comparison_allows_noise_and_one_outlier_but_no_nan(golden, compare):
    def scaled(factor):
        return {step: {**line, "lm loss": line["lm loss"] * factor} for step, line in lines().items()}

    assert compare(golden, scaled(1.04), "--approximate")[0] == 0
    assert compare(golden, scaled(1.06), "--approximate")[0] == 1
    assert compare(golden, changed(4, "lm loss", lambda _: 9.0), "--approximate")[0] == 0
    assert compare(golden, changed(4, "lm loss", lambda _: math.nan), "--approximate")[0] == 1


def test_tensorboard_compares_as_float32_and_says_so(tmp_path, command, compare):
    steps = {1: {"lm loss": 0.1, "num-zeros": 2**25 + 1}}
    golden, logs = tmp_path / "golden.json", write_events(tmp_path / "logs" / EVENTS, steps).parent
    command("golden", "record", write_run(tmp_path / "run", steps), "-o", golden)
    status, text = command("golden", "compare", golden, logs)
    assert status == 0 and "as float32" in text
    # And the other way round, the file remembers where it came from.
    command("golden", "record", logs, "-o", golden)
    assert compare(golden, steps)[0] == 0
    assert "(1 float32 ULP apart)" in compare(golden, {1: {**steps[1], "lm loss": next_float32(0.1)}})[1]


def test_a_resumed_runs_event_files_join_in_the_order_of_logging(tmp_path, golden, command):
    killed = write_events(tmp_path / "logs" / "z.tfevents", lines(13))
    killed.write_bytes(killed.read_bytes()[:-5])
    write_events(tmp_path / "logs" / "m.tfevents", {}, start_time=50)
    write_events(tmp_path / "logs" / "a.tfevents", dict(list(lines().items())[10:]), start_time=100)
    status, text = command("golden", "compare", golden, tmp_path / "logs")
    assert status == 0 and "truncated" in text

    replayed = dict(list(changed(12, "lm loss", next_float32).items())[10:])
    write_events(tmp_path / "logs" / "a.tfevents", replayed, start_time=100)
    status, text = command("golden", "compare", golden, tmp_path / "logs")
    assert status == 1 and "logged again with another value, first at step 12" in text


def test_a_flipped_bit_in_an_event_file_is_corruption_not_a_difference(tmp_path, golden, command):
    events = write_events(tmp_path / "logs" / EVENTS, {1: {"lm loss": 5.0}})
    events.write_bytes(events.read_bytes().replace(b"\x00\x00\xa0\x40", b"\x01\x00\xa0\x40"))
    status, text = command("golden", "compare", golden, events.parent)
    assert status == 2 and "corrupt" in text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_how_a_file_was_saved_changes_nothing(tmp_path, golden, encoding):
    document = json.loads(golden.read_text(), object_pairs_hook=lambda pairs: dict(reversed(pairs)))
    document["lm loss"]["values"]["1"] = 5
    document["num-zeros"]["values"]["1"] = 101.0
    (tmp_path / "saved.json").write_bytes(
        json.dumps(document, indent=1).replace("\n", "\r\n").encode(encoding)
    )
    saved, clean = load_golden(tmp_path / "saved.json").series, load_golden(golden).series
    assert repr(sorted(saved.items())) == repr(sorted(clean.items()))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("{}", "is empty"),
        ('{"0": {"input_prompt": "a", "generated_tokens": [1]}, "throughput": [1.0]}', "inference result"),
        ('{"id": "0", "generated_text": "a"}', "inference result"),
        ("[1]", "not an object"),
        ('{"a": 1}', "not a golden file"),
        ('{"a": {"values": {"1": 1,}}}', "not valid JSON"),
        ('{"a": {"values": {"1": 1, "1": 2}}}', "appears twice"),
        ('{"a": {"values": {"1": 1, "01": 2}}}', "appears twice"),
        ('{"a": {"values": {"x": 1}}}', "not a whole number"),
        ('{"a": {"values": {"1": true}}}', "not a number"),
        ('{"a": {"values": {"1": 1}, "value_precision": "half"}}', "value_precision"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("{\n<<<<<<< HEAD\n", "merge conflict"),
        pytest.param("[" * 17 + "]" * 17, "limit of 16", id="deep"),
        pytest.param("[" * 10**6, "limit of 16", id="bottomless"),
    ],
)
def test_an_unusable_file_is_named_for_what_it_is(tmp_path, golden, command, text, message):
    (tmp_path / "bad.json").write_text(text)
    for pair in ((tmp_path / "bad.json", golden), (golden, tmp_path / "bad.json")):
        status, printed = command("golden", "compare", *pair)
        assert status == 2 and message in printed


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    text = json.dumps({"lm loss": unmarked({1: -1.5e-7, 2: "nan", 3: math.nan, 4: -math.inf})}, indent=1)
    for length in range(1, len(text)):
        (tmp_path / "cut.json").write_text(text[:length])
        with pytest.raises(InputError, match="is truncated"):
            load_golden(tmp_path / "cut.json")


def test_a_file_over_the_size_limit_is_neither_read_nor_written(run, golden, command, monkeypatch):
    monkeypatch.setattr(golden_format, "MAX_BYTES", 1000)
    assert "over the limit" in command("golden", "compare", golden, run)[1]
    assert "over the limit" in command("golden", "record", run, "-o", golden)[1]


def test_a_run_too_long_to_record_is_refused_before_it_is_loaded(tmp_path, command, monkeypatch):
    run, golden = write_run(tmp_path / "run", lines(5000)), tmp_path / "golden.json"
    command("golden", "record", run, "-o", golden)
    monkeypatch.setattr(golden_format, "MAX_BYTES", int(golden.stat().st_size * 1.02))
    assert command("golden", "record", run, "-o", golden)[0] == 0
    monkeypatch.setattr(golden_format, "MAX_BYTES", int(golden.stat().st_size * 0.98))
    assert command("golden", "record", run, "-o", golden, "--metric", "lm loss")[0] == 0
    monkeypatch.setattr("megatron_det.records.run.load_run", pytest.fail)
    status, text = command("golden", "record", run, "-o", golden)
    assert status == 2 and "over the limit" in text


@given(st.dictionaries(st.integers(0, 10**6), st.floats(), min_size=1), st.data())
def test_any_values_round_trip_and_any_neighbour_differs(tmp_path_factory, values, data):
    path = tmp_path_factory.getbasetemp() / "round-trip.json"
    write_golden(path, {"loss": Series(dict(sorted(values.items())))})
    assert compare_golden(load_golden(path), Metrics("run", {"loss": Series(values)})).holds
    step = data.draw(st.sampled_from(sorted(values)))
    value = values[step]
    values[step] = math.nextafter(value, math.inf) if math.isfinite(value) else 0.0
    assert not compare_golden(load_golden(path), Metrics("run", {"loss": Series(values)})).holds


def test_golden_does_not_import_torch(tmp_path, golden):
    logs = write_events(tmp_path / "logs" / EVENTS, lines()).parent
    code = "import sys; from megatron_det.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, "golden", "compare", golden, logs], check=True)


@pytest.mark.parametrize("empty", [{}, {"1": "nan"}, None], ids=["no values", "no samples", "no series"])
def test_a_count_of_zeros_alone_is_no_evidence(golden, compare, empty):
    document = json.loads(golden.read_text())
    hollow = {name: {"values": empty} for name in document if empty is not None}
    write_json(golden, hollow | {"num-zeros": document["num-zeros"]})
    status, text = compare(golden, changed(3, "lm loss", lambda loss: loss + 1))
    assert status == 2 and "matches" not in text and "--metric" in text
    assert compare(golden, lines(), "--metric", "num-zeros")[0] == 0


@pytest.mark.parametrize("name", ["lm loss", "state"])
def test_a_series_that_has_lost_its_samples_is_not_passed_over(golden, compare, name):
    write_json(golden, json.loads(golden.read_text()) | {name: {"values": {}}})
    status, text = compare(golden, lines())
    assert status == 2 and f"has no samples of {name}" in text
    assert compare(golden, lines(), "--metric", "grad-norm")[0] == 0
