"""--capture and replay."""

import json
import os

import pytest
import torch
import torch.distributed as dist

from megatron_det.cli import main
from megatron_det.errors import InputError
from megatron_det.testing import replay_capture, run_on_ranks
from tests.unit_tests.determinism.trace import kernels, plain
from tests.unit_tests.determinism.trainer import runs

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
FILE = "captures/step-2-rank-0.pt"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return kernels.train(tmp_path_factory.mktemp("sound"), capture="2:1") / FILE


@pytest.fixture
def replayed(capsys, monkeypatch):
    monkeypatch.syspath_prepend(os.getcwd())  # so that what --import adds is undone

    def run(file):
        status = main(["replay", str(file), "--runs", "3", "--json", "--import", kernels.__name__])
        report = json.loads(capsys.readouterr().out)
        return status, report["repeats"], report["matches"]

    return run


def test_a_sound_kernel_passes_and_capturing_changes_no_bit(sound, replayed, tmp_path):
    assert replayed(sound) == (0, True, True)
    assert runs.steps(sound.parents[1]) == runs.steps(kernels.train(tmp_path))


@pytest.mark.parametrize("fault", kernels.OPERATORS)
def test_a_flaky_kernel_is_reproduced(tmp_path, replayed, fault):
    file = kernels.train(tmp_path, fault, capture="2:1") / FILE
    with kernels.faulty(fault):
        assert replayed(file) == (1, False, kernels.OPERATORS[fault][0] == "backward")


def test_a_capture_from_a_bad_device_repeats_and_does_not_match(tmp_path, replayed):
    assert replayed(kernels.train(tmp_path, "index_add", capture="2:1") / FILE) == (1, True, False)


@pytest.mark.parametrize("module", ["norm", "blocks.0.relu", "blocks.1.dropout"])
def test_torchs_layers_replay_with_buffers_random_numbers_and_writes_in_place(tmp_path, module):
    plain.train(tmp_path, capture=f"2:{module}")
    result = replay_capture(tmp_path / FILE, runs=2)
    assert result and result.backward and result.calls >= 2, str(result)


def test_a_class_of_the_users_needs_their_word_or_their_module(sound, capsys):
    assert main(["replay", str(sound)]) == 2
    assert f"--import {kernels.__name__}" in capsys.readouterr().err
    assert replay_capture(sound, kernels.Mixer(), runs=2)
    with pytest.raises(InputError, match="has no weight"):
        replay_capture(sound, torch.nn.Linear(8, 8))


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_an_unusable_file_is_refused_and_runs_nothing(sound, tmp_path, capsys):
    data, content, file = sound.read_bytes(), torch.load(sound), tmp_path / "file.pt"
    at = data.index(content["modules"][0]["calls"][0]["outputs"][0][1].numpy().tobytes())
    for write, message in (
        (lambda: None, "cannot read"),
        (lambda: file.write_bytes(data[: len(data) // 2]), "is damaged"),
        (lambda: file.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]), "is damaged"),
        (lambda: torch.save({"weight": torch.ones(1)}, file), "not a capture"),
        (lambda: torch.save({**content, "more": MakesAFolder(tmp_path / "made")}, file), "not a capture"),
        (lambda: torch.save({**content, "format_version": 2}, file), "Upgrade"),
    ):
        write()
        assert main(["replay", str(file)]) == 2
        assert message in capsys.readouterr().err
    assert not (tmp_path / "made").exists()


def _capture_a_layer_and_replay_it(folder):
    flags = f"--deterministic-mode {runs.DROPOUT} --num-layers 1 --global-batch-size 2 --train-iters 2 --bf16"
    runs.train(f"{flags} --run-dir {folder} --capture 2:decoder.layers.0")
    dist.destroy_process_group()
    return replay_capture(folder / FILE, runs=2)


def test_a_megatron_layer_is_rebuilt_from_the_file(tmp_path):
    (result,) = run_on_ranks(_capture_a_layer_and_replay_it, 1, tmp_path)
    assert result and result.backward, str(result)
