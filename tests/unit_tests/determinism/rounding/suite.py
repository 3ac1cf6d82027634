"""Bugs and harmless changes, with the module at which each bug is. The labels are model-labelled.

Cases alternate between two halves. The limits are chosen on the first, and the second shows how well they do.
"""

import contextlib
import dataclasses
import re
import shlex
import tempfile
from pathlib import Path

from megatron_det.verify.launches import Recipe
from megatron_det.verify.versions import Baseline, Version

SCRIPT = str(Path(__file__).with_name("job.py"))
DENSE = """--num-layers 4 --hidden-size 64 --ffn-hidden-size 128 --seq-length 32 --max-position-embeddings 32
    --global-batch-size 4 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --init-method-std 0.1 --weight-decay 0.1 --hidden-dropout 0 --attention-dropout 0 --no-rope-fusion"""
EXPERTS = """--num-experts 4 --moe-ffn-hidden-size 32 --moe-token-dispatcher-type alltoall --num-layers 2
    --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.01"""
TP, PP, EP = (f"--{axis}-model-parallel-size" for axis in ("tensor", "pipeline", "expert"))
SP, ENGINE = f"{TP} 2 --sequence-parallel", "--transformer-impl transformer_engine"
JOBS = {  # flags, and ranks
    "dense": ("", 1),
    "engine": (f"{ENGINE} --num-layers 2", 1),
    "tp": (f"{TP} 2 --num-layers 2", 2),
    "sp": (f"{SP} --num-layers 2", 2),
    "pp": (f"{PP} 2 --num-layers 2", 2),
    "moe": (EXPERTS, 1),
    "moe-engine": (f"{EXPERTS} {ENGINE}", 1),
    "ep": (f"{EXPERTS} {EP} 2", 2),
}


@dataclasses.dataclass(frozen=True)
class Case:
    job: str
    change: str
    """Flags, or a function of `changes.py`."""
    module: str | None = None
    """A pattern for the module of a bug. `LAYER` stands for the second layer, and "" for the whole model."""
    nproc: int | None = None

    @property
    def name(self):
        return f"{self.job}: {self.change}" + f" on {self.nproc} ranks" * bool(self.nproc)

    def runs_in(self, precision):
        """Transformer Engine has context parallelism only in 16 bits."""
        return precision == "bf16" or "context-parallel" not in self.change

    def is_named_by(self, verdict):
        pattern = self.module.replace("LAYER", "decoder.layers.1")
        return bool(verdict.origin and re.fullmatch(pattern, verdict.origin.module))


