"""The built-in manifest, against this package and the installed Megatron. One scan serves the whole file."""

import dataclasses
import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_det.cli import main
from megatron_det.compat import probes
from megatron_det.kernels import check, installed, manifest, records, signatures
from megatron_det.kernels.entry import TORCH, Entry, Mode, Status
from megatron_det.kernels.scan import Kind
from megatron_det.kernels.syntax import module_name
from megatron_det.rules import features
from megatron_det.verify.kernel_workers import replay_all

ROOT = Path(__file__).resolve().parents[4]
VERSION = probes.megatron_version()
ENTRIES = {(entry.source, entry.name): entry for entry in manifest.entries()}
SWIGLU = ENTRIES["megatron/core/fusions/fused_bias_swiglu.py", "swiglu"]

known_release = pytest.mark.skipif(
    VERSION not in records.releases(), reason=f"{VERSION} is not a known release"
)


@pytest.fixture(scope="module")
def present():
    kernels = (*installed.megatron_kernels(), *installed.own_kernels())
    return [(kernel, ENTRIES[key]) for kernel in kernels if (key := (kernel.source, kernel.name)) in ENTRIES]


@known_release
def test_every_kernel_is_registered_with_a_test(capsys):
    # Against no history, so that the result does not depend on where this checkout came from.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GIT_DIR", "/nonexistent")
        status = main(["kernels", "check", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (status, report["problems"]) == (0, [])
    assert report["kernels"] > len(records.releases()[VERSION]) > 150


def test_the_scan_finds_every_function_that_a_text_search_does():
    texts = [path.read_text() for path in (installed.megatron_root() / "megatron/core").rglob("*.py")]
    lines = [line.strip() for text in texts for line in text.splitlines()]
    kernels = installed.megatron_kernels()
    assert (
        sum(k.kind is Kind.COMPILED for k in kernels) >= lines.count("@jit_fuser") - 1 > 30
    )  # one launches too
    assert (
        len({name for k in kernels for name in k.launches})
        >= sum(x.startswith("@triton.jit") for x in lines) - 3
    )


def test_an_installed_copy_skips_tests_and_history_and_says_so(monkeypatch, tmp_path):
    (tmp_path / "megatron_det").symlink_to(ROOT / "megatron_det")
    monkeypatch.setattr(installed, "OWN_ROOT", tmp_path)
    report = check.check_installed()
    assert not [problem for problem in report.problems if problem.source.startswith("megatron_det/")]
    assert "installed without them" in report.notes[0]


def against(version, change):
    kernels = {(k.source, k.name): k for k in installed.megatron_kernels()}
    entries = [entry for entry in manifest.entries() if entry.source.startswith("megatron/")]
    change(kernels, entries, kernels[SWIGLU.source, SWIGLU.name])
    report = check.Report()
    check.check_release(report, version, list(kernels.values()), entries)
    return [(problem.kind, problem.name) for problem in report.problems], report.notes


def alter(kernels, entries, swiglu):
    kernels[swiglu.source, "swiglu"] = dataclasses.replace(swiglu, digest="0")
    kernels[swiglu.source, "novel"] = dataclasses.replace(swiglu, name="novel")
    del kernels[swiglu.source, "swiglu_back"]


@known_release
def test_a_known_release_fails_on_any_difference():
    problems, _ = against(VERSION, alter)
    assert problems == [("unregistered", "novel"), ("stale", "swiglu_back"), ("changed", "swiglu")]
    problems, _ = against(
        VERSION, lambda _, entries, swiglu: entries.append(Entry(swiglu.source, "never", ""))
    )
    assert problems == [("stale", "never")]


@known_release
def test_an_unknown_release_lists_what_is_new_and_fails_on_that_alone():
    problems, notes = against("9.9", alter)
    assert problems == [("unregistered", "novel")]
    assert f"1 new kernels and 1 changed ones, and lacks 1 of {VERSION}'s" in notes[0]
    assert notes[1].endswith("fused_bias_swiglu.py: swiglu")


def test_calls_are_held_against_signatures_without_a_gpu(present):
    cases = {case for _, entry in present for case in entry.cases}
    assert sum(signatures.misfit(case) == "" for case in cases if Mode.CPU not in case.modes) > 15
    layer = manifest.cases()["extensions.transformer_engine:TELinear"]
    assert signatures.misfit(layer) == ""
    assert "'colour'" in signatures.misfit(dataclasses.replace(layer, kwargs={**layer.kwargs, "colour": 1}))
    assert "too many" in signatures.misfit(dataclasses.replace(layer, forward=(1,) * 9))
    assert "missing" in signatures.misfit(dataclasses.replace(SWIGLU.cases[0], args=()))


def replayed(mode):
    results = replay_all([case for case in manifest.cases().values() if mode in case.modes], mode, runs=2)
    assert not [result for result in results if result.outcome in ("differs", "error")]
    return {result.id: result for result in results if result.outcome == "same"}


def test_every_compiled_function_and_all_that_claims_to_replays_on_cpu(present):
    same = replayed(Mode.CPU)
    claimed = [entry for kernel, entry in present if kernel.kind is Kind.COMPILED]
    claimed += [entry for _, entry in present if manifest.status(entry) is Status.CPU]
    claimed += [entry for entry in manifest.entries() if entry.source == TORCH and not entry.refused]
    assert [
        entry.id for entry in claimed if not entry.cases or {c.id for c in entry.cases} - same.keys()
    ] == []


@pytest.mark.needs("triton")
def test_triton_cases_reach_their_kernels_under_the_interpreter(present):
    same = replayed(Mode.INTERPRETER)
    assert same
    missed = {
        entry.name
        for kernel, entry in present
        for case in entry.cases
        if Mode.INTERPRETER in case.modes and set(kernel.launches).isdisjoint(same[case.id].launched)
    }
    # It picks a launcher from a table of all backends. Its own is TritonFusedSinkhorn, which shares the case.
    assert missed <= {"fused_sinkhorn"}


def test_a_refusal_names_a_row_of_the_feature_table_that_refuses():
    refusing = {row.name for row in features.FEATURES if row.statuses[0] is features.Status.REFUSED}
    assert {
        entry.feature for entry in manifest.entries() if entry.refused and entry.source != TORCH
    } <= refusing


def test_ids_are_unique():
    assert len(ENTRIES) == len(manifest.entries())
    assert len({case for entry in manifest.entries() for case in entry.cases}) == len(manifest.cases())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *(
            (name, ["aten::index_add"])
            for name in ("aten::index_add_", "aten.index_add.default", "index_add")
        ),
        ("TELinear", ["TELinear"]),
        (f"{module_name(SWIGLU.source)}.swiglu", ["swiglu"]),
        ("TopKRouter", ["TopKRouter._apply_expert_bias"]),
        ("megatron.core.tensor_parallel.layers.ColumnParallelLinear", ["fused_weight_gradient_mlp_cuda"]),
        *((name, []) for name in ("aten::add", "torch.nn.modules.linear.Linear", "")),
    ],
)
def test_lookup(name, expected):
    assert [entry.name for entry in manifest.lookup(name)] == expected


