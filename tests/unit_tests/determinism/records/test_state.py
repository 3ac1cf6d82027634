"""One logical state has one digest, however it is spread over ranks, and every part of it is read."""

import zlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

from megatron_det.compat import stack
from megatron_det.model_state.parameters import global_modules, global_parameters
from megatron_det.model_state.shards import owned_shards
from megatron_det.records.aux_state import AuxDigest
from megatron_det.records.exchange import Exchange
from megatron_det.records.state import StateDigest, label
from megatron_det.testing import run_on_ranks
from tests.unit_tests.determinism.records.reference import state_digest

GPT = "--num-layers 4 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --clip-grad 0"
BATCH = "--micro-batch-size 1 --global-batch-size 12"
SHARDED = "--use-distributed-optimizer"
OVERLAP = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 1000"
TP, PP, EP = (f"--{kind}-model-parallel-size 2" for kind in ("tensor", "pipeline", "expert"))
MOE = "--num-experts 4"
# Each model, with its reference layout first: (ranks, flags).
LAYOUTS = {
    "": [
        (1, ""),
        (3, ""),
        (3, OVERLAP),
        (4, PP),
        (4, f"{PP} {SHARDED} --num-layers-per-virtual-pipeline-stage 1"),
    ],
    "--bf16": [
        (1, ""),
        (3, ""),
        (3, OVERLAP),
        (4, f"{PP} {SHARDED}"),
        (4, "--pipeline-model-parallel-size 4"),
    ],
    f"--bf16 {MOE} --untie-embeddings-and-output-weights": [(1, ""), (4, EP), (4, f"{EP} {PP} {OVERLAP}")],
    f"--bf16 {TP}": [(4, ""), (4, OVERLAP), (4, PP)],
}
CASES = [(model, ranks, flags) for model, layouts in LAYOUTS.items() for ranks, flags in layouts]


def drawn(name, like):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return torch.randn(like.shape, generator=generator).to(like.dtype)


def flip(tensor, index):
    tensor.view(-1).view(torch.uint8)[index * tensor.element_size()] ^= 1


def missed_flips(state):
    """Flip a bit at the ends of shards, one at a time and in every replica. List the flips unnoticed."""
    mine = {
        (label(shard), role, shard.offset + index): (tensor, index)
        for shard in state.shards
        if shard.numel and not shard.of.is_copy
        for role, tensor in shard.tensors().items()
        for index in (0, shard.numel - 1)
    }
    targets = sorted({tuple(key) for keys in Exchange()(list(mine)) for key in keys})
    contributions = [state.local()]
    for target in targets[:: len(targets) // 40 + 1 | 1]:
        held = [mine[target]] if target in mine else []
        for place in held:
            flip(*place)
        contributions.append(state.local())
        for place in held:
            flip(*place)
    clean, *flipped = map(state.combine, zip(*Exchange()(contributions), strict=True))
    assert len(flipped) > 5
    return [index for index, value in enumerate(flipped) if value == clean]


def whole_tensors(model, optimizer):
    """The state of a model on one rank, read without the code under test."""
    tensors = {}
    for name, parameter in model.named_parameters():
        name, main = name.replace("module.", ""), getattr(parameter, "main_param", parameter)
        tensors[f"{name}/param"] = parameter
        if main is not parameter:
            tensors[f"{name}/master"] = main
        tensors |= {f"{name}/{role}": optimizer.state[main][role] for role in ("exp_avg", "exp_avg_sq")}
    return tensors


def _megatron_case(flags):
    from megatron_det.trainer.arguments import parse_arguments
    from megatron_det.trainer.trainer import Trainer

    trainer = Trainer(parse_arguments(f"{GPT} {BATCH} {flags}".split()))
    model, optimizer = trainer.model, trainer.optimizer
    exchange = Exchange(trainer.groups)
    state, weights = StateDigest(model, optimizer, exchange), StateDigest(model, None, exchange)
    before = state()
    for found in global_parameters(model):
        found.parameter.main_grad.copy_(drawn(f"{found.name}{found.tp_rank}", found.parameter))
    optimizer.step()
    for name, module in global_modules(model):
        for leaf, buffer in module.named_buffers(recurse=False):
            buffer.copy_(drawn(name + leaf, buffer))
        if name.endswith(("decoder", "self_attention")):  # one in every chunk, and one that TP splits
            shard = trainer.groups.tp.rank() * name.endswith("attention")
            module.register_buffer("planted", drawn(f"{name}{shard}", torch.empty(3)))
    aux = AuxDigest(model, optimizer, state.shards)
    result = {
        "aux": aux.combine(exchange(aux.start()())),
        "digests": (before, state(), weights()),
        "missed": missed_flips(state),
        "modules": {name for name, _ in global_modules(model)},
        "read": sum(stop - start for _, start, stop in state._assigned),
    }
    if dist.get_world_size() == 1:
        result["plain"] = state_digest(whole_tensors(model[0], optimizer.optimizer))
    trainer.close()
    return result


def _megatron_cases():
    return {
        case: _megatron_case(f"{case[0]} {case[2]}") for case in CASES if case[1] == dist.get_world_size()
    }


@pytest.fixture(scope="module")
def megatron():
    runs = [run_on_ranks(_megatron_cases, ranks, env={"CUDA_VISIBLE_DEVICES": ""}) for ranks in (1, 3, 4)]
    return {case: [rank[case] for rank in ranks] for ranks in runs for case in ranks[0]}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_megatron_layout_gives_one_digest(megatron, case):
    expected = megatron[case[0], *LAYOUTS[case[0]][0]][0]["digests"]
    assert len(set(expected)) == 3
    assert {rank["digests"] for rank in megatron[case]} == {expected}


def test_aux_state_is_the_same_on_every_layout_and_differs_between_models(megatron):
    found = [
        {rank["aux"] for case in CASES if case[0] == model for rank in megatron[case]} for model in LAYOUTS
    ]
    assert [len(each) for each in found] == [1] * len(LAYOUTS)
    assert found[0] == found[1] != found[3]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_flipped_bit_in_any_shard_changes_the_digest(megatron, case):
    assert megatron[case][0]["missed"] == []


@pytest.mark.parametrize("case", [case for case in CASES if case[1] == 1], ids=str)
def test_the_state_digest_follows_its_definition(megatron, case):
    assert megatron[case][0]["digests"][1] == megatron[case][0]["plain"]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_names_are_global_and_each_element_is_read_once(megatron, case):
    ranks, expected = megatron[case], megatron[case[0], *LAYOUTS[case[0]][0]]
    assert set().union(*(rank["modules"] for rank in ranks)) == expected[0]["modules"]
    assert sum(rank["read"] for rank in ranks) == sum(rank["read"] for rank in expected)


def test_replicas_share_the_work_equally(megatron):
    read = [rank["read"] for rank in megatron["", 3, ""]]
    assert max(read) - min(read) <= 1


def _mlp(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 7), nn.Tanh(), nn.Linear(7, 2)).to(stack.device(), dtype)


