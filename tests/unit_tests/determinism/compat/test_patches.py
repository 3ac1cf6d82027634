"""Each patch is needed, and can be undone."""

import contextlib
import importlib
import re
import subprocess
import sys
import traceback
import weakref

import pytest
import torch

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.cpu import startup
from megatron_det.testing import run_on_ranks

from ..trainer.runs import PP2, SHARDED, VPP, arguments, steps, train

on_the_cpu = pytest.mark.skipif(stack.gpu_in_use(), reason="the CPU layer is not installed on a GPU")


def _without(module, patch):
    """Prepare again, with one patch left out."""
    startup.restore()
    with Patches() as patches:
        patches.set(sys.modules[f"megatron_det.{module}"], patch, lambda patches: None)
        startup.prepare()


def _is_oldest():
    startup.prepare()
    from megatron.core import __version__

    return __version__.startswith("0.16.")


def test_undo_restores_own_inherited_and_absent_attributes():
    class Base:
        inherited = "base"

    class Derived(Base):
        own = "own"

    before = dict(vars(Derived))
    with Patches() as patches:
        for name in ("own", "inherited", "absent", "own"):
            patches.set(Derived, name, object())
    assert vars(Derived) == before


def _restore_and_look():
    startup.restore()
    from megatron.core.pipeline_parallel import p2p_communication

    return (
        type(torch.zeros).__name__,
        torch.cuda.Stream.__module__,
        hasattr(p2p_communication._batched_p2p_ops, "__wrapped__"),
    )


def test_restore_leaves_torch_and_megatron_as_they_were():
    (found,) = run_on_ranks(_restore_and_look, 1)
    assert found == (
        "builtin_function_or_method",
        "torch.cuda.streams",
        False,
    )


def _finalize_steps_as_two_models_come_and_go():
    from megatron_det.trainer.trainer import Trainer

    module = importlib.import_module("megatron.core.distributed.finalize_model_grads")
    before, found = dict(vars(module)), []
    for trainer in [Trainer(arguments("--layout-invariant")) for _ in range(2)]:
        trainer.run.close()
        found.append([name for name, value in before.items() if vars(module)[name] is not value])
    return found


def test_finalize_model_grads_is_megatrons_own_once_the_last_model_is_detached():
    (found,) = run_on_ranks(_finalize_steps_as_two_models_come_and_go, 1)
    assert found == [["_allreduce_word_embedding_grads"], []]


def _train_without(module, patch, flags):
    """The traceback. The same flags have just trained with the patch, so nothing else is the cause."""
    assert train(f"--train-iters 1 {flags}") == []
    _without(module, patch)
    try:
        return train(f"--train-iters 1 {flags}")
    except Exception:
        return traceback.format_exc()


EXPERTS = "--num-experts 2 --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall"
FAULTS = "compat.megatron.faults"


@on_the_cpu
@pytest.mark.parametrize(
    ("module", "patch", "ranks", "flags", "error"),
    [
        (
            "cpu.devices",
            "_map_devices",
            1,
            "",
            "Cannot access accelerator|not compiled with CUDA|NVIDIA driver",
        ),
        ("cpu.devices", "_map_random_state", 1, "", "torch/cuda/random.py"),
        ("cpu.devices", "_stand_in_for_streams", 2, PP2, r"in (synchronize|current_stream)\n|Stream"),
        ("cpu.devices", "_answer_device_queries", 1, "", r"in current_device\n"),
        ("cpu.megatron_core", "_split_sizes_as_arrays", 2, EXPERTS, "incompatible function arguments"),
        (FAULTS, "_skip_lone_reduction", 1, "--num-experts 2", "is a view and is being modified inplace"),
        (FAULTS, "_bind_router_gemm", 1, "--num-experts 2", "name 'te_general_gemm' is not defined"),
        (FAULTS, "_pass_gloo_groups", 1, SHARDED, "Gloo process groups are not supported"),
    ],
)
def test_training_fails_without(module, patch, ranks, flags, error):
    if patch in ("_bind_router_gemm", "_pass_gloo_groups") and not _is_oldest():
        pytest.skip("only megatron-core 0.16 has this fault")
    for outcome in run_on_ranks(_train_without, ranks, module, patch, flags):
        assert re.search(error, outcome or "it trained")