def test_listing_and_lookup_import_no_torch():
    code = "import sys; from megatron_det.cli import main; main(['kernels', 'list']); assert 'torch' not in sys.modules"
    listed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert f"{len(ENTRIES)} kernels: " in listed


@pytest.fixture
def promote(monkeypatch, tmp_path):
    monkeypatch.setattr(records, "GPU_RUNS", tmp_path / "runs.json")
    records.GPU_RUNS.write_text('{"data": []}')
    records.gpu_runs.cache_clear()
    script = runpy.run_path(str(ROOT / "scripts/update_kernel_data.py"))["main"]

    def run(outcomes, mode="gpu", release="0.21.0"):
        platform = {"device": "Some GPU", "torch": "2", "triton": "3", "megatron-core": release}
        cases = [{"id": case.id, "outcome": outcome} for case, outcome in outcomes.items()]
        report = {"format_version": 1, "mode": mode, "platform": platform, "cases": cases}
        (tmp_path / "report.json").write_text(json.dumps(report))
        return script(["gpu-run", str(tmp_path / "report.json")])

    yield run
    records.gpu_runs.cache_clear()


def test_only_a_pass_on_a_gpu_promotes_and_a_failure_takes_it_back(promote):
    (case,) = SWIGLU.cases
    assert promote({case: "same"}, mode="interpreter") == 2
    for outcome, status in (("skipped", "CPU"), ("same", "GPU"), ("skipped", "GPU"), ("differs", "CPU")):
        assert promote({case: outcome}) == 0
        assert manifest.status(SWIGLU) is Status[status]
        assert ("Some GPU" in manifest.remark(SWIGLU)) == (status == "GPU")


def test_promotion_needs_every_case_and_a_release_that_has_the_kernel(promote):
    (both,), (old,), (new,) = map(
        manifest.lookup, ("swiglu_bwd", "ApplyMLARotaryEmbQ", "fused_mla_rope_inplace")
    )
    promote({both.cases[0]: "same", old.cases[0]: "same"})
    assert [manifest.status(entry) for entry in (both, old, new)] == [
        Status.AWAITING,
        Status.AWAITING,
        Status.GPU,
    ]


def test_the_counts_in_the_docs_are_current_and_a_change_of_status_makes_them_stale(request):
    render = runpy.run_path(str(ROOT / "scripts/render_docs.py"))["render"]
    page = (ROOT / "docs/tables.md").read_text()
    assert render(page) == page, "Run `make docs`."
    request.getfixturevalue("promote")({SWIGLU.cases[0]: "same"})
    assert render(page) != page
