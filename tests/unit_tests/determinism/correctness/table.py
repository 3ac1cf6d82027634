"""The models, the layouts of four ranks, and which of their pairs are tested."""

import dataclasses
import importlib.util

import torch
import torch.nn.functional as F

RANKS = 4


@dataclasses.dataclass(frozen=True)
class Model:
    #: gpt, block, or the pattern of a hybrid's layers.
    kind: str
    #: Fields of `TransformerConfig`.
    config: dict = dataclasses.field(default_factory=dict)
    #: Keywords of `GPTModel` or `HybridModel`.
    options: dict = dataclasses.field(default_factory=dict)
    #: The largest error of a gradient against one rank, relative to its norm.
    tolerance: float = 1e-4
    #: Whether a step changes the next one. A run then takes two steps, on a model that is built afresh.
    stateful: bool = False
    #: On a GPU: whether `jit_fuser` compiles. It takes seconds for each new shape.
    compiled: bool = False
    #: Packages, which all need a GPU, and the least compute capability.
    packages: tuple[str, ...] = ()
    capability: tuple[int, int] = (0, 0)

    @property
    def uses_engine(self):
        return "transformer_engine" in self.packages

    def unmet_need(self):
        """Why this machine's GPU cannot run it, if so."""
        if absent := [name for name in self.packages if importlib.util.find_spec(name) is None]:
            return f"needs {' and '.join(absent)}"
        if torch.cuda.get_device_capability() < self.capability:
            return "needs compute capability {}.{}".format(*self.capability)
        return None


@dataclasses.dataclass(frozen=True)
class Layout:
    """Data parallelism takes the ranks that are left."""

    tp: int = 1
    pp: int = 1
    vpp: int | None = None
    ep: int = 1
    etp: int | None = None
    #: ddp, megatron-fsdp or torch-fsdp.
    wrapper: str = "ddp"
    #: Fields of `TransformerConfig`, and of `DistributedDataParallelConfig`.
    config: dict = dataclasses.field(default_factory=dict)
    ddp: dict = dataclasses.field(default_factory=dict)

    @property
    def stages(self):
        return self.pp * (self.vpp or 1)


LLAMA = {
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "normalization": "RMSNorm",
    "add_bias_linear": False,
    "num_attention_heads": 8,
    "num_query_groups": 4,
}
ROPE = {"position_embedding_type": "rope"}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}
MOE = LLAMA | {"num_moe_experts": 4, "moe_router_topk": 2, "moe_aux_loss_coeff": 0.01}
BIASED = {
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_bias_update_rate": 0.05,
}
GDN = LLAMA | {
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
}
# Quantised GEMMs need each rank's dimensions to be multiples of 64.
WIDE = LLAMA | BF16 | {"hidden_size": 256, "ffn_hidden_size": 512, "num_attention_heads": 4}
ENGINE = ("transformer_engine",)


def quantised(capability, tolerance, **recipe):
    return Model("gpt", WIDE | recipe, ROPE, tolerance, stateful=True, packages=ENGINE, capability=capability)


MODELS = {
    "gpt": Model("gpt", options={"share_embeddings_and_output_weights": True}, compiled=True),
    "llama": Model("gpt", LLAMA, ROPE),
    "llama-bf16": Model("gpt", LLAMA | BF16, ROPE, tolerance=0.05),
    "moe": Model("gpt", MOE, ROPE),
    "moe-biased": Model("gpt", MOE | BIASED, ROPE, stateful=True),
    "block": Model("block"),
    "hybrid": Model("*-*E", MOE, ROPE),
    "gated-delta-net": Model("G-", GDN),
    "engine": Model("gpt", WIDE, ROPE, tolerance=0.05, packages=ENGINE),
    "fp8-tensorwise": quantised((8, 9), 0.3, fp8="hybrid", fp8_recipe="tensorwise"),
    "fp8-delayed": quantised((8, 9), 0.3, fp8="hybrid", fp8_recipe="delayed", fp8_amax_history_len=4),
    "mxfp8": quantised((10, 0), 0.3, fp8="e4m3", fp8_recipe="mxfp8"),
    "nvfp4": quantised((10, 0), 0.7, fp4="e2m1", fp4_recipe="nvfp4"),
    "mamba": Model(
        "M*M-",
        WIDE | {"mamba_head_dim": 32, "mamba_state_dim": 32, "mamba_num_groups": 4},
        tolerance=0.1,
        packages=(*ENGINE, "mamba_ssm", "causal_conv1d"),
    ),
}

