"""The jobs that the self-test trains, as settings of the built-in trainer. Nothing here imports torch."""

import argparse
import dataclasses
import math
from pathlib import Path
from typing import Any

from megatron_det.trainer import arguments

STEPS, SAVED_STEP = 3, 1
JOB, RERUN, RESUME, REPLAY = "job", "rerun", "resume", "replay"
NATIVE, ENGINE, FP8, GRAPHS, DEEP_EP = "native sums", "Transformer Engine", "FP8", "CUDA graphs", "DeepEP"
DATA = "data.txt"

# On a GPU, large enough that a kernel has many blocks, which can race.
_SIZES = {
    "cpu": "--hidden-size 32 --seq-length 16 --micro-batch-size 1",
    "cuda": "--hidden-size 512 --seq-length 256 --micro-batch-size 2",
}
_COMMON = (
    "--num-layers 2 --num-attention-heads 4 --bf16 --swiglu --disable-bias-linear "
    "--position-embedding-type rope --hidden-dropout 0.1 --use-distributed-optimizer --overlap-grad-reduce "
    f"--train-iters {STEPS}"
)
_SETTINGS: dict[str, dict[str, Any]] = {
    FP8: {"fp8": "hybrid", "fp8_recipe": "tensorwise"},
    GRAPHS: {"cuda_graph_impl": "local", "cuda_graph_warmup_steps": 1},
    DEEP_EP: {
        "moe_token_dispatcher_type": "flex",
        "moe_flex_dispatcher_backend": "deepep",
        "moe_router_dtype": "fp32",
    },
}


def expert_parallel_size(ranks: int) -> int:
    return max(size for size in range(1, 9) if ranks % size == 0)


@dataclasses.dataclass(frozen=True)
class Model:
    """It has `--reference-layout current`, or with `NATIVE` only `--deterministic-mode`."""

    kind: str
    feature: str = ""

    @property
    def name(self) -> str:
        return f"{self.kind}, {self.feature}" if self.feature else self.kind

    @property
    def uses_the_engine(self) -> bool:
        return self.feature not in ("", NATIVE)

    @property
    def checks(self) -> tuple[str, ...]:
        return (RERUN, RESUME) if self.feature == NATIVE else (RERUN, RESUME, REPLAY)

    @property
    def outlives_its_run(self) -> bool:
        """Megatron keeps graphs, and DeepEP's buffer, for the rest of the process."""
        return self.feature in (GRAPHS, DEEP_EP)

    def sizes(self, ranks: int) -> dict[str, int]:
        """The MoE model and the native sums keep every rank in one DP group, where an order can show."""
        if self.kind == "MoE":
            return {"dp": ranks, "ep": expert_parallel_size(ranks)}
        tp = 1 if self.feature == NATIVE else math.gcd(ranks, 2)
        pp = 1 if self.feature in (NATIVE, GRAPHS) else math.gcd(ranks // tp, 2)
        return {"dp": ranks // (tp * pp), "tp": tp, "pp": pp}

    def layout(self, ranks: int) -> str:
        """As `verify --layouts` spells it."""
        return "-".join(f"{axis}{size}" for axis, size in self.sizes(ranks).items() if size > 1) or "dp1"

    def record(self, folder: Path, run: str) -> Path:
        return folder / self.name.replace(",", "").replace(" ", "-") / run

    def settings(self, run: str, ranks: int, device: str, folder: Path) -> argparse.Namespace:
        """Those of one run. `ranks` are the job's."""
        sizes, saved = self.sizes(ranks), str(self.record(folder, "checkpoints"))
        args = arguments.parse_arguments(f"{_COMMON} {_SIZES[device]}".split())
        args.global_batch_size = 2 * args.micro_batch_size * sizes["dp"]
        args.transformer_impl = "transformer_engine" if self.uses_the_engine else "local"
        args.data_path, args.run_dir = str(folder / DATA), str(self.record(folder, run))
        args.save, args.load = saved if run == JOB else None, saved if run in (RESUME, REPLAY) else None
        args.job_dir, args.sequence_parallel = "none", sizes.get("tp", 1) > 1
        if self.feature == NATIVE:
            args.deterministic_mode, args.job_dir = True, None
        else:
            args.layout_invariant, args.reference_layout = True, "current"
        if run != REPLAY:
            args.tensor_model_parallel_size = sizes.get("tp", 1)
            args.pipeline_model_parallel_size = sizes.get("pp", 1)
            args.expert_model_parallel_size = sizes.get("ep", 1)
        if self.kind == "MoE":  # A token's three experts make a sum whose order shows.
            args.num_experts, args.moe_router_topk = sizes["ep"] * math.ceil(4 / sizes["ep"]), 3
            args.moe_ffn_hidden_size, args.moe_aux_loss_coeff = args.hidden_size, 0.01
            args.moe_token_dispatcher_type, args.moe_grouped_gemm = "alltoall", self.uses_the_engine
        vars(args).update(_SETTINGS.get(self.feature, {}))
        if self == Model(
            "MoE", GRAPHS
        ):  # Megatron's own graphs take whole layers, and experts have no fixed shape.
            args.cuda_graph_impl, args.cuda_graph_scope = "transformer_engine", ["attn"]
        return args


MODELS = (
    Model("dense", NATIVE),
    *(Model(kind, feature) for feature in ("", ENGINE, FP8, GRAPHS) for kind in ("dense", "MoE")),
    Model("MoE", DEEP_EP),
)
