"""`aux-state` reads delayed scaling's state by content."""

import importlib

import torch

from megatron_det import Recorder
from megatron_det.testing import run_on_ranks
from tests.unit_tests.determinism.records.test_state import flip


def _lines(folder):
    te = importlib.import_module("transformer_engine.pytorch")
    recipe = importlib.import_module("transformer_engine.common.recipe").DelayedScaling(amax_history_len=4)
    lines, kept = {}, []
    for change in ("none", "again", "fwd.scale", "fwd.amax_history", "bwd.scale", "bwd.amax_history"):
        torch.manual_seed(0)
        kept.append(layer := te.Linear(16, 16))
        with Recorder(folder / change, layer) as recorder:
            with te.autocast(recipe=recipe):
                output = layer(torch.randn(16, 16).cuda().requires_grad_())
            output.sum().backward()
            way, _, tensor = change.partition(".")
            if tensor:
                flip(getattr(layer.fp8_meta[f"scaling_{way}"], tensor), 0)
            layer.get_extra_state = None  # it waits for the GPU
            lines[change] = recorder.step(1)
    return lines


def test_equal_scales_give_one_digest_and_any_flipped_bit_another(tmp_path, device):
    (lines,) = run_on_ranks(_lines, 1, tmp_path)
    assert lines["none"] == lines.pop("again")
    assert [len({line[name] for line in lines.values()}) for name in ("state", "aux-state")] == [1, 5]
