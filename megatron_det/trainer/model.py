"""Building Megatron's model, DDP wrapper, optimizer and learning-rate schedule from the trainer's flags."""

import argparse
import dataclasses
import importlib.util
import math
from typing import Any

import torch

from megatron_det.compat import stack
from megatron_det.errors import InputError
from megatron_det.invariance.hooks import tp_sizes
from megatron_det.invariance.reference import ReferenceLayout
from megatron_det.model_state import parameters
from megatron_det.numerics.seeds import derive_seed
from megatron_det.trainer import arguments, limits


def _config(kind: Any, args: argparse.Namespace, **settings: Any) -> Any:
    """Flags carry the names of Megatron's config fields."""
    shared = {field.name for field in dataclasses.fields(kind) if field.init} & vars(args).keys()
    with limits.megatron_refusals():
        return kind(**{name: getattr(args, name) for name in shared} | settings)


def choose_implementation(args: argparse.Namespace) -> None:
    """Settle, in `args`, whether Transformer Engine runs."""
    usable = stack.uses_stand_ins() or (
        stack.gpu_in_use() and importlib.util.find_spec("transformer_engine") is not None
    )
    if args.transformer_impl == "transformer_engine" and not usable:
        raise InputError(
            "--transformer-impl transformer_engine needs the `te` extra, or `te-cpu` without a GPU. "
            "Install it, or pass --transformer-impl local."
        )
    arguments.settle_implementation(args, engine_usable=usable)


def transformer_config(args: argparse.Namespace) -> Any:
    from megatron.core.transformer import TransformerConfig

    te = args.transformer_impl == "transformer_engine"
    needs_te = {"--moe-grouped-gemm": args.moe_grouped_gemm, "--moe-router-fusion": args.moe_router_fusion}
    if not te and (flags := [flag for flag, used in needs_te.items() if used]):
        raise InputError(f"{' and '.join(flags)} needs Transformer Engine. Drop it.")
    if args.tp_comm_overlap:
        raise InputError("The built-in trainer has no --tp-comm-overlap. Drop it.")
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    interleaved = args.virtual_pipeline_model_parallel_size is not None
    return _config(
        TransformerConfig,
        args,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        num_moe_experts=args.num_experts,
        gated_linear_unit=args.swiglu,
        activation_func=torch.nn.functional.silu if args.swiglu else torch.nn.functional.gelu,
        overlap_p2p_comm=interleaved,
        batch_p2p_comm=not interleaved,
    )


@limits.megatron_refusals()
def build_chunks(args: argparse.Namespace, config: Any, groups: Any, vocab_size: int) -> list[Any]:
    """This rank's part of the model: one `GPTModel` for each virtual stage."""
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs

    te, vpp = config.transformer_impl == "transformer_engine", args.virtual_pipeline_model_parallel_size
    # Megatron-LM pads to a multiple that grows with TP, which makes the model depend on the layout.
    tp = ReferenceLayout.parse(args.reference_layout).tp or groups.tp.size()
    multiple = math.lcm(args.make_vocab_size_divisible_by, tp)
    chunks = []
    for virtual in range(vpp or 1):
        stage, vp_stage = virtual * groups.pp.size() + groups.pp.rank(), virtual if vpp else None
        spec = gpt_layer_specs.get_gpt_decoder_block_spec(
            config, te, normalization=args.normalization, vp_stage=vp_stage, pp_rank=groups.pp.rank()
        )
        model = GPTModel(
            config,
            spec,
            vocab_size=tp_sizes.padded(vocab_size, multiple),
            max_sequence_length=args.max_position_embeddings,
            pre_process=stage == 0,
            post_process=stage == groups.pp.size() * (vpp or 1) - 1,
            share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
            position_embedding_type=args.position_embedding_type,
            pg_collection=groups,
            vp_stage=vp_stage,
        )
        chunks.append(model.to(stack.device()))
    return chunks


@torch.no_grad()
def initialise(chunks: list[Any], args: argparse.Namespace) -> None:
    """Draw each random weight whole, from a seed of its global name, and keep this rank's slice.

    The distributions are Megatron's. One seed then gives one model on every layout and device.
    """
    for found in parameters.global_parameters(chunks):
        name, weight = found.name, found.parameter
        if weight.dim() < 2 and not name.endswith("router.bias"):
            continue  # Megatron has filled it with zeros or ones
        dim = (
            getattr(weight, "partition_dim", -1) if getattr(weight, "tensor_model_parallel", False) else None
        )
        shape = list(weight.shape)
        if dim is not None:
            shape[dim] *= found.tp_size
        std = args.init_method_std
        if "linear_proj" in name or "linear_fc2" in name:
            std /= math.sqrt(2 * args.num_layers)
        generator = torch.Generator().manual_seed(derive_seed(args.seed, name))
        full = torch.empty(shape).normal_(0.0, std, generator=generator)
        if dim is not None:
            # Each rank holds its slice of the gate, then its slice of the linear half.
            halves = full.chunk(2 if args.swiglu and "linear_fc1" in name else 1, dim)
            full = torch.cat([half.chunk(found.tp_size, dim)[found.tp_rank] for half in halves], dim)
        weight.copy_(full)


def distribute(chunks: list[Any], args: argparse.Namespace, config: Any, groups: Any) -> list[Any]:
    """Wrap each chunk for mixed precision and data parallelism."""
    from megatron.core import distributed, tensor_parallel
    from megatron.core.transformer.module import Float16Module

    ddp_config = _config(
        distributed.DistributedDataParallelConfig,
        args,
        grad_reduce_in_fp32=True,
        bucket_size=args.ddp_bucket_size,
    )
    model = []
    for index, chunk in enumerate(chunks):
        for parameter in chunk.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        module = Float16Module(config, chunk) if args.bf16 else chunk
        model.append(
            distributed.DistributedDataParallel(
                config, ddp_config, module, disable_bucketing=index > 0, pg_collection=groups
            )
        )
    config.finalize_model_grads_func = distributed.finalize_model_grads
    if args.overlap_grad_reduce:
        config.no_sync_func = [chunk.no_sync for chunk in model] if len(model) > 1 else model[0].no_sync
    return model


def build_optimizer(model: list[Any], args: argparse.Namespace, config: Any, groups: Any) -> Any:
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    settings = _config(OptimizerConfig, args, params_dtype=config.params_dtype, log_num_zeros_in_grad=True)
    return get_megatron_optimizer(
        settings, model, use_gloo_process_groups=groups.intra_dp_cp_gloo is not None, pg_collection=groups
    )


def build_schedule(optimizer: Any, args: argparse.Namespace) -> Any:
    """The learning-rate schedule, counted in steps."""
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    decay = args.lr_decay_iters or args.train_iters
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=args.lr,
        min_lr=args.min_lr,
        lr_warmup_steps=args.lr_warmup_fraction * decay if args.lr_warmup_fraction else args.lr_warmup_iters,
        lr_decay_steps=decay,
        lr_decay_style=args.lr_decay_style,
        start_wd=args.weight_decay,
        end_wd=args.weight_decay,
        wd_incr_steps=args.train_iters,
        wd_incr_style="constant",
    )
