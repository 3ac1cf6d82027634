"""Settings under which Megatron alone trains or logs something else than one plain rank, or loses it at a resume."""

import functools

import pytest
import torch

from megatron_det.checkpoints import scales
from megatron_det.compat import stack
from megatron_det.cpu import startup
from megatron_det.testing import run_on_ranks

from ..trainer.runs import steps
from .recipes import EP, EXPERTS, FP8, FSDP, LLAMA, SHARDED, launch

PLAIN = "--no-gradient-accumulation-fusion"
TIED = "--position-embedding-type rope"
MTP = f"{TIED} --mtp-num-layers 2"
UNTIED = "--untie-embeddings-and-output-weights"
AWARE = f"{SHARDED} --use-precision-aware-optimizer"
# Steps 1 and 2 overflow, and step 4 does not.
OVERFLOWING = "--fp16 --initial-loss-scale 1048576 --hysteresis 1"
AWARE_IN_FP16 = f"{OVERFLOWING} {AWARE} --accumulate-allreduce-grads-in-fp32"
TRUSTED = {"NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"}


@pytest.fixture
def run(device, tmp_path):
    def run(name, ranks, flags, **options):
        flags = f"--deterministic-collectives --global-batch-size 4 --run-dir {tmp_path / name} {flags}"
        said, _ = launch(ranks, flags, env=TRUSTED, **options)
        assert not [text for text in said if "verified" not in text and "NVTE_ALLOW" not in text]
        return steps(tmp_path / name)

    return run


@pytest.mark.parametrize(
    ("model", "ranks", "layout"),
    [
        (MTP, 2, "--pipeline-model-parallel-size 2"),
        (UNTIED, 1, FSDP),
        (UNTIED, 2, f"{FSDP} --data-parallel-sharding-strategy optim"),
        (TIED, 2, FSDP),
        (f"{MTP} {UNTIED} --mtp-use-repeated-layer", 2, FSDP),
    ],
    ids=["mtp-pp2", "fsdp-alone", "fsdp-optim", "fsdp-tied", "fsdp-mtp"],
)
def test_fused_accumulation_keeps_every_gradient(run, tmp_path, model, ranks, layout):
    start = "--train-iters 1"
    if "pipeline" in layout:  # whose first weights are not those of one rank
        run("first", 1, f"{model} {start} --save {tmp_path}/saves --save-interval 1")
        start += f" --load {tmp_path}/saves --finetune"
    (plain,) = run("plain", 1, f"{model} {start} {PLAIN}")
    (fused,) = run("fused", ranks, f"{model} {start} {layout} {SHARDED}")
    assert fused["lm loss"] == pytest.approx(plain["lm loss"], rel=1e-6)
    for name in ("grad-norm", "params-norm"):
        assert fused[name] == pytest.approx(plain[name], rel=1e-5)


def test_params_norm_counts_each_main_weight_once(run):
    model = f"{LLAMA} --train-iters 2"
    expected = [line["params-norm"] for line in run("plain", 1, model)]
    others = {
        "remainders": AWARE,
        "fp16": f"{AWARE} --main-params-dtype fp16",
        "offloaded": f"{AWARE} --optimizer-cpu-offload --optimizer-offload-fraction 0.5",
        "instances": f"{SHARDED} --num-distributed-optimizer-instances 2",
    }
    for name, flags in others.items():
        found = [line["params-norm"] for line in run(name, 2, f"{model} {flags}")]
        assert found == pytest.approx(expected, rel=1e-4 if name == "fp16" else 1e-5), name


def test_fp8_weights_are_gathered_whole_on_native_collectives(device, tmp_path):
    found = []
    for name, flags in (("plain", ""), ("gathered", f"--fp8-param-gather {SHARDED}")):
        launch(
            1, f"--deterministic-mode {FP8} tensorwise --train-iters 2 --run-dir {tmp_path / name} {flags}"
        )
        found.append(steps(tmp_path / name)[1]["grad-norm"])
    assert found[1] == pytest.approx(found[0], rel=1e-3)


