"""Tracing any nn.Module."""

import copy
import pickle
import random
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from megatron_det import Recorder
from megatron_det.errors import InputError
from megatron_det.testing import run_on_ranks
from megatron_det.trace.log import EventLog
from tests.unit_tests.determinism.trace import faults, plain
from tests.unit_tests.determinism.trace.faults import compare, find, on_call, where
from tests.unit_tests.determinism.trainer.runs import steps


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    plain.train(folder := tmp_path_factory.mktemp("clean"))
    return folder


def hook(name, function, call=0):
    return lambda model, _: find(model, name).register_forward_hook(on_call(call, function))


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_tracing_changes_no_bit_and_a_rerun_has_the_same_trace(tmp_path, clean, reentrant):
    plain.train(tmp_path / "traced", reentrant=reentrant)
    plain.train(tmp_path / "again", reentrant=reentrant)
    plain.train(tmp_path / "untraced", reentrant=reentrant, trace=False)
    assert steps(tmp_path / "traced") == steps(tmp_path / "untraced")
    comparison = compare(tmp_path / "traced", tmp_path / "again")
    assert comparison.identical and comparison.trace.steps == [1, 2, 3]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_is_not_a_difference(tmp_path, clean, reentrant):
    plain.train(tmp_path, reentrant=reentrant)
    assert compare(clean, tmp_path).identical


def _graph(node):
    return node and (node.name(), [_graph(child) for child, _ in node.next_functions])


def test_tracing_adds_no_autograd_node_and_leaves_nothing_behind(tmp_path):
    model, x = plain.Net(), torch.ones(3, 4)
    expected = _graph(model(x)["prediction"].grad_fn)
    with Recorder(tmp_path, model, trace=True) as recorder:
        assert _graph(model(x)["prediction"].grad_fn) == expected
        for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            clone(x)["prediction"].sum().backward()
            assert clone.head.weight.grad is not None and model.head.weight.grad is None
        recorder.step(1)
    assert not model(x)["prediction"]._backward_hooks
    assert all(module._compiled_call_impl is None for module in model.modules())


