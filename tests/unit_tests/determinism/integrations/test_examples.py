"""The programs in examples/, and what `run` does to a script."""

import importlib.util
import runpy
import sys
import warnings
from pathlib import Path

import pytest

from megatron_det.errors import DeterminismError, DeterminismWarning
from megatron_det.records.run import load_run
from megatron_det.testing import RankError, run_on_ranks

from ..trainer.runs import PP2, SHARDED, TP2, steps

EXAMPLES = Path(__file__).parents[4] / "examples"
SCRIPT = str(EXAMPLES / "pretrain_script.py")
HAS_TRAINING = importlib.util.find_spec("megatron.training") is not None
needs_training = pytest.mark.needs("megatron.training")


_FINISHED = []


def _example(name, *argv):
    """Run an example as one rank, and return the number of native floating-point sums that it made."""
    from megatron_det.testing.native_sums import record_native_sums

    sys.argv = [name, *map(str, argv)]
    with record_native_sums() as sums:
        # Kept alive: freeing torch's DDP frees its gloo group under the GIL, which can deadlock.
        _FINISHED.append(runpy.run_path(str(EXAMPLES / name), run_name="__main__"))
    return len(sums)


def example(ranks, *argv):
    return sum(run_on_ranks(_example, ranks, *argv, backend=None))


def test_the_custom_trainer_is_short_layout_invariant_and_makes_no_native_sum(tmp_path):
    assert len((EXAMPLES / "custom_trainer.py").read_text().splitlines()) < 100
    for name, (ranks, *flags) in {"dp3": [3], "pp2": [2, "--pp", 2], "tp4": [4, "--tp", 4]}.items():
        assert example(ranks, "custom_trainer.py", tmp_path / name, *flags) == 0
    assert steps(tmp_path / "dp3") == steps(tmp_path / "pp2") != steps(tmp_path / "tp4")
    assert steps(tmp_path / "dp3")[-1]["lm loss"] < steps(tmp_path / "dp3")[0]["lm loss"]


@pytest.mark.parametrize(("backend", "same"), [("det_gloo", True), ("gloo", False)])
def test_plain_ddp_ignores_the_bucket_size_on_our_backend_only(tmp_path, backend, same):
    for size in ("0.01", "25"):
        native_sums = example(3, "plain_ddp.py", tmp_path / size, "--bucket-mb", size, "--backend", backend)
        assert (native_sums == 0) == same
    assert (steps(tmp_path / "0.01") == steps(tmp_path / "25")) == same


def _attached(flags):
    """As a worker that another scheduler starts would. Returns our warnings, and the count of native sums."""
    import megatron_det
    from megatron_det.testing.native_sums import record_native_sums

    sys.argv = [SCRIPT, *f"--num-layers 2 --train-iters 4 {flags}".split()]
    with record_native_sums() as sums, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        megatron_det.attach()
        try:
            runpy.run_path(SCRIPT, run_name="__main__")
        except SystemExit as ending:
            assert not ending.code
    return [str(warning.message) for warning in caught if warning.category is DeterminismWarning], len(sums)


def attached(ranks, flags, **env):
    return run_on_ranks(_attached, ranks, flags, backend=None, env=env)[0]


@needs_training
def test_a_script_resumes_bit_exactly_on_fixed_order_collectives(tmp_path):
    flags = f"--deterministic-collectives {TP2} {PP2} {SHARDED} --exit-signal-handler"
    flags += " --eval-iters 1 --eval-interval 2"
    # Megatron's own check refuses this spelling, which NCCL accepts.
    assert attached(4, f"{flags} --run-dir {tmp_path}/straight", NCCL_ALGO="ring") == ([], 0)
    resumable = f"{flags} --run-dir {tmp_path}/resumed "
    resumable += f"--save {tmp_path}/saves --load {tmp_path}/saves --save-interval 2"
    for _ in range(2):
        assert attached(4, f"{resumable} --exit-interval 2", NCCL_ALGO="ring") == ([], 0)
    straight = steps(tmp_path / "straight")
    assert [[name for name in line if " lm loss" in name] for line in straight] == [
        [],
        ["validation lm loss"],
        [],
        ["validation lm loss", "validation lm loss (final)", "test lm loss"],
    ]
    # --exit-interval leaves before the last two evaluations, which a launch with no step left then makes.
    assert attached(4, resumable, NCCL_ALGO="ring") == ([], 0)
    assert steps(tmp_path / "resumed") == straight
    assert load_run(tmp_path / "resumed").finished


