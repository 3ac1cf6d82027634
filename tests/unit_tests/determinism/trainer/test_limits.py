"""Values that the trainer cannot compute with get one message."""

import shlex

import pytest

from megatron_det import cli
from megatron_det.compat import probes
from megatron_det.testing import run_on_ranks

from .runs import TINY, TP2, train

ROPE = "--position-embedding-type rope"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{ROPE} --kv-channels 3", "--kv-channels is 3"),
        (f"{ROPE} --hidden-size 12", "--hidden-size / --num-attention-heads is 3"),
        ("--lr 1e39", "--lr 1e+39 does not fit in float32"),
        ("--lr 1e38", "Adam's first step"),
        ("--init-method-std 1e39", "float32"),
        ("--distributed-timeout-minutes 0", "out of range"),
        ("--distributed-timeout-minutes 1e30", "out of range"),
        (f"--vocab-size {10**30}", "64 bits"),
    ],
)
def test_a_value_out_of_range_is_refused_before_any_rank_starts(flags, message, capsys):
    assert cli.main(shlex.split(f"pretrain {TINY} --train-iters 1 {flags}")) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


ON_THE_RANKS = {
    f"--vocab-size {2**30} --hidden-size {2**24}": "does not fit in memory",
    "--num-experts 2 --moe-token-dispatcher-type flex": "Megatron refuses",
    f"{TP2} --sequence-parallel --num-experts 2 --moe-ffn-hidden-size 3 --disable-bias-linear": "Megatron refuses",
    f"--data-path {'x' * 300}": "no such text file",
    "--seq-length 100000000": "The mock data has only",
}


def _train_all():
    return [train(f"--num-layers 1 --train-iters 1 {flags}") for flags in ON_THE_RANKS]


def test_what_only_the_ranks_find_is_an_input_error_on_each():
    for errors in run_on_ranks(_train_all, 2):
        for error, message in zip(errors, ON_THE_RANKS.values(), strict=True):
            assert message in error


def _recompute_two_layers_at_a_time():
    """Four layers and three, and then three with the check taken out."""
    flags = "--train-iters 1 --recompute-granularity full --recompute-num-layers 2 --num-layers"
    whole, short = train(f"{flags} 4"), train(f"{flags} 3")
    probes.recomputes_past_the_last_layer = lambda: False
    try:
        return whole, short, train(f"{flags} 3")
    except IndexError:
        return whole, short, "crashes"


def test_a_short_last_run_of_recomputed_layers_is_refused_exactly_where_megatron_crashes_on_it():
    ((whole, short, unchecked),) = run_on_ranks(_recompute_two_layers_at_a_time, 1)
    assert whole == []
    if probes.megatron_version().startswith("0.16."):
        assert unchecked == "crashes" and "to divide a stage's 3 layers" in short
    else:
        assert short == unchecked == []
