"""Building this rank's part of each model from Megatron's own layers."""

import dataclasses
import functools
import importlib
import inspect
import sys

import torch

from megatron_det.compat import stack
from megatron_det.compat.patches import Patches
from megatron_det.cpu import startup

startup.prepare()

from megatron.core import tensor_parallel  # noqa: E402
from megatron.core.models.gpt import GPTModel, gpt_layer_specs  # noqa: E402
from megatron.core.transformer import MegatronModule, ModuleSpec, TransformerConfig  # noqa: E402
from megatron.core.transformer.enums import ModelType  # noqa: E402
from megatron.core.transformer.transformer_block import TransformerBlock  # noqa: E402

VOCABULARY = 128


def configure(model, layout, layers):
    fields = {
        "num_layers": layers,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "ffn_hidden_size": 64,
        "init_method_std": 0.1,
        "deterministic_mode": True,
        "transformer_impl": "transformer_engine" if model.uses_engine else "local",
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
        "pipeline_dtype": model.config.get("params_dtype", torch.float32),
    }
    if "G" in model.kind and hasattr(TransformerConfig, "gdn_kernel_backend"):
        fields["gdn_kernel_backend"] = "torch"
    return TransformerConfig(**fields | model.config | layout.config)


def forget_router_losses():
    """Megatron logs them in a global, which keeps the number of layers of the first model."""
    try:
        from megatron.core.transformer.moe.moe_logging import destroy_moe_metrics_tracker
    except ImportError:
        from megatron.core.transformer.moe.moe_utils import get_moe_layer_wise_logging_tracker

        get_moe_layer_wise_logging_tracker().clear()
    else:
        destroy_moe_metrics_tracker()


def sequence_length(model):
    # Gated-delta-net carries its state over chunks of 64.
    return 128 if model.packages else 72 if "G" in model.kind else 8


def build(model, config, groups):
    """One module for each virtual stage. Each maps tokens and labels to a loss for each token."""
    vpp, chunks = config.virtual_pipeline_model_parallel_size, []
    for virtual in range(vpp or 1):
        stage = virtual * groups.pp.size() + groups.pp.rank()
        place = {
            "pre_process": stage == 0,
            "post_process": stage == groups.pp.size() * (vpp or 1) - 1,
            "pg_collection": groups,
        }
        sizes = {"vocab_size": VOCABULARY, "max_sequence_length": sequence_length(model)}
        if model.kind in ("gpt", "block"):
            place["vp_stage"] = virtual if vpp else None
            spec = gpt_layer_specs.get_gpt_decoder_block_spec(
                config,
                model.uses_engine,
                normalization=config.normalization,
                vp_stage=place["vp_stage"],
                pp_rank=groups.pp.rank(),
            )
            kind = functools.partial(GPTModel, **sizes, **model.options) if model.kind == "gpt" else Block
            chunks.append(kind(config, spec, **place))
        else:
            chunks.append(hybrid(model, config, **sizes, **place, **model.options))
    return [chunk.to(stack.device()) for chunk in chunks]


class Block(MegatronModule):
    """A bare `TransformerBlock`. Its inputs are rows of a parameter, so that their gradient is compared too."""

    model_type = ModelType.encoder_or_decoder
    share_embeddings_and_output_weights = False

    def __init__(self, config, spec, **place):
        super().__init__(config)
        self.pre_process, self.post_process = place["pre_process"], place["post_process"]
        self.vp_stage, self.tp_group = place["vp_stage"], place["pg_collection"].tp
        self.decoder = TransformerBlock(config, spec, **place)
        if self.pre_process:
            self.inputs = torch.nn.Parameter(torch.randn(VOCABULARY, config.hidden_size))

    def set_input_tensor(self, tensors):
        self.decoder.set_input_tensor(*tensors)

    def forward(self, tokens, position_ids, attention_mask, labels):
        split = self.config.sequence_parallel
        hidden = self.inputs[tokens.t()].contiguous() if self.pre_process else None
        if split and self.pre_process:
            hidden = tensor_parallel.scatter_to_sequence_parallel_region(hidden, self.tp_group)
        hidden = self.decoder(hidden, attention_mask)
        if not self.post_process:
            return hidden
        if split:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False, self.tp_group)
        return hidden.transpose(0, 1).sin().sum(-1) * labels / VOCABULARY