def _stepped(model, optimizer=None):
    """The digests after an update whose gradients depend on names alone, and the flips that they miss."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), foreach=False)
    for shard in owned_shards(model, optimizer):
        if shard.main is not None:
            whole = drawn(shard.of.name, torch.empty(shard.main.shape)).flatten()
            shard.main.grad = grad = torch.zeros_like(shard.main)
            local = getattr(grad, "_local_tensor", grad)
            local.view(-1).copy_(whole[shard.offset : shard.offset + shard.numel])
    optimizer.step()
    state = StateDigest(model, optimizer, Exchange())
    return state(), missed_flips(state), optimizer


def _torch_cases():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

    found = {}
    *found["bare"], optimizer = _stepped(model := _mlp())
    expected = state_digest(whole_tensors(model, optimizer))
    *found["DDP"], _ = _stepped(nn.parallel.DistributedDataParallel(_mlp()))
    model = nn.parallel.DistributedDataParallel(_mlp())
    *found["ZeRO"], _ = _stepped(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW))
    stage = nn.Module()
    stage.add_module(name := "02"[dist.get_rank() % 2], _mlp().get_submodule(name))
    *found["stages"], _ = _stepped(stage)
    for name, shape in {"FSDP2": (4,), "HSDP": (2, 2)}.items():
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
        model = fully_shard(_mlp(), mesh=mesh, reshard_after_forward=False)
        with torch.no_grad():
            model(torch.ones(1, 8))
        owned_shards(model)  # must put the sharded parameters back, for the optimizer to find
        *found[name], _ = _stepped(model)
    *found["Megatron-FSDP"], _ = _stepped(_megatron_fsdp(_mlp()))

    bf16 = [
        StateDigest(each, None, Exchange())()
        for each in (_mlp(torch.bfloat16), _megatron_fsdp(_mlp(torch.bfloat16)))
    ]
    model = parallelize_module(_mlp(), init_device_mesh("cpu", (4,)), {"0": RowwiseParallel()})
    return expected, found, bf16, missed_flips(StateDigest(model, None, Exchange()))


def _megatron_fsdp(model):
    from megatron.core.distributed.fsdp.src.megatron_fsdp import fully_shard_model
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (4, 1), mesh_dim_names=("dp", "tp"))
    return fully_shard_model(
        model,
        device_mesh=mesh,
        dp_shard_dim="dp",
        tp_dim="tp",
        fsdp_unit_modules=[nn.Linear],
        device=stack.device(),
    )


@pytest.fixture(scope="module")
def plain():
    return run_on_ranks(_torch_cases, 4, env={"CUDA_VISIBLE_DEVICES": ""})[0]


@pytest.mark.parametrize("wrapper", ["bare", "DDP", "ZeRO", "stages", "FSDP2", "HSDP", "Megatron-FSDP"])
def test_every_wrapper_gives_the_digest_of_one_process(plain, wrapper):
    expected, found, _, _ = plain
    assert found[wrapper] == [expected, []]


def test_megatron_fsdp_digests_the_bf16_weights_and_not_their_masters(plain):
    assert plain[2][0] == plain[2][1]


def test_shards_of_columns_are_all_covered(plain):
    assert plain[3] == []


def _one_rank_drifts():
    model = _mlp()
    state = StateDigest(model, None, Exchange())
    before = state()
    if dist.get_rank() == 2:
        flip(model[0].weight.data, 0)
    return before, state()


def test_a_bare_module_is_read_in_full_on_every_rank():
    before, after = run_on_ranks(_one_rank_drifts, 3)[0]
    assert before != after


def test_separate_models_in_a_list_keep_distinct_names():
    names = [found.name for found in global_parameters([nn.Linear(1, 1), nn.Linear(1, 1)])]
    assert names == ["0.weight", "0.bias", "1.weight", "1.bias"]
