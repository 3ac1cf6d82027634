"""The Python on the released pages still runs. The tests supply what a page leaves to its reader."""

import argparse
import functools
import inspect
import os
import re
import runpy
import sys

import pytest
import torch
import torch.distributed as dist

import megatron_det
from megatron_det import testing

from . import pages

# What stands for each `...` of a page, and for NCCL, which needs a GPU.
FILLED_IN = {
    'nccl")': 'gloo")',
    "...  # pass pg_collection=pgs": "model, optimizer = wrap([gpt(pgs)], pgs)  #",
    "        ...\n        recorder": "        loss, grad_norm = train(model, optimizer, pgs)\n        recorder",
    "...  # initialise torch.distributed": "config, ddp_config, optimizer_config = configs()  #",
    "chunks = ...": "chunks = [gpt(pgs.deterministic)]",
    "model, optimizer = ...": "model, optimizer = wrap(chunks, pgs.deterministic)",
    "    ...                               # zero_grad": "    zero_grad(model, optimizer)  #",
    "forward_step_func=..., data_iterator=..., ...": "**schedule_arguments(model, pgs.deterministic)",
    "GPTModel(..., pg_collection=": "gpt(",
}
# With a part of their text: the examples that start their own ranks, and those that need four.
WITHOUT_A_GROUP = ("init_process_group", "megatron_det.attach()", "add_determinism_args", "replay_capture")
ON_FOUR = "tp=2, pp=2"


def configs(pgs=None):
    from megatron.core import distributed, optimizer, transformer

    config = transformer.TransformerConfig(
        num_layers=2,
        hidden_size=8,
        num_attention_heads=2,
        tensor_model_parallel_size=pgs.tp.size() if pgs else 1,
        pipeline_model_parallel_size=pgs.pp.size() if pgs else 1,
        pipeline_dtype=torch.float32,
        deterministic_mode=True,
        finalize_model_grads_func=distributed.finalize_model_grads,
    )
    return config, distributed.DistributedDataParallelConfig(), optimizer.OptimizerConfig(lr=1e-2)


def gpt(pgs):
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    tensor_parallel.model_parallel_cuda_manual_seed(1234)
    ends = {"pre_process": pgs.pp.rank() == 0, "post_process": pgs.pp.rank() == pgs.pp.size() - 1}
    return GPTModel(
        configs(pgs)[0], gpt_layer_specs.get_gpt_layer_local_spec(), 16, 4, pg_collection=pgs, **ends
    )


def wrap(chunks, pgs):
    from megatron.core import distributed, optimizer

    _, ddp, adam = configs()
    model = [
        distributed.DistributedDataParallel(each.config, ddp, each, pg_collection=pgs) for each in chunks
    ]
    return model, optimizer.get_megatron_optimizer(
        adam, model, pg_collection=pgs, use_gloo_process_groups=False
    )


def schedule_arguments(model, pgs):
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    def forward_step(_, chunk):
        tokens = torch.arange(4)[None]
        losses = chunk(tokens, tokens, None, labels=tokens + 1)
        return losses, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach()})

    sizes = {"seq_length": 4, "micro_batch_size": 1}
    groups = {"p2p_communicator": P2PCommunicator(pgs.pp, model[0].config), "pg_collection": pgs}
    return {"forward_step_func": forward_step, "data_iterator": None, "model": model, **sizes, **groups}


def schedule(**arguments):
    from megatron.core.pipeline_parallel import get_forward_backward_func

    return get_forward_backward_func(arguments["pg_collection"].pp.size(), None)(**arguments)


def zero_grad(model, optimizer):
    model[0].zero_grad_buffer()
    optimizer.zero_grad()


def train(model, optimizer, pgs):
    zero_grad(model, optimizer)
    reports = schedule(num_microbatches=2, **schedule_arguments(model, pgs))
    return reports[0]["lm loss"] if reports else None, optimizer.step()[1]


def _names(text):
    """What the page takes for defined."""
    from megatron_det.kernels.entry import Family

    torch.manual_seed(0)
    layer, x = torch.nn.Linear(8, 8), torch.ones(1, 8, 8)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)

    def train_step():
        (loss := layer(x).sum()).backward()
        dist.all_reduce(layer.weight.grad)
        optimizer.step()
        return loss.detach()

    names = {
        **globals(),
        "F": torch.nn.functional,
        "steps": 2,
        "global_count": 2,
        "run_dir": "run",
        "rank": 0,
    }
    names |= {name: getattr(megatron_det, name) for name in ("ProcessGroupCollection", "halo_exchange")}
    names |= {"model": layer, "layer": layer, "optimizer": optimizer, "train_step": train_step, "x": x}
    names |= {"tensor": x, "group": dist.group.WORLD, "width": 1, "dim": -1, "weight": torch.ones(1, 8, 4)}
    names |= {"args": argparse.Namespace(), "FAMILY": Family("own", ""), "T": 4, "H": 8}
    if "LayoutInvariance" in text:
        names["pgs"] = megatron_det.ProcessGroupCollection.from_layout(deterministic=True)
    if "replay_capture" in text:
        names["module"] = layer
        with megatron_det.Recorder("a", layer, optimizer, capture="2:") as recorder:
            for step in (1, 2):
                layer(x).sum().backward()
                optimizer.step()
                recorder.step(step, {})
    return names


def _run(text, folder):
    os.chdir(folder)
    sys.argv = ["example.py"]
    names = _names(text)
    exec(functools.reduce(lambda code, pair: code.replace(*pair), FILLED_IN.items(), text), names)
    for test in re.findall(r"^def (test_\w+)", text, re.M):
        names[test]()


def _name(example):
    return example.name + " (parsed only: needs Megatron-Bridge)" * ("BridgeCallback" in example.text)


@pytest.mark.parametrize("example", pages.examples("python"), ids=_name)
def test_python(example, tmp_path):
    text = example.text
    if text.startswith("assert_replays(function"):  # a signature, and no call
        shown = {}
        exec(f"def {text.strip()}: pass", shown)
        parameters = inspect.signature(testing.assert_replays).parameters
        for name, parameter in inspect.signature(shown["assert_replays"]).parameters.items():
            assert (parameters[name].kind, parameters[name].default) == (parameter.kind, parameter.default)
    elif "BridgeCallback" in text:
        compile(text, example.page, "exec")
        assert "BridgeCallback" in megatron_det._HOMES  # resolving it imports Megatron-Bridge
    else:
        alone = any(part in text for part in WITHOUT_A_GROUP)
        ranks = 4 if ON_FOUR in text else 3 if "mark.ranks(3" in text else 1 if alone else 2
        testing.run_on_ranks(_run, ranks, text, tmp_path, backend=None if alone else "det_gloo")


def _run_a_program(path, *argv):
    sys.argv = [path, *argv]
    _run_a_program.globals = runpy.run_path(path, run_name="__main__")  # freeing torch's DDP can deadlock


@pytest.mark.parametrize("program", ["custom_trainer.py", "plain_ddp.py"])
def test_the_released_programs(program, tmp_path):
    testing.run_on_ranks(
        _run_a_program, 2, str(pages.DATA / "34ea235/examples" / program), str(tmp_path), backend=None
    )
    assert (tmp_path / "steps.jsonl").read_text()
