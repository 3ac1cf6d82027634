"""Faults planted in kernels are traced to the operator and the line."""

import json

import pytest
import torch

from megatron_det import Recorder
from megatron_det.cli import main
from megatron_det.errors import InputError
from megatron_det.report.page import render
from megatron_det.testing import RankError, replay_capture, run_on_ranks
from tests.unit_tests.determinism.trace import kernels
from tests.unit_tests.determinism.trace.faults import compare, find
from tests.unit_tests.determinism.trainer import runs

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
MLP = "decoder.layers.0.mlp"


def pair(folder, fault, **options):
    options = options or {"trace_operators": "2:1"}
    return kernels.train(folder / "a", **options), kernels.train(folder / "b", fault, **options)


@pytest.mark.parametrize("fault", kernels.OPERATORS)
def test_a_plain_models_fault_is_traced_to_its_operator_and_line(tmp_path, fault):
    origin = compare(*pair(tmp_path, fault)).origin
    assert (origin.module, origin.phase, origin.operator) == ("1", *kernels.OPERATORS[fault])
    assert origin.location == kernels.line_of(fault)


def test_the_reports_give_the_distance_and_the_manifests_entry(tmp_path, capsys):
    a, b = pair(tmp_path, "index_add")
    assert main(["diff", str(a), str(b), "--json"]) == 1
    origin = json.loads(capsys.readouterr().out)["origin"]
    assert (origin["apart"]["differing"], origin["apart"]["elements"]) == (1, 48)
    assert origin["apart"]["largest"] == pytest.approx(1 / 64, rel=1e-4)
    assert "index_add" in origin["kernels"][0]["id"]
    for text in (render(compare(a, b)), str(compare(a, b))):
        assert "aten.index_add" in text and kernels.line_of("index_add") in text and "1 of 48" in text


def test_diff_prints_the_flag(tmp_path):
    assert "--trace-operators 2:1." in str(compare(*pair(tmp_path, "index_add", trace=True)))


def test_looking_changes_no_bit_and_leaves_other_steps_alone(tmp_path):
    modes = []

    class Spy(kernels.Mixer):
        def forward(self, x):
            modes.append(torch._C._len_torch_dispatch_stack())
            return super().forward(x)

    looked = kernels.train(tmp_path / "looked", module=Spy, trace=True, trace_operators="2:1")
    assert modes == [0, 0, 1, 1, 0, 0]
    assert compare(looked, kernels.train(tmp_path / "traced", trace=True)).identical
    assert runs.steps(looked) == runs.steps(kernels.train(tmp_path / "plain"))
    assert runs.steps(looked) != runs.steps(kernels.train(tmp_path / "faulty", "custom"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trace_operators": "mlp"}, "such as 412:"),
        ({"trace_operators": "2:mlp"}, "no traced rank has a module"),
        ({"trace_operators": "2:1", "trace_steps": range(3, 4)}, "outside --trace-steps"),
    ],
)
def test_a_wrong_target_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        kernels.train(tmp_path / "run", **options)


def test_a_damaged_or_later_file_is_refused_and_crlf_is_not(tmp_path):
    a, b = pair(tmp_path, "custom")
    (file,) = b.glob("trace/*/*.operators.jsonl")
    data = file.read_bytes()
    file.write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    assert compare(a, b).origin.operator == "planted.double"
    later = data.replace(b'"format_version": 1', b'"format_version": 2')
    for content, message in ((data[:-99], "is damaged"), (b"", "is damaged"), (later, "Upgrade")):
        file.write_bytes(content)
        with pytest.raises(InputError, match=message):
            compare(a, b)


def _megatron(folder):
    from megatron_det.trainer.trainer import Trainer

    looks = {"trace_operators": f"1:{MLP}"}
    cases = {
        "plain": {},
        "whole": {"trace_operators": "1:", "capture": f"1:{MLP}"},
        "sound": looks,
        **dict.fromkeys(kernels.OPERATORS, looks),
    }
    for name, options in cases.items():
        torch.use_deterministic_algorithms(False)
        flags = f"--deterministic-collectives {runs.TP2} {runs.DROPOUT} --num-layers 1"
        flags += " --global-batch-size 2 --micro-batch-size 1"
        trainer = Trainer(runs.arguments(f"{flags} --recompute-granularity full"))
        mlp = find(trainer.model, MLP)
        mlp.activation_func, mlp.config.bias_activation_fusion = kernels.activation, False
        fault = kernels.faulty(name if torch.distributed.get_rank() == 1 else None)
        with Recorder(folder / name, trainer.model, trainer.optimizer, **options) as recorder, fault:
            recorder.step(1, trainer.step())
        if "capture" in options:
            file = folder / name / "captures" / f"step-1-rank-{torch.distributed.get_rank()}.pt"
            (folder / f"{file.stem}.json").write_text(json.dumps(replay_capture(file, mlp, runs=2).to_json()))
        trainer.close()


@pytest.fixture(scope="module")
def megatron(tmp_path_factory):
    run_on_ranks(_megatron, 2, folder := tmp_path_factory.mktemp("operators"), timeout=200)
    return folder


@pytest.mark.parametrize("fault", kernels.OPERATORS)
def test_a_megatron_models_fault_is_traced_to_its_operator_and_line(megatron, fault):
    origin = compare(megatron / "sound", megatron / fault).origin
    assert (origin.rank, origin.module, origin.phase, origin.operator) == (1, MLP, *kernels.OPERATORS[fault])
    assert origin.location == kernels.line_of(fault)


def test_looking_changes_no_bit_of_a_megatron_model(megatron):
    assert runs.steps(megatron / "plain") == runs.steps(megatron / "sound") == runs.steps(megatron / "whole")
    assert runs.steps(megatron / "plain") != runs.steps(megatron / "custom")


def _rebuild(file):
    replay_capture(file, trusted={kernels.__name__: kernels})


def test_a_module_that_communicates_replays_only_as_the_users_own(megatron):
    for rank in (0, 1):
        report = json.loads((megatron / f"step-1-rank-{rank}.json").read_text())
        assert (report["repeats"], report["matches"], report["backward"]) == (True, True, True)
    with pytest.raises(RankError, match=r"a group of 2 ranks.*replay_capture"):
        run_on_ranks(_rebuild, 1, megatron / "whole/captures/step-1-rank-0.pt")