def test_a_compiled_function_that_calls_a_module_is_not_broken_or_compiled_again(tmp_path):
    graphs, model = [], plain.Block()
    compiled = torch.compile(
        lambda x: model.left(x).sin(), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    model.forward = lambda x: model.right(compiled(x))
    expected = model(torch.ones(2, 8))
    with Recorder(tmp_path, model, trace=True) as recorder:
        assert torch.equal(model(torch.ones(2, 8)), expected)
        recorder.step(1)
    assert len(graphs) == 1


class _Interrupted(nn.Sequential):
    def forward(self, x):
        for layer in self:
            torch._dynamo.graph_break()
            x = layer(x).sin()
        return x


def test_a_compiled_model_keeps_its_graphs_and_is_traced_as_a_whole(tmp_path):
    def graphs_of(name, x, trace):
        graphs = []
        torch.compiler.reset()
        torch.manual_seed(0)
        model = torch.compile(
            _Interrupted(plain.Block(), plain.Block()), backend=lambda g, _: graphs.append(g.code) or g
        )
        with Recorder(tmp_path / name, model, trace=trace) as recorder:
            model(x).sum().backward()
            recorder.step(1)
        return graphs

    assert graphs_of("a", torch.ones(2, 8), True) == graphs_of("untraced", torch.ones(2, 8), False) != []
    graphs_of("b", torch.zeros(2, 8), True)
    assert where(compare(tmp_path / "a", tmp_path / "b").origin) == (1, 0, "", "data", "data")


LEAVES = ["stem", "norm", "blocks.0.left", "blocks.1.right", "blocks.1.dropout", "head"]


@settings(max_examples=12)
@given(st.sampled_from([*LEAVES, "blocks.0"]), st.integers(1, 3), st.integers(0, 1), st.booleans())
def test_any_flipped_bit_is_traced_to_its_module(tmp_path_factory, clean, name, step, microbatch, backward):
    fault = faults.flip_output_gradient if backward else faults.flip_output
    plain.train(folder := tmp_path_factory.mktemp("fault"), hook(name, fault, microbatch), at=step)
    origin = compare(clean, folder).origin
    assert (*where(origin)[:4], origin.microbatch) == (
        step,
        0,
        name,
        "backward" if backward else "forward",
        microbatch,
    )


@given(
    st.sampled_from([torch.uint8, torch.bfloat16, torch.float32]), st.integers(2**17, 2**17 + 9000), st.data()
)
def test_a_large_tensors_digest_changes_with_any_bit_any_two_signs_and_the_order(dtype, count, data):
    size, log = dtype.itemsize, EventLog()
    raw = torch.randint(
        256, (count * size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(count)
    )
    one, two = raw.clone(), raw.clone()
    one[-data.draw(st.integers(1, len(raw)))] ^= 1 << data.draw(st.integers(0, 7))
    two[
        [8 * word + 7 for word in data.draw(st.sets(st.integers(0, count // 8 - 1), min_size=2, max_size=2))]
    ] ^= 128
    for each in (raw, raw.clone(), one, two, raw.roll(8)):
        log.add(0, 0, log.digest(each.view(dtype)))
    digests = log.drain()["digest"].tolist()
    assert digests[0] == digests[1] and len(set(digests)) == 4


def test_without_xxhash_a_trace_says_what_to_install_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "xxhash", None)
    with pytest.raises(InputError, match="pip install xxhash"):
        plain.train(tmp_path, trace=True)
    assert not list(tmp_path.rglob("*.bin"))


def _module_backward_hook(model, _):
    model.head.register_full_backward_hook(lambda module, inputs, outputs: (faults.flipped(inputs[0]),))


def _pre_hook(model, _):
    model.blocks[1].register_forward_pre_hook(lambda module, args: faults.flip_(args[0]))


def _own_generator(model, _):
    model.blocks[1].dropout.forward = lambda x: x * torch.rand(x.shape, generator=torch.Generator())


def _python_noise(model, _):
    random.seed()
    model.head.register_forward_hook(lambda module, args, output: output + random.random())


@pytest.mark.parametrize(
    ("plant", "expected"),
    [
        (hook("blocks.1.relu", faults.flip_output, 1), ("blocks.1.relu", "forward", "kernel")),
        (hook("blocks.1", faults.flip_in_a_backward_kernel), ("blocks.1", "backward", "kernel")),
        (_module_backward_hook, ("head", "backward", "kernel")),
        (_pre_hook, ("blocks.1", "forward", "kernel")),
        (lambda *_: torch.rand(1), ("blocks.0.dropout", "forward", "random")),
        (_own_generator, ("blocks.1.dropout", "forward", "random")),
        (_python_noise, ("head", "forward", "random")),
        (lambda _, batch: batch.copy_(batch.flip(0)), ("", "data", "data")),
        (lambda _, batch: batch[..., 4].neg_(), ("", "backward", "untraced")),
        (lambda model, _: faults.flip_(model.head.bias), ("head", "weights", "weights")),
        (lambda model, _: faults.flip_(model.norm.running_var), ("norm", "weights", "weights")),
        (lambda model, _: setattr(model, "detour", True), ("blocks.0.relu", "forward", "control-flow")),
    ],
)
def test_each_kind_of_cause_is_told_apart(tmp_path, clean, plant, expected):
    plain.train(tmp_path, plant)
    for pair in ((clean, tmp_path), (tmp_path, clean)):
        origin = compare(*pair).origin
        assert where(origin) == (2, 0, *expected), str(origin)


def test_another_seed_is_different_initial_weights(tmp_path, clean):
    plain.train(tmp_path, seed=1)
    assert where(compare(clean, tmp_path).origin) == (1, 0, "stem", "weights", "weights")


def test_evaluation_and_unused_random_state_are_no_difference(tmp_path, clean):
    def evaluate(model, batch):
        random.seed()
        with torch.no_grad():
            model.eval()(batch[0, :, :4])
        model.train()

    plain.train(tmp_path, evaluate)
    assert compare(clean, tmp_path).identical


def test_a_trace_that_begins_after_the_difference_says_so(tmp_path, clean):
    plain.train(tmp_path, lambda *_: torch.rand(1), at=1, trace_steps=range(3, 9))
    comparison = compare(clean, tmp_path)
    assert (comparison.trace.steps, comparison.origin.cause) == ([3], "weights")
    assert "Rerun both with --trace-steps 1" in str(comparison)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trace_ranks": [1]}, "this run has ranks 0 to 0"),
        ({"trace_steps": (1, 2)}, "as in range"),
        ({"check_replicas": 1}, "nothing to compare"),
    ],
)
def test_options_that_cannot_work_are_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        plain.train(tmp_path, **options)


def _hand_made_pipeline(folder):
    """Data flows from rank 1 to rank 0, on a native group."""
    for name in ("clean", "faulty"):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.ones(2, 4)
        if name == "faulty" and dist.get_rank() == 1:
            model[1].register_forward_hook(faults.flip_output)
        with Recorder(folder / name, model, trace=True) as recorder:
            if dist.get_rank() == 1:
                dist.send(model(x).detach(), 0)
            else:
                dist.recv(x, 1)
                model(x)
            recorder.step(1)


def test_a_difference_is_followed_back_through_any_send(tmp_path):
    run_on_ranks(_hand_made_pipeline, 2, tmp_path)
    assert where(compare(tmp_path / "clean", tmp_path / "faulty").origin) == (1, 1, "1", "forward", "kernel")


@pytest.mark.gpu
def test_on_a_gpu_the_passes_never_wait_and_a_fault_is_found(tmp_path):
    plain.train(tmp_path / "untraced", device="cuda", trace=False)
    plain.train(tmp_path / "clean", device="cuda")
    plain.train(tmp_path / "faulty", hook("blocks.0.left", faults.flip_output_gradient), device="cuda")
    plain.train(tmp_path / "random", lambda *_: torch.rand(1, device="cuda"), device="cuda")
    assert steps(tmp_path / "clean") == steps(tmp_path / "untraced")
    origins = [where(compare(tmp_path / "clean", tmp_path / name).origin) for name in ("faulty", "random")]
    assert origins == [
        (2, 0, "blocks.0.left", "backward", "kernel"),
        (2, 0, "blocks.0.dropout", "forward", "random"),
    ]

    model, x = plain.Net().cuda(), torch.ones(16, 4, device="cuda")
    with Recorder(tmp_path / "waits", model, trace=True) as recorder:
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(x)["prediction"].sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        recorder.step(1)
