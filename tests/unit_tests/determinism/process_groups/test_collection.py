import dataclasses
import datetime
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_det.errors import DeterminismWarning, InputError
from megatron_det.testing import run_on_ranks

from ..trainer.runs import SHARDED, arguments

LAYOUTS = [
    {"tp": 2, "pp": 2},
    {"pp": 4, "vpp": 2},
    {"tp": 2, "cp": 2},
    {"tp": 2, "ep": 2, "etp": 1},
    {"ep": 2, "pp": 2},
    {"pp": 2, "order": "tp-cp-ep-pp-dp"},
]
MEGATRONS_NAMES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
    "order": "order",
}


def _ranks(collection):
    groups = {field.name: getattr(collection, field.name, None) for field in dataclasses.fields(collection)}
    return {name: dist.get_process_group_ranks(group) for name, group in groups.items() if group}


def _global_ranks():
    from megatron.core import parallel_state

    groups = {
        name: value for name, value in vars(parallel_state).items() if isinstance(value, dist.ProcessGroup)
    }
    return {name: dist.get_process_group_ranks(group) for name, group in groups.items()}


def has_the_ranks_that_megatron_chooses():
    from megatron.core import parallel_state

    from megatron_det import ProcessGroupCollection

    for layout in LAYOUTS:
        parallel_state.initialize_model_parallel(
            **{MEGATRONS_NAMES[name]: size for name, size in layout.items()}
        )
        theirs, their_globals = _ranks(ProcessGroupCollection.use_mpu_process_groups()), _global_ranks()
        dist.barrier()  # or a fast rank closes a group to which another is still connecting
        parallel_state.destroy_model_parallel()
        ours = ProcessGroupCollection.from_layout(**layout, gloo=True, deterministic=True)
        assert _ranks(ours) == _ranks(ours.deterministic) == theirs
        assert _global_ranks().items() <= their_globals.items()
        if "cp" not in layout:
            assert _global_ranks().keys() >= {name for name in their_globals if "EMBEDDING" not in name}
        dist.barrier()
        ours.destroy()


def carries_three_kinds_of_group():
    from megatron.core import parallel_state, process_groups_config

    from megatron_det import ProcessGroupCollection

    pgs = ProcessGroupCollection.from_layout(
        tp=2, gloo=True, deterministic=True, timeout=datetime.timedelta(seconds=77)
    )
    assert isinstance(pgs, process_groups_config.ProcessGroupCollection)
    assert isinstance(pgs.deterministic, ProcessGroupCollection)
    kinds = (pgs.dp_cp, pgs.intra_dp_cp_gloo, pgs.deterministic.dp_cp)
    assert [dist.get_backend(group) for group in kinds] == ["gloo", "gloo", "det_gloo"]
    assert len(set(kinds)) == 3
    assert pgs.deterministic.intra_dp_cp_gloo is pgs.intra_dp_cp_gloo
    assert pgs.dp._get_backend(torch.device("cpu")).options._timeout.seconds == 77
    assert parallel_state.get_tensor_model_parallel_group() is pgs.deterministic.tp
    pgs.make_current()
    assert parallel_state.get_tensor_model_parallel_group() is pgs.tp
    pgs.destroy()


def builds_no_group_twice_and_destroys_them_all():
    from megatron.core import parallel_state

    from megatron_det import ProcessGroupCollection

    existing = dist.distributed_c10d._world.pg_map
    before = len(existing)
    pgs = ProcessGroupCollection.from_layout(tp=2, deterministic=True)
    assert pgs.dp is pgs.dp_cp is pgs.expt_dp and pgs.intra_dp_cp_gloo is None
    assert len(existing) - before == 2 * len({tuple(ranks) for ranks in _ranks(pgs).values()})
    pgs.destroy()
    assert len(existing) == before and not parallel_state.model_parallel_is_initialized()


def adds_gloo_and_fixed_order_groups_to_a_trainers_own_groups():
    from megatron.core import parallel_state

    from megatron_det import ProcessGroupCollection

    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=4, create_gloo_process_groups=False)
    theirs = ProcessGroupCollection.use_mpu_process_groups()
    assert (
        theirs.intra_dp_cp_gloo is None and theirs.intra_expt_dp_gloo is None and theirs.deterministic is None
    )
    pgs = ProcessGroupCollection.from_existing(theirs, gloo=True, deterministic=True)
    assert pgs.pp is theirs.pp and dist.get_backend(pgs.deterministic.pp) == "det_gloo"
    assert _ranks(pgs.deterministic) == _ranks(pgs) and _ranks(pgs).keys() > _ranks(theirs).keys()
    assert parallel_state.get_pipeline_model_parallel_group() is pgs.deterministic.pp
    pgs.destroy()
    assert parallel_state.get_pipeline_model_parallel_group() is theirs.pp
    with pytest.warns(DeterminismWarning, match="another layout"):
        ProcessGroupCollection.from_layout(tp=2).destroy()
    assert parallel_state.get_pipeline_model_parallel_group() is theirs.pp
    parallel_state.destroy_model_parallel()


