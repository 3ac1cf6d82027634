"""What would give other bits on a GPU, as far as a CPU can see it."""

import ast
import contextlib
import ctypes
import importlib
import inspect
import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from megatron_det.compat import probes, stack, started
from megatron_det.compat.megatron import autotune
from megatron_det.compat.patches import Patches
from megatron_det.compat.torch import compiled, cublas
from megatron_det.cpu import startup
from megatron_det.determinism import enable_deterministic_mode, save_mode
from megatron_det.invariance.hooks.threads import Threads
from megatron_det.invariance.randomness import Streams
from megatron_det.rules.environment import numerics_environment
from megatron_det.testing import run_on_ranks


def _inductors_flag_on_another_thread():
    from torch._inductor import config

    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(lambda: config.deterministic).result()
        restore = save_mode()
        enable_deterministic_mode()
        during = pool.submit(lambda: config.deterministic).result()
        restore()
        return before, during, pool.submit(lambda: config.deterministic).result()


def test_inductor_is_deterministic_on_every_thread():
    assert run_on_ranks(_inductors_flag_on_another_thread, 1) == [(False, True, False)]


def _fused_functions():
    """Each `jit_fuser` function of Megatron's fusions, and whether its source has a sum."""
    from megatron.core import fusions

    for path in Path(next(iter(fusions.__path__))).glob("*.py"):
        for node in ast.parse(path.read_bytes()).body if "cross_entropy" not in path.name else ():  # refused
            if isinstance(node, ast.FunctionDef) and "jit_fuser" in map(ast.unparse, node.decorator_list):
                sums = any(getattr(each, "attr", "") in ("sum", "mean") for each in ast.walk(node))
                yield importlib.import_module(f"megatron.core.fusions.{path.stem}"), node.name, sums


def _compiled_under_the_mode():
    """As on a GPU, where `jit_fuser` is `torch.compile`. Nothing is called, so nothing is compiled."""
    from megatron.core.transformer.moe import experts

    functions = list(_fused_functions())
    startup.restore()
    for module, name, _ in functions:
        setattr(module, name, torch.compile(inspect.unwrap(getattr(module, name))))
    if hasattr(experts, "jit_fuser"):
        experts.jit_fuser = torch.compile
    stack.gpu_in_use, autotune.pin_triton_kernels = lambda: True, lambda patches: None
    enable_deterministic_mode()
    found = {name: (sums, compiled.is_compiled(getattr(module, name))) for module, name, sums in functions}
    return found, getattr(experts, "jit_fuser", None) is torch.compile


def test_no_sum_over_an_experts_activations_is_left_to_inductor():
    ((found, experts_compile),) = run_on_ranks(_compiled_under_the_mode, 1)
    assert found["weighted_swiglu_back"] == (True, False) and found["swiglu_back"] == (False, True)
    assert not [name for name, (sums, is_compiled) in found.items() if sums and is_compiled]
    assert not experts_compile


class Stream:
    """A vector clock: the number of each stream's kernels that are sure to come before this one's next."""

    device = None

    def __init__(self):
        self.clock = {self: 0}

    def wait_stream(self, other):
        self.clock |= {stream: max(count, self.clock.get(stream, 0)) for stream, count in other.clock.items()}

    def write(self):
        self.clock[self] += 1
        return Written(self, self.clock[self])

    def sees(self, written):
        return self.clock.get(written.stream, 0) >= written.count


class Written:
    def __init__(self, stream, count):
        self.stream, self.count, self.users = stream, count, {stream}

    def record_stream(self, stream):
        self.users.add(stream)


def test_shards_that_meet_on_another_stream_are_ordered_with_the_collective():
    main, aside, own, ordered = Stream(), Stream(), threading.local(), []

    @contextlib.contextmanager
    def on(stream):
        with Patches() as patches:
            patches.set(own, "stream", stream)
            yield

    def current():
        return getattr(own, "stream", main)

    def collective(operands):
        ordered.extend(map(current().sees, operands.values()))
        return {index: [current().write()] for index in operands}

    def shared_expert(index):
        with on(aside):
            (result,) = threads.meet("gather", aside.write(), collective)
            ordered.append(aside.sees(result) and aside in result.users)

    threads = Threads(2, lambda index: contextlib.nullcontext())
    with Patches() as patches:
        fakes = {"is_available": lambda: True, "current_stream": current, "stream": on, "set_device": id}
        for name, fake in fakes.items():
            patches.set(torch.cuda, name, fake)
        threads.run(shared_expert)
    assert ordered == [True] * 4
    assert not main.sees(aside.write())


def _what_c_sees_of_the_workspace(version, chips, given, has_started):
    """In the mode and after it, and what Python sees in it."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    os.environ[cublas.VARIABLE] = given
    stack.gpu_in_use, autotune.pin_triton_kernels = lambda: True, lambda patches: None
    torch.__version__, probes.cuda_chips = type(torch.__version__)(version), lambda: chips
    started.blas_may_have_started = lambda: has_started
    restore = save_mode()
    enable_deterministic_mode()
    enable_deterministic_mode()
    during = getenv(cublas.VARIABLE.encode()), numerics_environment()[cublas.VARIABLE]
    restore()
    return *during, getenv(cublas.VARIABLE.encode())


@pytest.mark.only_in("newest")
@pytest.mark.parametrize(
    ("version", "chips", "given", "has_started", "is_hidden"),
    [
        ("2.11.0+cu130", ("sm_90", "sm_90"), ":4096:8", False, True),
        ("2.12.1", ("sm_100",), ":4096:8", False, True),
        ("2.11.0", ("sm_90", "sm_100"), ":4096:8", False, False),  # torch's own size is 8 MiB there
        ("2.12.0a0+nv", ("sm_100",), ":4096:8", False, False),
        ("2.11.0", (), ":4096:8", False, False),
        ("2.11.0", ("sm_90",), ":16:8", False, False),
        ("2.11.0", ("sm_90",), ":4096:8", True, False),
        ("2.13.0", ("sm_90",), ":4096:8", False, False),  # it parses the variable once
    ],
)
def test_torch_parses_no_workspace_that_it_would_choose_anyway(version, chips, given, has_started, is_hidden):
    (seen,) = run_on_ranks(_what_c_sees_of_the_workspace, 1, version, chips, given, has_started)
    assert seen == (None if is_hidden else given.encode(), given, given.encode())


def _seeds_inside_a_fork():
    """Of a tracker for CUDA graphs, on a GPU: the device's default generator is then the tracker's own."""
    from megatron.core import tensor_parallel

    forked, streams = torch.Generator(), Streams(7, lambda: (1, 0))
    states = {"model-parallel-rng": forked}
    tracker = types.SimpleNamespace(get_states=lambda: states, set_states=states.update)
    tensor_parallel.get_cuda_rng_tracker = lambda: tracker
    stack.gpu_in_use, torch.cuda.manual_seed = lambda: True, forked.manual_seed
    streams.seed(1, 2, 3, split=True)
    return forked.initial_seed(), torch.default_generator.initial_seed()


@pytest.mark.only_in("newest")
def test_dropout_under_sequence_parallelism_gets_the_default_seed_from_any_tracker():
    ((drawn_with, default),) = run_on_ranks(_seeds_inside_a_fork, 1)
    assert drawn_with == default
