"""Launching the example script on megatron.training, and reading all that it logged."""

import contextlib
import io
import runpy
import sys
import warnings

from megatron_det.errors import DeterminismWarning
from megatron_det.golden import tensorboard_events
from megatron_det.records.metrics import is_measurement
from megatron_det.testing import run_on_ranks

from ..integrations.test_examples import SCRIPT
from ..trainer.runs import steps


def _script(flags, defaults, script):
    from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

    import megatron_det

    MockGPTLowLevelDataset.size = 30  # shuffling its usual 100,000 documents takes longer than the steps
    sys.argv = [script, *flags.split()]
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        megatron_det.attach()
        from megatron.training import arguments

        parse = arguments.parse_and_validate_args
        arguments.parse_and_validate_args = lambda **own: parse(**{"args_defaults": defaults} | own)
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as ending:
            assert not ending.code
        megatron_det.detach()
    return [str(each.message) for each in caught if each.category is DeterminismWarning]


def launch(ranks, flags, defaults=None, env=None, script=SCRIPT):
    """Returns our warnings. `defaults` are the script's `args_defaults`."""
    return run_on_ranks(_script, ranks, flags, defaults or {}, script, backend=None, env=env, timeout=200)[0]


def logged(folder, ranks, flags, **options):
    """Launch, and return the record's lines, with each number that TensorBoard got as "board: NAME"."""
    said = launch(ranks, f"{flags} --run-dir {folder}/record --tensorboard-dir {folder}/board", **options)
    assert not [text for text in said if "bits will change" in text]
    lines = {line["step"]: line for line in steps(folder / "record")}
    for name, series in tensorboard_events.load_events(folder / "board").series.items():
        if not is_measurement(name) and "cumulative" not in name:
            for step, value in series.values.items():
                lines[step][f"board: {name}"] = value
    return list(lines.values())
