"""The flags of the built-in trainer, in Megatron-LM's spellings. Nothing here imports torch."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any

from megatron_det.compat.megatron.rank_grid import Layout
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.invariance import jobs, reference
from megatron_det.invariance.batches import check_data_parallel_size
from megatron_det.rules.job import Job
from megatron_det.runtime.flags import add_nproc, add_record_args, amount, count, fraction, whole
from megatron_det.trainer import limits


def build_parser(prog: str = "megatron-det pretrain") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=prog,
        usage="%(prog)s [--nproc N] [FLAGS]",
        description="Train a GPT with megatron-core. Every flag has a default that makes a small working run.",
        epilog="Example:\n  megatron-det pretrain --deterministic-mode --train-iters 2 --run-dir runs/a",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_nproc(parser)
    add_record_args(parser)

    def group(title: str) -> Callable[..., None]:
        add_argument = parser.add_argument_group(title).add_argument

        def add(flags: str, kind: Any = None, default: Any = None, text: str = "", **options: Any) -> None:
            if kind is None:
                options.setdefault("action", "store_true")
            else:
                text += f" (default: {default})" if default is not None else ""
                options |= {"choices": kind} if isinstance(kind, list) else {"type": kind}
                options |= {"default": default, "metavar": _METAVARS.get(getattr(kind, "__name__", ""))}
            add_argument(*flags.split(), help=text.strip(), **options)

        return add

    for title, declare in _GROUPS.items():
        declare(group(title))
    return parser


def _model(add: Callable[..., None]) -> None:
    add("--num-layers", count, 4)
    add("--hidden-size", count, 64)
    add("--ffn-hidden-size", count, None, "default: 4 x hidden size")
    add("--num-attention-heads", count, 4)
    add("--kv-channels", count)
    add("--group-query-attention")
    add("--num-query-groups", count, 1, "with --group-query-attention")
    add("--seq-length", count, 64)
    add("--max-position-embeddings", count, None, "default: the sequence length")
    add("--position-embedding-type", ["learned_absolute", "rope"], "learned_absolute")
    add("--normalization", ["LayerNorm", "RMSNorm"], "LayerNorm")
    add("--swiglu")
    add("--disable-bias-linear", action="store_false", dest="add_bias_linear")
    add("--untie-embeddings-and-output-weights")
    add("--init-method-std", amount, 0.02)
    add("--hidden-dropout", fraction, 0.0)
    add("--attention-dropout", fraction, 0.0)
    add("--bf16")
    add(
        "--transformer-impl",
        ["transformer_engine", "local"],
        None,
        "default: Transformer Engine if it can run",
    )
    add(
        "--no-gradient-accumulation-fusion",
        action="store_const",
        const=False,
        dest="gradient_accumulation_fusion",
    )
    add("--cross-entropy-loss-fusion")
    add("--recompute-activations", text="the same as --recompute-granularity selective")
    add("--recompute-granularity", ["full", "selective"])
    add("--recompute-method", ["uniform", "block"])
    add("--recompute-num-layers", count)


def _experts(add: Callable[..., None]) -> None:
    add("--num-experts", count)
    add("--moe-router-topk", count, 2)
    add("--moe-ffn-hidden-size", count)
    add("--moe-router-pre-softmax")
    add(
        "--moe-router-load-balancing-type",
        ["aux_loss", "seq_aux_loss", "global_aux_loss", "none"],
        "aux_loss",
    )
    add("--moe-aux-loss-coeff", amount, 0.0)
    add("--moe-token-dispatcher-type", ["allgather", "alltoall", "flex"], "allgather")
    add("--moe-router-fusion")
    add("--moe-grouped-gemm")


def _training(add: Callable[..., None]) -> None:
    add("--train-iters", count, 20)
    add("--micro-batch-size", count, 2)
    add("--global-batch-size", count, None, "default: 24, or the next size that the layout allows")
    add("--seed", whole, 1234)
    add("--lr", amount, 1e-3)
    add("--min-lr", amount, 0.0)
    add("--lr-decay-style", ["constant", "linear", "cosine", "inverse-square-root"], "constant")
    add("--lr-decay-iters", count, None, "default: --train-iters")
    add("--lr-warmup-iters", whole, 0)
    add("--lr-warmup-fraction", fraction)
    add("--weight-decay", amount, 0.01)
    add("--clip-grad", amount, 1.0)
    add("--adam-beta1", fraction, 0.9)
    add("--adam-beta2", fraction, 0.999)
    add("--adam-eps", amount, 1e-8)


def _layout(add: Callable[..., None]) -> None:
    add("--tensor-model-parallel-size", count, 1)
    add("--pipeline-model-parallel-size", count, 1)
    add("--num-layers-per-virtual-pipeline-stage", count)
    add("--num-virtual-stages-per-pipeline-rank --virtual-pipeline-model-parallel-size", count)
    add("--expert-model-parallel-size", count, 1)
    add("--expert-tensor-parallel-size", count)
    add("--sequence-parallel")
    add("--tp-comm-overlap", text="always refused")
    add("--use-distributed-optimizer")
    add("--overlap-grad-reduce")
    add("--overlap-param-gather")
    add("--ddp-bucket-size", count, None, "in parameters; takes effect with --overlap-grad-reduce")
    add("--distributed-timeout-minutes", amount, 10)


def _files(add: Callable[..., None]) -> None:
    add("--mock-data", text="the default")
    add("--data-path", str, None, "a text file (byte tokens), or the prefix of a Megatron indexed dataset")
    add("--vocab-size", count, None, "default: 256, or what an indexed dataset needs")
    add("--make-vocab-size-divisible-by", count, 128)
    add("--save", str, None, "write checkpoints here")
    add("--save-interval", count)
    add("--load", str, None, "resume from the latest checkpoint here")
    add("--ckpt-step", count, None, "resume from this step instead")
    add("--exit-interval", count, None, "save and stop at each multiple of this step")
    add("--tensorboard-dir", str)
    add("--log-interval", count, 1)


_GROUPS = {
    "model": _model,
    "experts": _experts,
    "training": _training,
    "layout": _layout,
    "data and files": _files,
}
_METAVARS = {"int": "N", "float": "X", "str": "PATH"}


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    return build_parser().parse_args(argv)


def settle_implementation(args: argparse.Namespace, *, engine_usable: bool) -> None:
    """Fill in the settings whose defaults depend on whether Transformer Engine can run."""
    te = engine_usable and args.transformer_impl != "local"
    args.transformer_impl = "transformer_engine" if te else "local"
    args.gradient_accumulation_fusion = te and args.gradient_accumulation_fusion is not False


def layout_of(args: argparse.Namespace, world_size: int) -> Layout:
    return Layout(
        world_size=world_size,
        tp=args.tensor_model_parallel_size,
        pp=args.pipeline_model_parallel_size,
        vpp=args.virtual_pipeline_model_parallel_size,
        ep=args.expert_model_parallel_size,
        etp=args.expert_tensor_parallel_size,
    )


def complete(given: argparse.Namespace, world_size: int) -> argparse.Namespace:
    """A copy with every derived setting filled in. Raises `InputError` if the settings cannot work together."""
    args = argparse.Namespace(**vars(given) | vars(Guarantee.of(given).as_args()))
    pp = args.pipeline_model_parallel_size
    vpp = args.num_virtual_stages_per_pipeline_rank
    if per_stage := args.num_layers_per_virtual_pipeline_stage:
        _divides(
            "PP x --num-layers-per-virtual-pipeline-stage", pp * per_stage, "--num-layers", args.num_layers
        )
        vpp = args.num_layers // (pp * per_stage)
    args.virtual_pipeline_model_parallel_size = None if vpp == 1 else vpp
    args.world_size, args.data_parallel_size = world_size, layout_of(args, world_size).dp

    args.max_position_embeddings = args.max_position_embeddings or args.seq_length
    args.mock_data = args.mock_data or args.data_path is None
    if not args.group_query_attention:
        args.num_query_groups = args.num_attention_heads
    args.sequence_parallel &= args.tensor_model_parallel_size > 1
    if args.recompute_activations:
        args.recompute_granularity = "selective"
    if args.recompute_granularity == "full":
        args.recompute_method = args.recompute_method or "uniform"
        args.recompute_num_layers = args.recompute_num_layers or 1
    if args.global_batch_size is None:
        # A layout-invariant run must not take its batch from the layout.
        rounds = 1 if args.layout_invariant else args.data_parallel_size * (pp if (vpp or 1) > 1 else 1)
        args.global_batch_size = (
            math.ceil(24 / (rounds * args.micro_batch_size)) * rounds * args.micro_batch_size
        )
    layout = reference.ReferenceLayout()
    if args.layout_invariant:
        _divides("--micro-batch-size", args.micro_batch_size, "--global-batch-size", args.global_batch_size)
        check_data_parallel_size(args.data_parallel_size, args.global_batch_size // args.micro_batch_size)
        settled = jobs.settle(Job.of(vars(args)), Job.of(vars(given)))
        vars(args).update(settled, gradient_grid=args.gradient_grid)  # a checkpoint may still give one
        layout = reference.ReferenceLayout.parse(args.reference_layout)
    _check_model(args, layout.tp or args.tensor_model_parallel_size, given.sequence_parallel)
    _check_batch(args, layout)
    _check_combinations(args)
    limits.check(args)
    return args


def _divides(part: str, divisor: int, name: str, total: int) -> None:
    if total % divisor:
        raise InputError(f"{name} ({total}) must be a multiple of {part} ({divisor}). Change one of them.")


def _check_model(args: argparse.Namespace, tp: int, sequence_parallel: bool) -> None:
    heads = args.num_attention_heads
    stages = args.pipeline_model_parallel_size * (args.virtual_pipeline_model_parallel_size or 1)
    _divides("the number of pipeline stages", stages, "--num-layers", args.num_layers)
    if args.kv_channels is None:
        _divides("--num-attention-heads", heads, "--hidden-size", args.hidden_size)
    _divides("--num-query-groups", args.num_query_groups, "--num-attention-heads", heads)
    for flag, size in (
        ("--num-attention-heads", heads),
        ("--num-query-groups", args.num_query_groups),
        ("--ffn-hidden-size", args.ffn_hidden_size or 4 * args.hidden_size),
    ):
        _divides("--tensor-model-parallel-size", tp, flag, size)
    if sequence_parallel:
        _divides("--tensor-model-parallel-size", tp, "--seq-length", args.seq_length)
    elif args.num_experts and tp > 1:
        raise InputError("Megatron's experts need --sequence-parallel when TP is above 1.")
    if args.num_experts:
        _divides(
            "--expert-model-parallel-size", args.expert_model_parallel_size, "--num-experts", args.num_experts
        )


def _check_batch(args: argparse.Namespace, layout: reference.ReferenceLayout) -> None:
    total, dp, pp = args.global_batch_size, args.data_parallel_size, args.pipeline_model_parallel_size
    if args.layout_invariant:
        multiple = pp if args.virtual_pipeline_model_parallel_size else None
        microbatches = total // args.micro_batch_size
        check_data_parallel_size(dp, microbatches, multiple=multiple, reference=layout)
        return
    _divides(
        "--micro-batch-size x data-parallel size", args.micro_batch_size * dp, "--global-batch-size", total
    )
    if args.virtual_pipeline_model_parallel_size:
        _divides(
            "--micro-batch-size x DP x PP, under VPP",
            args.micro_batch_size * dp * pp,
            "--global-batch-size",
            total,
        )


def _check_combinations(args: argparse.Namespace) -> None:
    for broken, message in (
        (args.mock_data and args.data_path, "--mock-data and --data-path exclude each other. Drop one."),
        (
            args.expert_model_parallel_size > 1 and not args.num_experts,
            "Expert parallelism needs --num-experts.",
        ),
        (
            args.num_experts and args.moe_router_topk > args.num_experts,
            "--moe-router-topk is above --num-experts. Lower it.",
        ),
        (
            args.overlap_param_gather and not (args.use_distributed_optimizer and args.overlap_grad_reduce),
            "--overlap-param-gather needs --use-distributed-optimizer and --overlap-grad-reduce.",
        ),
        (
            args.max_position_embeddings < args.seq_length,
            "--max-position-embeddings is below --seq-length. Raise it.",
        ),
        (args.min_lr > args.lr, "--min-lr is above --lr. Lower it."),
        (
            args.lr_warmup_iters >= (args.lr_decay_iters or args.train_iters),
            "--lr-warmup-iters must end before --lr-decay-iters, which defaults to --train-iters.",
        ),
        (args.save_interval and not args.save, "--save-interval needs --save DIR."),
        (
            args.gradient_grid is not None and not args.layout_invariant,
            "--gradient-grid needs --layout-invariant.",
        ),
        (args.ckpt_step and not args.load, "--ckpt-step needs --load DIR."),
    ):
        if broken:
            raise InputError(message)