def _masks_ignore_the_order():
    from megatron.core.datasets.gpt_dataset import GPTDataset

    from megatron_det.trainer.data import Samples

    def masks(get_sample, order):
        dataset = Samples(arguments("--mock-data"))._epoch(0)
        dataset._pad_token_id = int(dataset._query_document_sample_shuffle_indices(0)[0][3])
        return {index: get_sample(dataset, index)["loss_mask"].tolist() for index in order}

    forms = GPTDataset.__getitem__, GPTDataset.__getitem__.__wrapped__
    return [masks(form, (0, 1)) == masks(form, (1, 0)) for form in forms]


def test_a_loss_mask_depends_on_the_first_sample_without_its_patch():
    assert run_on_ranks(_masks_ignore_the_order, 1) == [[True, not _is_oldest()]]


def _unpermute(form, probs_dtype, hooks):
    """Whether what was added outlives the forward pass, and the bytes of the result and the gradient."""
    generator, routes = torch.Generator().manual_seed(0), torch.ones(3, 2, dtype=torch.bool)
    leaf = torch.randn(6, 4, generator=generator).bfloat16().requires_grad_()
    probs = probs_dtype and torch.rand(3, 2, generator=generator).to(probs_dtype)
    added, index_add = [], torch.Tensor.index_add_
    with Patches() as patches, hooks():
        patches.set(
            torch.Tensor,
            "index_add_",
            lambda *args: added.append(weakref.ref(args[-1].untyped_storage())) or index_add(*args),
        )
        tokens = form(leaf + 1, torch.arange(6) % 3, (3, 4), probs=probs, routing_map=routes)
    is_kept = added[0]() is not None
    tokens.backward(torch.randn(3, 4, generator=generator).bfloat16())
    return is_kept, [each.view(torch.uint8).tolist() for each in (tokens.detach(), leaf.grad)]


def _unpermute_with_and_without_its_patch():
    startup.prepare()
    from megatron.core.transformer.moe.token_dispatcher import unpermute

    torch.use_deterministic_algorithms(True)
    return [
        [_unpermute(form, *case) for form in (unpermute, unpermute.__wrapped__)]
        for case in [
            (None, contextlib.nullcontext),
            (torch.float32, contextlib.nullcontext),
            (None, torch.autograd.graph.save_on_cpu),
        ]
    ]


def test_unpermute_frees_the_experts_output_and_keeps_its_bits():
    ((*plain, with_hooks),) = run_on_ranks(_unpermute_with_and_without_its_patch, 1)
    for (is_kept, bits), upstream in plain:
        assert not is_kept
        assert upstream == (True, bits)
    assert with_hooks[0] == with_hooks[1]


def _resume_with_a_shared_step(folder):
    flags = f"--deterministic-mode {SHARDED} --train-iters 3"
    train(f"{flags} --run-dir {folder}/straight")
    train(f"{flags} --save {folder}/saves --exit-interval 1")
    train(f"{flags} --load {folder}/saves --run-dir {folder}/patched")
    from megatron.core.optimizer import DistributedOptimizer

    DistributedOptimizer.load_state_dict = DistributedOptimizer.load_state_dict.__wrapped__
    train(f"{flags} --load {folder}/saves --run-dir {folder}/upstream")


@on_the_cpu
def test_torch_adam_resumes_wrongly_without_its_patch(tmp_path):
    run_on_ranks(_resume_with_a_shared_step, 1, tmp_path)
    assert steps(tmp_path / "straight")[1:] == steps(tmp_path / "patched") != steps(tmp_path / "upstream")