def returns_only_when_every_rank_has_connected():
    from megatron_det import ProcessGroupCollection

    store, new_group, is_late = (
        dist.distributed_c10d._get_default_store(),
        dist.new_group,
        dist.get_rank() == 3,
    )

    def connect(ranks, **options):
        group = new_group(ranks, **options)
        if is_late:
            time.sleep(0.02)
            store.add("connected", 1)
        return group

    with mock.patch.object(dist, "new_group", side_effect=connect) as calls:
        pgs = ProcessGroupCollection.from_layout(tp=2)
    assert store.add("connected", 0) == calls.call_count > 0
    pgs.destroy()


def refuses_a_fixed_order_group_with_other_ranks():
    from megatron_det import ProcessGroupCollection

    pgs = ProcessGroupCollection.from_layout(tp=2)
    with pytest.raises(InputError, match="intra_dp_cp_gloo has ranks"):
        ProcessGroupCollection(dp_cp=pgs.dp_cp, intra_dp_cp_gloo=pgs.tp)
    with pytest.raises(InputError, match=r"deterministic\.tp has ranks"):
        ProcessGroupCollection(tp=pgs.tp, deterministic=ProcessGroupCollection(tp=pgs.dp))
    pgs.destroy()


def refuses_an_impossible_layout():
    from megatron_det import ProcessGroupCollection

    for layout, message in [
        ({"tp": 3}, "multiple of 3 ranks"),
        ({"ep": 8}, "multiple of 8 ranks"),
        ({"tp": 0}, "1 or more"),
        ({"vpp": 2}, "need a pipeline"),
        ({"tp": 2, "order": "dp-pp"}, "each axis once"),
        ({"nccl_options": {"typo": None}}, "no such group"),
    ]:
        with pytest.raises(InputError, match=message):
            ProcessGroupCollection.from_layout(**layout)


def hands_nccl_options_to_native_and_fixed_order_groups():
    from unittest import mock

    from megatron_det import ProcessGroupCollection

    options = object()
    with (
        mock.patch.object(dist, "get_backend", return_value="nccl"),
        mock.patch.object(dist, "new_group", return_value=None) as new_group,
    ):
        ProcessGroupCollection.from_layout(
            tp=2, gloo=True, deterministic=True, nccl_options={"dp_cp": options}
        ).destroy()
    given = {
        (c.kwargs["backend"], *c.args[0])
        for c in new_group.call_args_list
        if c.kwargs["pg_options"] is options
    }
    assert given == {(backend, *ranks) for backend in (None, "det_nccl") for ranks in ([0, 2], [1, 3])}


def keeps_nccl_groups_apart_with_the_options_of_the_groups_that_they_mirror():
    from unittest import mock

    from megatron_det import ProcessGroupCollection
    from megatron_det.compat.torch import c10d

    ep, dp_cp, real, given = dist.new_group(), dist.new_group(), dist.new_group, {}

    def on_gloo(ranks, pg_options, **_):
        given[group := real(ranks)] = pg_options
        return group

    with (
        mock.patch.object(dist, "get_backend", return_value="nccl"),
        mock.patch.object(dist, "new_group", on_gloo),
        mock.patch.object(c10d, "nccl_options_of", lambda group: group),
    ):
        theirs = ProcessGroupCollection(ep=ep, dp_cp=dp_cp, intra_dp_cp=dp_cp)
        pgs = ProcessGroupCollection.from_existing(theirs, deterministic=True)
    ours = pgs.deterministic
    assert given == {ours.ep: ep, ours.dp_cp: dp_cp} and ours.intra_dp_cp is ours.dp_cp is not ours.ep
    pgs.destroy()


def saves_and_loads_the_optimizer_over_its_gloo_groups():
    from megatron_det.trainer.trainer import Trainer

    trainer = Trainer(arguments(f"--deterministic-collectives {SHARDED} --tensor-model-parallel-size 2"))
    trainer.step()
    (optimizer,) = trainer.optimizer.chained_optimizers
    assert optimizer.data_parallel_group_gloo is trainer.groups.intra_dp_cp_gloo is not None
    moments = [state["exp_avg"] for state in optimizer.optimizer.state.values()]
    expected = [moment.clone() for moment in moments]
    saved = optimizer.get_parameter_state_dp_zero()
    for moment in moments:
        moment.zero_()
    optimizer.load_parameter_state_from_dp_zero(saved)
    assert all(torch.equal(a, b) for a, b in zip(moments, expected, strict=True)) and expected[0].any()
    trainer.close()


CHECKS = [
    has_the_ranks_that_megatron_chooses,
    carries_three_kinds_of_group,
    builds_no_group_twice_and_destroys_them_all,
    adds_gloo_and_fixed_order_groups_to_a_trainers_own_groups,
    returns_only_when_every_rank_has_connected,
    refuses_a_fixed_order_group_with_other_ranks,
    refuses_an_impossible_layout,
    hands_nccl_options_to_native_and_fixed_order_groups,
    keeps_nccl_groups_apart_with_the_options_of_the_groups_that_they_mirror,
    saves_and_loads_the_optimizer_over_its_gloo_groups,
]


@pytest.mark.parametrize("check", CHECKS)
def test_a_collection(check):
    run_on_ranks(check, 4)