SP = {"sequence_parallel": True}
ALLTOALL = {"moe_token_dispatcher_type": "alltoall"}
ALLGATHER = {"moe_token_dispatcher_type": "allgather"}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
OVERLAP = {"overlap_grad_reduce": True, "bucket_size": 4000}

LAYOUTS = {
    "dp4": Layout(ddp=OVERLAP),
    "dp4-averaged": Layout(ddp={"average_in_collective": True}),
    "tp4": Layout(tp=4),
    "tp4-sp": Layout(tp=4, config=SP),
    "tp2-sp-dp2": Layout(tp=2, config=SP | RECOMPUTE),
    "ep4": Layout(ep=4, config=ALLTOALL),
    "ep2-dp2": Layout(ep=2, config=ALLGATHER),
    # All-to-all would need an uneven gather here, which native gloo lacks.
    "ep2-tp2-sp": Layout(tp=2, ep=2, config=SP | ALLGATHER),
    "ep4-tp2-etp1": Layout(tp=2, ep=4, etp=1, config=SP | ALLTOALL),
    "ep2-pp2": Layout(ep=2, pp=2, config=ALLTOALL),
    "pp4": Layout(pp=4),
    "pp2-dp2-per-token": Layout(pp=2, config={"calculate_per_token_loss": True}),
    "vpp2-pp2-dp2": Layout(pp=2, vpp=2),
    "vpp2-pp2-tp2-sp": Layout(tp=2, pp=2, vpp=2, config=SP),
    "megatron-fsdp4": Layout(wrapper="megatron-fsdp"),
    "megatron-fsdp2-tp2": Layout(tp=2, wrapper="megatron-fsdp"),
    "megatron-fsdp-ep2": Layout(ep=2, wrapper="megatron-fsdp", config=ALLTOALL),
    "torch-fsdp4": Layout(wrapper="torch-fsdp"),
}

ON_ENGINE = ["dp4", "tp2-sp-dp2", "vpp2-pp2-dp2"]
TABLE = {
    "gpt": ["dp4", "tp4", "pp4", "vpp2-pp2-tp2-sp"],
    "llama": ["tp4-sp", "pp2-dp2-per-token", "megatron-fsdp4", "megatron-fsdp2-tp2", "torch-fsdp4"],
    "llama-bf16": ["dp4-averaged", "tp2-sp-dp2", "megatron-fsdp4", "torch-fsdp4"],
    "moe": ["ep4", "ep2-tp2-sp", "ep4-tp2-etp1", "ep2-pp2", "megatron-fsdp-ep2"],
    "moe-biased": ["ep2-dp2"],
    "block": ["tp4-sp", "vpp2-pp2-dp2"],
    "hybrid": ["ep2-tp2-sp", "ep2-pp2"],
    "gated-delta-net": ["tp4-sp"],
    "engine": [*ON_ENGINE, "tp4", "megatron-fsdp4", "torch-fsdp4"],
    "fp8-tensorwise": ON_ENGINE,
    "fp8-delayed": ON_ENGINE,
    "mxfp8": ON_ENGINE,
    "nvfp4": ON_ENGINE,
    "mamba": ["dp4", "tp4-sp", "pp4", "megatron-fsdp4"],
}

#: Model, layout and collectives.
ROWS = [
    (model, layout, collectives)
    for model, layouts in TABLE.items()
    for layout in layouts
    for collectives in ("native", "fixed-order")
]


def depth(model, layout):
    """The fewest layers that fill every stage."""
    return max(layout.stages, 2 if model.kind in ("gpt", "block") else len(model.kind))