def _resume_from_megatrons_default_format(folder):
    from megatron.core import dist_checkpointing

    from megatron_det.trainer.trainer import Trainer

    def state(trainer, is_loading):
        metadata = {"distrib_optim_sharding_type": "dp_reshardable", "dp_cp_group": trainer.groups.dp_cp}
        return {"optimizer": trainer.optimizer.sharded_state_dict({}, is_loading, metadata=metadata)}

    saving = Trainer(arguments(SHARDED))
    saving.step()
    dist_checkpointing.save(state(saving, False), str(folder))
    loading = Trainer(arguments(SHARDED))
    loading.optimizer.load_state_dict(dist_checkpointing.load(state(loading, True), str(folder))["optimizer"])
    return {int(each["step"]) for each in loading.optimizer.optimizer.state.values()}


@on_the_cpu
def test_torch_adam_keeps_its_step_count_in_megatrons_default_format(tmp_path):
    assert run_on_ranks(_resume_from_megatrons_default_format, 1, tmp_path) == [{1}]


def _grad_norms_with_batched_sends():
    from megatron_det.trainer.trainer import Trainer

    def norm(batched):
        trainer = Trainer(arguments(f"{VPP} --global-batch-size 8"))
        trainer.config.batch_p2p_comm, trainer.config.overlap_p2p_comm = batched, not batched
        value = trainer.step()["grad-norm"]
        trainer.close()
        return value

    overlapped, patched = norm(False), norm(True)
    _without("compat.megatron.faults", "_pair_batched_sends")
    return overlapped, patched, norm(True)


@on_the_cpu
def test_two_interleaved_stages_pair_their_batched_messages():
    overlapped, patched, upstream = run_on_ranks(_grad_norms_with_batched_sends, 2)[0]
    assert patched == overlapped
    assert (upstream != overlapped) == _is_oldest()


def _fsdp_adapter_has_a_class():
    from megatron.core.distributed.fsdp import mcore_fsdp_adapter as adapter

    patched = isinstance(adapter.TELinear, type)
    _without("compat.megatron.faults", "_name_a_class_for_fsdp")
    return patched, isinstance(adapter.TELinear, type)


@on_the_cpu
def test_the_fsdp_adapter_can_test_for_transformer_engines_linear_layer():
    if not _is_oldest():
        pytest.skip("only megatron-core 0.16 has this fault")
    assert run_on_ranks(_fsdp_adapter_has_a_class, 1) == [(True, False)]


def test_the_fsdp2_wrapper_takes_force_all_reduce():
    if not _is_oldest():
        pytest.skip("only megatron-core 0.16 has this fault")
    from megatron.core.distributed import TorchFullyShardedDataParallel as Wrapper

    Wrapper.finish_grad_sync(None, force_all_reduce=False)
    with pytest.raises(TypeError):
        Wrapper.__base__.finish_grad_sync(None, force_all_reduce=False)


@on_the_cpu
@pytest.mark.parametrize(("caller", "draws"), [("megatron.training.datasets", False), ("another", True)])
def test_megatrons_data_loaders_leave_the_dropout_stream_alone(caller, draws):
    startup.prepare()
    loader = eval("torch.utils.data.DataLoader([1])", {"torch": torch, "__name__": caller})
    before = torch.get_rng_state()
    iter(loader)
    assert torch.equal(torch.get_rng_state(), before) != draws


LATE = """
from megatron.core.fusions import fused_bias_gelu as gelu
from megatron.core import tensor_parallel
import torch
assert hasattr(gelu.bias_gelu, "_torchdynamo_orig_callable")
from megatron_det import ProcessGroupCollection
assert not hasattr(gelu.bias_gelu, "_torchdynamo_orig_callable")
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
ProcessGroupCollection.from_layout()
tensor_parallel.model_parallel_cuda_manual_seed(5)
with tensor_parallel.get_cuda_rng_tracker().fork():
    assert torch.initial_seed() != 5
assert torch.initial_seed() == 5
"""


@on_the_cpu
def test_the_cpu_layer_works_when_megatron_was_imported_first():
    done = subprocess.run([sys.executable, "-c", LATE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.gpu
def test_the_cpu_layer_is_absent_on_a_gpu():
    startup.prepare()
    assert torch.zeros(1, device="cuda").is_cuda