BUGS = [
    Case("tp", "output_not_reduced", "LAYER.self_attention.linear_proj"),
    Case("tp", "output_reduced_twice", "LAYER.mlp.linear_fc2"),
    Case("tp", "input_gradient_not_reduced", "LAYER.mlp.linear_fc1"),
    Case("sp", "norm_gradient_not_reduced", "LAYER.pre_mlp_layernorm"),
    Case("pp", "tied_embedding_not_reduced", "embedding.word_embeddings"),
    Case("ep", "gradients_summed_and_not_averaged", ""),
    Case("ep", "expert_gradients_not_averaged", r".*\.experts\..*"),
    Case("ep", "router_gradient_reduced_twice", "LAYER.mlp.router"),
    Case("dense", "attention_scale_off_by_5_percent", "LAYER.self_attention.core_attention"),
    Case("moe", "attention_scaled_by_the_hidden_size", "LAYER.self_attention.core_attention"),
    Case("moe", "loss_not_divided_by_the_microbatches", ""),
    Case("dense", "loss_over_one_token_less", ""),
    Case("dense", "weight_gradient_off_by_2_percent", "LAYER.self_attention.linear_proj"),
    Case("dense", "input_gradient_off_by_5_percent", "LAYER.mlp"),
    Case("moe", "auxiliary_loss_doubled", "LAYER.mlp.router"),
    Case("moe", "expert_output_scaled_twice", "LAYER.mlp"),
    Case("moe", "--moe-router-pre-softmax", "decoder.layers.0.mlp.router"),
    Case("moe", "--moe-router-topk-scaling-factor 1.03", "decoder.layers.0.mlp.router"),
    Case("dense", "--norm-epsilon 1e-6", "decoder.layers.0.input_layernorm"),
    Case("dense", "--norm-epsilon 1e-3", "decoder.layers.0.input_layernorm"),
    Case("dense", "mask_shows_the_next_token", "LAYER.self_attention.core_attention"),
    Case("dense", "window_one_token_short", "LAYER.self_attention.core_attention"),
    Case("dense", "last_token_masked_in_the_loss", ""),
    Case("dense", "keys_one_position_late", "LAYER.self_attention"),
    Case("dense", "rotary_frequencies_in_bf16", "rotary_pos_emb"),
    Case("dense", "--rotary-base 15000", "rotary_pos_emb"),
    Case("dense", "labels_shifted_twice", ""),
    Case("dense", "gate_and_linear_half_swapped", "LAYER.mlp.linear_fc1"),
    Case("dense", "weight_cached_at_the_first_step", "LAYER.mlp.linear_fc2"),
    Case("dense", "gradient_buffer_not_zeroed", "LAYER.self_attention.linear_qkv"),
    Case("dense", "weight_not_copied_back", "LAYER.mlp.linear_fc1"),
    Case("moe", "routing_of_the_microbatch_before", "LAYER.mlp.router"),
    Case("dense", "gradient_overwritten_by_each_microbatch", "LAYER.mlp.linear_fc2"),
    Case("dense", "token_lost_in_a_projection", "LAYER.self_attention.linear_proj"),
    Case("moe", "token_lost_in_the_combine", "LAYER.mlp"),
    Case("dense", "token_lost_in_the_backward_pass", "LAYER.pre_mlp_layernorm"),
    Case("dense", "weight_decay_on_a_norm", "LAYER.input_layernorm"),
    Case("dense", "no_weight_decay_on_the_embedding", "embedding.word_embeddings"),
    Case("dense", "--clip-grad 0", ""),
    Case("dense", "--adam-beta2 0.95", ""),
]
HARMLESS = [
    Case("dense", f"{TP} 2", nproc=2),
    Case("dense", SP, nproc=2),
    Case("moe", SP, nproc=2),
    Case("moe", f"{EP} 2", nproc=2),
    Case("engine", "--context-parallel-size 2", nproc=2),
    Case("moe-engine", "--context-parallel-size 2", nproc=2),
    Case("dense", f"{PP} 2", nproc=2),
    Case("dense", "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather", nproc=2),
    Case("moe", "--micro-batch-size 4"),
    Case("dense", "--micro-batch-size 1"),
    Case("dense", ENGINE),
    Case("moe", ENGINE),
    Case("engine", "--no-gradient-accumulation-fusion"),
    Case("engine", "--attention-backend unfused"),
    Case("moe-engine", "--moe-router-fusion"),
    Case("moe-engine", "--moe-grouped-gemm"),
    Case("dense", "--cross-entropy-loss-fusion"),
    Case("dense", "--no-bias-swiglu-fusion"),
    Case("dense", "fused_attention"),
    Case("moe", "fused_attention"),
    Case("moe", "projections_summed_in_four_parts"),
    Case("dense", "projections_summed_in_four_parts"),
    Case("dense", "features_summed_in_reverse"),
    Case("moe", "--moe-token-dispatcher-type allgather"),
    Case("moe", "--moe-router-dtype fp32"),
    Case("dense", "norms_renamed_and_written_by_hand"),
    Case("moe", "norms_written_by_hand"),
    Case("dense", "activation_in_float64"),
    Case("dense", "scale_moved_to_the_next_module"),
    Case("dense", "--calculate-per-token-loss"),
    Case("dense", "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"),
    Case("dense", "adam_in_float64"),
]
HALVES = {"tuning": BUGS[::2] + HARMLESS[::2], "held-out": BUGS[1::2] + HARMLESS[1::2]}
PRECISIONS = {"bf16": "--bf16", "fp32": ""}

_baselines = {}
_folders = contextlib.ExitStack()


def _version(name, case, precision, more="", nproc=None):
    flags, ranks = JOBS[case.job]
    recipe = Recipe(SCRIPT, shlex.split(f"{DENSE} {flags} {PRECISIONS[precision]} {more}"), name="compare")
    return Version(name, recipe, nproc or ranks)


def compare(case, precision):
    """In a server of `forks`. Cases of one job share its first version's launches, until `finish`."""
    if (key := (case.job, precision)) not in _baselines:
        folder = Path(_folders.enter_context(tempfile.TemporaryDirectory()))
        _baselines[key] = Baseline(_version("before", case, precision), folder, steps=2)
    more = case.change if case.change.startswith("--") else f"--change {case.change}"
    return _baselines[key].compare(_version("after", case, precision, more, case.nproc))


def finish():
    _baselines.clear()
    _folders.close()
