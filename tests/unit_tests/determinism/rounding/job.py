"""`examples/pretrain_script.py`, with the change of `changes.py` that `--change NAME` names."""

import runpy
import sys
from pathlib import Path

from megatron.training import training

from megatron_det.compat.patches import Patches
from tests.unit_tests.determinism.rounding import changes


def train(call, given):
    getattr(changes, name)(changes.Job(given["model"][0], given["optimizer"]))
    return call()


if "--change" in sys.argv:
    name = sys.argv.pop(sys.argv.index("--change") + 1)
    sys.argv.remove("--change")
    Patches().wrap(training, "train", train)
runpy.run_path(str(Path(__file__).parents[4] / "examples/pretrain_script.py"), run_name="__main__")