@needs_training
def test_a_layout_invariant_script_resumes_on_another_layout_and_optimizer(tmp_path):
    attached(1, f"--layout-invariant --run-dir {tmp_path}/one")
    resumable = (
        f"--layout-invariant --run-dir {tmp_path}/moved --save {tmp_path}/saves --load {tmp_path}/saves "
        "--save-interval 9 --dist-ckpt-optim-fully-reshardable"
    )
    assert attached(3, f"{resumable} {SHARDED} --exit-interval 1")[0] == []
    assert attached(2, f"{resumable} {PP2} --exit-interval 3")[0] == []
    assert attached(2, f"{resumable} {SHARDED} --overlap-grad-reduce")[0] == []
    assert steps(tmp_path / "moved") == steps(tmp_path / "one")
    attached(3, f"--deterministic-collectives --run-dir {tmp_path}/control")
    assert steps(tmp_path / "control")[-1]["state"] != steps(tmp_path / "one")[-1]["state"]


@needs_training
def test_a_non_persistent_checkpoint_remembers_the_grid_and_the_settings(tmp_path):
    flags = (
        f"--layout-invariant --save {tmp_path}/saves --load {tmp_path}/saves --save-interval 9 "
        "--non-persistent-ckpt-type global --non-persistent-save-interval 2 --exit-interval 2"
    )
    attached(1, f"{flags} --gradient-grid 40")
    assert not (tmp_path / "saves/iter_0000002").exists()
    (warning,) = attached(1, f"{flags} --micro-batch-size 3")[0]
    assert "micro_batch_size was 2 and is 3" in warning and "gradient_grid" not in warning


@needs_training
@pytest.mark.parametrize(
    ("ranks", "flags", "message"),
    [
        (1, "--async-save --use-persistent-ckpt-worker --save unused --save-interval 1", "needs a GPU"),
        (4, "--layout-invariant", "sizes that work: 1, 2, 3, 6"),
        (3, "--reference-layout dp=2", "at most 2 data-parallel ranks"),
    ],
)
def test_a_scripts_own_settings_are_checked(ranks, flags, message):
    with pytest.raises(RankError, match=message):
        attached(ranks, flags)


def _run_on_an_unknown_version():
    from megatron_det.launch import run

    if HAS_TRAINING:
        from megatron.training import training

        training.training_log = lambda everything: None
    with pytest.raises(
        DeterminismError, match="lacks training.training_log" if HAS_TRAINING else "without megatron"
    ):
        run._rank_main(SCRIPT, ["--deterministic-mode"])


def test_a_megatron_without_our_hooks_is_refused():
    run_on_ranks(_run_on_an_unknown_version, 1, backend=None)


def _with_a_random_validation_loss(flags):
    import random

    import megatron_det
    from megatron_det.compat.megatron import scripts
    from megatron_det.compat.patches import Patches

    def evaluate(call, given):
        forward_step = given["forward_step_func"]

        def noisy(*arguments):
            losses, loss_function = forward_step(*arguments)
            return losses + random.SystemRandom().random(), loss_function

        given["forward_step_func"] = noisy
        return call()

    sys.argv = [
        SCRIPT,
        *f"--num-layers 1 --train-iters 1 --eval-iters 1 --deterministic-mode {flags}".split(),
    ]
    megatron_det.attach()
    scripts.hook(Patches(), "evaluate", evaluate)
    runpy.run_path(SCRIPT, run_name="__main__")


@needs_training
def test_runs_that_differ_only_in_their_evaluations_differ(tmp_path, command):
    for name, flags in (("a", ""), ("b", ""), ("skipped", "--skip-train")):
        run_on_ranks(_with_a_random_validation_loss, 1, f"{flags} --run-dir {tmp_path / name}", backend=None)
    status, text = command("diff", tmp_path / "a", tmp_path / "b")
    assert status == 1 and "validation lm loss:" in text and "state:" not in text
    assert [list(line) for line in steps(tmp_path / "skipped")] == [
        ["step", "validation lm loss", "test lm loss"]
    ]
