import datetime
import os
from argparse import Namespace
from unittest import mock

import pytest

from megatron_det import DeterminismError, enable_deterministic_mode
from megatron_det.compat import started
from megatron_det.determinism import check, check_ranks_agree
from megatron_det.rules.agreement import find_problems
from megatron_det.testing.ranks import run_on_ranks


def _outcome(call, *args, **env):
    with mock.patch.dict(os.environ, env):
        try:
            return call(*args)
        except DeterminismError as error:
            return str(error)


def _cases():
    import torch
    import torch.distributed as dist

    rank, out = dist.get_rank(), {}

    def on(odd, **env):
        return env if rank == odd else {}

    out["violation"] = _outcome(enable_deterministic_mode, Namespace(tp_comm_overlap=rank == 3))
    out["differs"] = _outcome(enable_deterministic_mode, **on(2, CUBLAS_WORKSPACE_CONFIG=":16:8"))
    out["guarantee"] = _outcome(enable_deterministic_mode, Namespace(deterministic_collectives=rank == 0))
    out["enabled"] = torch.are_deterministic_algorithms_enabled()
    out["spelling"] = _outcome(enable_deterministic_mode, **on(1, NCCL_ALGO="RING", UNRELATED="1"))

    group = dist.new_group([1, 2, 3])
    if rank:
        out["group"] = _outcome(check_ranks_agree, group)
        torch.set_num_threads(2 if rank == 1 else 1)
        out["threads"] = _outcome(check_ranks_agree, group)
    dist.barrier()
    if rank != 2:
        store = started.rendezvous_store()
        store.set_timeout(datetime.timedelta(seconds=2))
        out["absent"] = _outcome(check_ranks_agree)
    return out


@pytest.fixture(scope="module")
def ranks():
    env = {**check(env={}).defaults, "NCCL_CONF_FILE": os.devnull}
    return run_on_ranks(_cases, 4, env=env, timeout=120)


def same_on_all(ranks, case):
    [outcome] = {rank[case] for rank in ranks if case in rank}
    return outcome


def test_a_violation_on_one_rank_raises_on_all(ranks):
    assert same_on_all(ranks, "violation").startswith("On rank 3, tp_comm_overlap=True")


def test_the_rank_that_differs_is_named_on_every_rank(ranks):
    expected = "CUBLAS_WORKSPACE_CONFIG is ':16:8' on rank 2, but ':4096:8' on ranks 0, 1, 3."
    assert expected in same_on_all(ranks, "differs")


def test_rank_0_is_named_when_it_is_the_odd_one(ranks):
    assert "'deterministic-collectives' on rank 0, but" in same_on_all(ranks, "guarantee")


def test_no_rank_switches_the_mode_on_when_they_differ(ranks):
    assert same_on_all(ranks, "enabled") is False


def test_spelling_and_unrelated_variables_are_not_differences(ranks):
    assert same_on_all(ranks, "spelling") is None


def test_a_group_without_rank_0_compares_and_names_global_ranks(ranks):
    assert same_on_all(ranks, "group") is None
    assert "get_num_threads() is 2 on rank 1, but 1 on ranks 2, 3." in same_on_all(ranks, "threads")


def test_a_rank_that_never_calls_is_named_and_nobody_hangs(ranks):
    assert "did not arrive from rank 2 in time" in same_on_all(ranks, "absent")


def test_the_message_stays_short_on_thousands_of_ranks():
    [problem] = find_problems({rank: ({"X": "1"} if rank != 77 else {}, []) for rank in range(4096)})
    assert "X is unset on rank 77, but '1' on ranks 0-76, 78-4095." in problem
