"""Who runs which rank of the reference layout, which sizes a replay gets, and what it says and checks."""

import collections
import contextlib
import io
import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_det.errors import DeterminismError
from megatron_det.invariance import launches
from megatron_det.invariance.reference import Launch, ReferenceLayout, divisors, normalise
from megatron_det.rules.job import Job
from megatron_det.testing import run_on_ranks

from ..trainer.runs import DROPOUT, TP2, steps, train


@given(st.data())
def test_each_rank_of_the_reference_runs_once_beside_its_weights_and_one_process_always_can(data):
    tp, cp, ep, etp = (data.draw(st.sampled_from([1, 2, 3, 4])) for _ in range(4))
    whole = Launch(microbatches=0, dp=1, tp=tp, cp=cp, ep=ep, etp=etp)
    dp = whole.ranks_that_share_experts * data.draw(st.integers(1, 3))
    layout = ReferenceLayout(dp=dp, tp=tp, cp=cp, ep=ep, etp=etp)
    assert ReferenceLayout.for_launch(str(layout), Launch(microbatches=dp, dp=1)) == layout

    sizes = {
        axis: data.draw(st.sampled_from(divisors(getattr(whole, axis)))) for axis in ("tp", "cp", "ep", "etp")
    }
    together = Launch(microbatches=dp, dp=1, **sizes).ranks_that_share_experts
    launch = Launch(microbatches=dp, dp=together * data.draw(st.integers(1, 3)), **sizes)
    try:
        placement = ReferenceLayout.for_launch(str(layout), launch).placement(launch)
    except DeterminismError:
        return
    ran, held = [], collections.defaultdict(set)
    for rank in range(launch.tp * launch.cp * launch.dp):
        roles, running = placement.roles(rank), placement.running(rank)
        ran += [
            each[0] * cp * tp + own for each in placement.share(rank // launch.tp, dp, dp) for own in running
        ]
        assert {own % tp // placement.count for own in running} == {rank % launch.tp}
        shards = (roles[index].expert_rank % whole.expert_shards for index in placement.order(rank))
        held[rank % launch.expert_shards].add(tuple(dict.fromkeys(shards)))
    assert sorted(ran) == list(range(dp * cp * tp))
    assert sorted(itertools.chain(*itertools.chain(*held.values()))) == list(range(whole.expert_shards))


def test_the_flag_takes_cp_with_its_levels_and_an_expert_tp_size():
    assert normalise("etp=1, CP=2x4, dp=3") == "dp=3,cp=2x4,etp=1"
    launch = Launch(microbatches=8, dp=2, tp=2, cp=4, ep=8, etp=1)
    assert str(ReferenceLayout.for_launch("current", launch)) == "dp=2,tp=2,ep=8,cp=4,etp=1"
    with pytest.raises(DeterminismError, match=r"a CP size that divides 6.*1, 2, 3, 6"):
        ReferenceLayout.for_launch("cp=6", launch)


LARGE = {
    "global_batch_size": 64,
    "num_layers": 61,
    "num_experts": 64,
    "moe_token_dispatcher_type": "alltoall",
    "tensor_model_parallel_size": 2,
    "context_parallel_size": 4,
    "expert_model_parallel_size": 16,
    "expert_tensor_parallel_size": 1,
    "pipeline_model_parallel_size": 4,
    "decoder_last_pipeline_num_layers": 13,
}


@pytest.mark.parametrize(
    ("ranks", "chosen"),
    [
        (1, "DP=1, TP=1, PP=1, CP=1, EP=1"),
        (8, "DP=1, TP=2, PP=4, CP=1, EP=2, expert TP=1"),
        (64, "None"),  # the job's own sizes fit
        (7, "None"),  # no sizes do
    ],
)
def test_ranks_that_cannot_have_the_jobs_sizes_get_those_on_which_each_holds_least(ranks, chosen):
    job, layout = Job.of(LARGE | {"world_size": ranks}), ReferenceLayout.parse("dp=8,tp=2,cp=4,ep=16,etp=1")
    choice = launches.choose(job, layout)
    assert str(choice) == chosen
    if choice:
        assert ("decoder_last_pipeline_num_layers" in choice.changes(job, layout)) == (choice.pp == 1)
    unnamed = job.changed({"expert_tensor_parallel_size": None, "num_distributed_optimizer_instances": 2})
    assert launches.choose(unnamed, layout) == choice
    assert (
        launches.fewest_ranks(unnamed, layout) == 1
        and launches.fewest_ranks(job, layout, in_shards=False) == 16
    )
    assert launches.fewest_ranks(job, ReferenceLayout.parse("dp=8,ep=16")) == 8


JOB = (
    f"{DROPOUT} --num-layers 2 --micro-batch-size 1 --global-batch-size 4 --train-iters 3 --num-experts 4 "
    f"--disable-bias-linear --moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 0.1 {TP2} --sequence-parallel "
    "--expert-model-parallel-size 2 --reference-layout current"
)


def _replays(folder):
    def replay(flags):
        with contextlib.redirect_stderr(io.StringIO()) as said:
            return train(f"{JOB} --load {folder}/saves --ckpt-step 2 {flags}"), said.getvalue()

    found = {"sound": replay(f"--run-dir {folder}/replay"), "changed": replay("--clip-grad 0.01")}
    found["named"] = replay(f"--clip-grad 0.01 --job-dir {folder}/job")
    record = folder / "job/steps.jsonl"
    record.write_text(record.read_text().replace(steps(folder / "job")[2]["state"], "0" * 16))
    found |= {"unlike": replay(""), "unchecked": replay("--job-dir none")}
    path = folder / "saves/iter_0000002/megatron_det.json"
    metadata = json.loads(path.read_text())
    metadata["job"]["measured"]["dense"] = 1e15
    path.write_text(json.dumps(metadata))
    return found | {"large": replay("")}


def test_one_process_takes_a_jobs_own_flags_says_what_it_needs_and_checks_each_step(tmp_path):
    run_on_ranks(train, 4, f"{JOB} --save {tmp_path}/saves --save-interval 2 --run-dir {tmp_path}/job")
    lines = steps(tmp_path / "job")
    (found,) = run_on_ranks(_replays, 1, tmp_path)
    assert found["sound"][0] == found["unchecked"][0] == [] and steps(tmp_path / "replay") == lines[2:]
    for phrase in (
        "1 rank, at DP=1, TP=1, PP=1, CP=1, EP=1",
        "MiB on each rank",
        "a step will take",
        "be checked",
    ):
        assert phrase in found["sound"][1]
    assert "bits will change" in found["changed"][0][0] and "be checked" not in found["changed"][1]
    assert all("Step 3 does not reproduce the job" in found[name][0] for name in ("named", "unlike"))
    assert "Use more ranks" in found["large"][0]