def _reload_moments_in_fp8():
    """About one scale in a hundred comes back otherwise. Returns how many moments differ, before and after."""
    from transformer_engine.pytorch.optimizers import FusedAdam

    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(8, device=stack.device()) for _ in range(400))
    saver, loader = (
        FusedAdam(model.parameters(), exp_avg_dtype=torch.uint8, exp_avg_sq_dtype=torch.uint8)
        for _ in range(2)
    )
    for parameter in model:
        parameter.grad = torch.randn_like(parameter)
    saver.step()
    loader.load_state_dict(saver.state_dict())

    def differing():
        pairs = ((saver.state[p][name], loader.state[p][name]) for p in model for name in saver.state[p])
        return sum(not torch.equal(a.dequantize(), b.dequantize()) for a, b in pairs)

    before = differing()
    scales.restore(model, loader, scales.find(model, saver))
    return before, differing()


def test_moments_in_fp8_come_back_only_with_their_scales(device):
    ((before, after),) = run_on_ranks(_reload_moments_in_fp8, 1)
    assert before > 0 == after


def scale_each_replica(model):
    model[0].config.tp_only_amax_red = True


def as_before_0_21():
    """Megatron's own load does not go back to the main weights, and loses scales as it does with MXFP8."""
    from megatron.core.models.gpt import GPTModel
    from megatron.core.optimizer import optimizer
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    startup.restore()
    name = "quantize_and_sync_model_params_from_main_params"
    for kind in (DistributedOptimizer, optimizer.ChainedOptimizer, optimizer.MegatronOptimizer):
        delattr(kind, name)
    startup.prepare()
    setattr(optimizer.MegatronOptimizer, name, lambda self: None)

    def load_lossily(self, *args, **kwargs):
        result = torch.nn.Module.load_state_dict(self, *args, **kwargs)
        self.decoder.layers[0].mlp.linear_fc1.weight._scale_inv.mul_(2)
        return result

    GPTModel.load_state_dict = load_lossily


def as_before_engine_2_19():
    """FusedAdam skips an empty group before it counts the step."""
    from megatron.core.optimizer import Adam

    startup.restore()
    step = Adam.step

    @functools.wraps(step)
    def skipping(self):
        step(self)
        for group in self.param_groups:
            if not group["params"]:
                del group["step"]

    Adam.step = skipping
    startup.prepare()


def without_counting_zeros():
    """The example script asks for the count, and 0.21 cannot make it for an optimizer with no parameters."""
    from megatron.core.optimizer.optimizer import ChainedOptimizer

    ChainedOptimizer.count_zeros = lambda self: 0


RESUMES = {
    "a stage without experts": (
        4,
        f"{LLAMA} {EXPERTS} {EP} --moe-layer-freq [0,1] --pipeline-model-parallel-size 2",
        {"before": without_counting_zeros},
    ),
    "no update yet": (1, OVERFLOWING, {}),
    "no update yet, sharded": (2, AWARE_IN_FP16, {}),
    "no update yet, offloaded": (2, f"{AWARE_IN_FP16} --optimizer-cpu-offload", {}),
    "offloaded": (2, f"{LLAMA} {AWARE} --optimizer-cpu-offload --optimizer-offload-fraction 0.5", {}),
    "moments in FP8": (2, f"{LLAMA} {AWARE} --exp-avg-dtype fp8 --exp-avg-sq-dtype fp8", {}),
    "scales for each replica": (2, f"{FP8} delayed", {"plant": scale_each_replica}),
    "quantised weights": (2, f"{FP8} tensorwise --fp8-param-gather {SHARDED}", {"before": as_before_0_21}),
    # Only the last stage has norms, which are a group for want of weight decay.
    "an empty group": (
        2,
        f"{LLAMA} --pipeline-model-parallel-size 2 --pipeline-model-parallel-layout E|ttL",
        {"before": as_before_engine_2_19},
    ),
}


@pytest.mark.parametrize("name", RESUMES)
def test_a_resume_is_exact(run, tmp_path, name):
    ranks, flags, options = RESUMES[name]
    straight = run("straight", ranks, flags, **options)
    run("resumed", ranks, f"{flags} --save {tmp_path}/saves --save-interval 2 --exit-interval 2", **options)
    assert run("resumed", ranks, f"{flags} --load {tmp_path}/saves", **options) == straight
    states = [line["state"] for line in straight]
    assert (states[0] == states[1]) == name.startswith("no update") and states[1] != states[3]