def hybrid(model, config, **arguments):
    """`HybridModel`, or `MambaModel` where Megatron has only that."""
    try:
        from megatron.core.models.hybrid import hybrid_block as block
        from megatron.core.models.hybrid.hybrid_model import HybridModel as Hybrid

        kind, stack_class, slots = "hybrid", block.HybridStack, block.HybridStackSubmodules
    except ImportError:
        from megatron.core.models.mamba import MambaModel as Hybrid
        from megatron.core.ssm import mamba_block as block

        kind, stack_class, slots = "mamba", block.MambaStack, block.MambaStackSubmodules
    pattern, names = model.kind, {field.name for field in dataclasses.fields(slots)}
    with Patches() as patches:
        if model.uses_engine:
            specs = importlib.import_module(f"megatron.core.models.{kind}.{kind}_layer_specs")
            spec = getattr(specs, f"{kind}_stack_spec")
        else:
            layers = local_layers(config, patches if "G" in pattern else None)
            if "G" in pattern and "gdn_layer" not in names:  # no symbol of its own yet: it takes attention's
                pattern, layers["attention_layer"] = pattern.replace("G", "*"), layers["gdn_layer"]
            patches.set(block, "TENorm", layers["final_norm"])  # MambaStack names it outright
            spec = ModuleSpec(stack_class, submodules=slots(**{k: layers[k] for k in names & layers.keys()}))
        if "hybrid_layer_pattern" not in inspect.signature(Hybrid).parameters:
            return Hybrid(config, spec, hybrid_override_pattern=pattern, **arguments)
        share = len(pattern) // config.pipeline_model_parallel_size
        stages = "|".join(pattern[start : start + share] for start in range(0, len(pattern), share))
        return Hybrid(config, spec, hybrid_layer_pattern=stages, **arguments)


def local_layers(config, patches):
    """A hybrid's layers are halves of a GPT's. Megatron ships their specs for Transformer Engine only."""
    dense, sparse = (
        gpt_layer_specs.get_gpt_layer_local_spec(experts, False, normalization=config.normalization)
        for experts in (None, config.num_moe_experts)
    )

    def half(spec, *names, **others):
        parts = {name: getattr(spec.submodules, name) for name in names}
        return ModuleSpec(spec.module, submodules=type(spec.submodules)(**parts, **others))

    norm = dense.submodules.input_layernorm
    return {
        "attention_layer": half(dense, "input_layernorm", "self_attention", "self_attn_bda"),
        "mlp_layer": half(dense, "pre_mlp_layernorm", "mlp", "mlp_bda"),
        "moe_layer": half(sparse, "pre_mlp_layernorm", "mlp", "mlp_bda"),
        "gdn_layer": patches is not None
        and half(dense, "input_layernorm", "self_attn_bda", self_attention=gated_delta_net(norm, patches)),
        "final_norm": norm,
    }


def gated_delta_net(norm, patches):
    """Deterministic mode computes it in torch. Megatron asks for FLA all the same, and 0.16 uses its l2norm."""
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules

    home = sys.modules[GatedDeltaNetSubmodules.__module__]
    patches.set(home, "HAVE_FLA", True)
    if not hasattr(home, "l2norm"):
        home.l2norm = lambda x: x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
    linears = tensor_parallel.ColumnParallelLinear, tensor_parallel.RowParallelLinear
    parts = GatedDeltaNetSubmodules(in_proj=linears[0], out_norm=norm, out_proj=linears[1])
    return ModuleSpec(GatedDeltaNet, submodules=parts)


def slice_like(whole, shape, name, config, rank):
    """The part of a one-rank tensor that has this shape on this tensor-parallel rank."""
    if whole.shape == shape:
        return whole
    (dim,) = (dim for dim, size in enumerate(shape) if size != whole.size(dim))
    ranks = whole.size(dim) // shape[dim]
    sections = whole.split(fused_sections(name, config) or whole.size(dim), dim)
    return torch.cat([section.chunk(ranks, dim)[rank] for section in sections], dim)


def fused_sections(name, config):
    """Where one weight holds several, each rank has its slice of every one."""
    if "linear_fc1" in name and config.gated_linear_unit:
        return [config.ffn_hidden_size] * 2
    if "in_proj" not in name and "conv1d" not in name:
        return None
    if "mixer" in name:
        inner, state = 2 * config.hidden_size, config.mamba_num_groups * config.mamba_state_dim
        return (
            [inner, state, state]
            if "conv1d" in name
            else [inner, inner, state, state, inner // config.mamba_head_dim]
        )
    heads = config.linear_num_value_heads
    key, value = (
        config.linear_num_key_heads * config.linear_key_head_dim,
        heads * config.linear_value_head_dim,
    )
    return [key, key, value] if "conv1d" in name else [key, key, value, value, heads, heads]
