"""`--check-replicas` compares everything that several ranks hold, along any axis."""

import pytest
import torch
import torch.distributed as dist

from megatron_det import Recorder
from megatron_det.errors import InputError, ReplicaDriftError
from megatron_det.model_state.parameters import global_modules, global_parameters
from megatron_det.testing import run_on_ranks
from tests.unit_tests.determinism.records.test_state import flip
from tests.unit_tests.determinism.trainer import runs
from tests.unit_tests.determinism.trainer.runs import OVERLAP, PP2, SHARDED, TP2

TP4, MOE = "--tensor-model-parallel-size 4", "--num-experts 2 --disable-bias-linear --sequence-parallel"
NORM, BIAS = "decoder.layers.1.input_layernorm.weight", "decoder.layers.0.mlp.linear_fc2.bias"
TIED, ROUTER = "embedding.word_embeddings.weight", "decoder.layers.0.mlp.router"


def weight(name):
    def plant(trainer):
        (found,) = (each for each in global_parameters(trainer.model) if each.name == name)
        flip(found.parameter.data, 0)

    return plant


def counter(trainer):
    inner = trainer.optimizer.optimizer
    (found,) = (each for each in global_parameters(trainer.model) if each.name == NORM)
    inner.state[found.parameter]["step"] += 1


def expert_bias(trainer):
    dict(global_modules(trainer.model))[ROUTER].expert_bias += 1


# Flags, what goes wrong, on which ranks, and what the error says. Data-parallel peers go wrong together.
CASES = {
    "norm": (TP2, weight(NORM), (1, 3), f"ranks 1, 3 and ranks 0, 2 disagree in {NORM}."),
    "norm-sharded": (f"{TP2} {SHARDED}", weight(NORM), (1, 3), f"disagree in {NORM}."),
    "bias": (TP4, weight(BIAS), (2,), f"rank 2 drifted from ranks 0, 1, 3 in {BIAS}."),
    "router": (f"{TP2} {MOE}", weight(f"{ROUTER}.weight"), (1, 3), f"disagree in {ROUTER}.weight."),
    "expert-bias": (f"{TP2} {MOE}", expert_bias, (1, 3), f"disagree in {ROUTER}.expert_bias."),
    "tied": (PP2, weight(TIED), (2, 3), f"ranks 2, 3 and ranks 0, 1 disagree in {TIED}."),
    "tied-sharded": (f"{PP2} {TP2} {SHARDED}", weight(TIED), (3,), f"rank 3 and rank 1 disagree in {TIED}"),
    "counter": ("", counter, (3,), f"rank 3 drifted from ranks 0-2 in {NORM}."),
    "late-gather": (f"{PP2} {OVERLAP} --bf16", None, (), None),
}


def _train(flags, plant, ranks, clean_steps=1):
    from megatron_det.trainer.trainer import Trainer

    trainer = Trainer(
        runs.arguments(
            f"--deterministic-collectives --num-layers 2 --global-batch-size 4 --micro-batch-size 1 {flags}"
        )
    )
    if plant is expert_bias:
        router = dict(global_modules(trainer.model))[ROUTER]
        del router.expert_bias
        router.register_buffer("expert_bias", torch.zeros(2))
    try:
        with Recorder(None, trainer.model, trainer.optimizer, check_replicas=1) as recorder:
            for step in range(clean_steps):
                recorder.step(step + 1, trainer.step())
            metrics = trainer.step()
            if dist.get_rank() in ranks:
                plant(trainer)
            recorder.step(clean_steps + 1, metrics)
    except (InputError, ReplicaDriftError) as error:
        return str(error)
    finally:
        trainer.close()


def _train_all():
    return {name: _train(*case[:3]) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def errors():
    return run_on_ranks(_train_all, 4, env={"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("name", CASES)
def test_a_drift_is_named_on_every_rank_and_a_clean_step_passes(errors, name):
    (message,) = {each[name] for each in errors}
    if finding := CASES[name][3]:
        assert "at step 2: " in message and finding in message and "hardware" in message
    else:
        assert message is None


def _train_without_the_sum_of_norms(flags):
    import importlib

    from megatron_det.compat.patches import Patches

    finalize = importlib.import_module("megatron.core.distributed.finalize_model_grads")
    with Patches() as patches:
        patches.set(finalize, "_allreduce_non_tensor_model_parallel_grads", lambda *args, **kwargs: None)
        return _train(f"{TP2} --sequence-parallel {flags}", None, ())


def _at_the_first_step():
    faults = [_train_without_the_sum_of_norms(flags) for flags in ("", SHARDED)]
    return faults, _train("", weight(NORM), (3,), clean_steps=0)


def test_weights_that_part_everywhere_at_the_first_step_point_at_a_missing_reduction():
    (faults, one_rank), *others = run_on_ranks(_at_the_first_step, 4, env={"CUDA_VISIBLE_DEVICES": ""})
    assert others == [(faults, one_rank)] * 3
    for message in faults:
        assert "at step 1: " in message and "hardware" not in message
        assert "missing reduction" in message and "tensor-parallel ranks" in message
    assert "at step 1: rank 3 drifted" in one_rank and "hardware" in one_rank
