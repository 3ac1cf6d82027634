"""`megatron-det bench record`."""

import argparse
import dataclasses
from collections.abc import Sequence

from megatron_det.bench import plan
from megatron_det.cli import DIFFERS, HOLDS
from megatron_det.cli.output import parser_for, print_json, print_table
from megatron_det.compat import stack
from megatron_det.errors import InputError
from megatron_det.guarantee import Guarantee
from megatron_det.launch import launcher
from megatron_det.runtime import setup
from megatron_det.runtime.flags import add_nproc
from megatron_det.runtime.settings import RunSettings

MOST_KERNELS = 20
_LAYERS = 4, 1  # Megatron sizes its tracker of auxiliary losses by the process's first model
_SMALL = "--hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 1 --bf16"
_RECIPES = {"dense": _SMALL, "moe": f"{_SMALL} --moe-ffn-hidden-size 16"}

_DESCRIPTION = """\
Count the kernels and host waits that the run record adds to a step on a GPU, for a dense and an MoE
model of two sizes. It runs on CPUs, and times nothing. The flags of `megatron-det pretrain` override
the models'."""

_EPILOG = f"""\
Exit status: 0 it adds no wait and at most {MOST_KERNELS} kernels, 1 it adds more, 2 unusable input.

Example:
  megatron-det bench record --num-layers 1"""


def main(argv: Sequence[str]) -> int:
    parser = parser_for("bench record", _DESCRIPTION, _EPILOG, usage="%(prog)s [--nproc N] [--json] [FLAGS]")
    add_nproc(parser)
    args, overrides = parser.parse_known_args(argv)
    ranks, variant = launcher.world_size(args.nproc), plan.Variant(Guarantee.MODE)
    models = {}
    for recipe, small in _RECIPES.items():
        for layers in _LAYERS:
            flags = [*small.split(), "--num-layers", str(layers), *overrides]
            model = plan.trainer_flags(recipe, flags, variant, "cpu", ranks)
            models[recipe, model.num_layers] = model
    if stack.gpu_in_use():
        raise InputError("bench record counts on CPUs. Hide the GPUs with CUDA_VISIBLE_DEVICES=.")
    setup.prepare_environment(RunSettings.of(model))
    return launcher.run_job(_report, (models, args.json), args.nproc, backend=None)


def _report(models: dict[tuple[str, int], argparse.Namespace], as_json: bool) -> int:
    import torch.distributed as dist

    from megatron_det.bench.record import measure

    dist.init_process_group("gloo")
    results = dict(sorted((name, measure(model)) for name, model in models.items()))
    holds = all(
        each.added.host_waits <= 0 and each.added.kernels <= MOST_KERNELS for each in results.values()
    )
    if dist.get_rank() == 0 and as_json:
        rows = [
            {"recipe": recipe, "layers": layers, **dataclasses.asdict(result)}
            for (recipe, layers), result in results.items()
        ]
        print_json({"holds": holds, "ranks": dist.get_world_size(), "results": rows})
    elif dist.get_rank() == 0:
        print(f"Counts for one step on rank 0 of {dist.get_world_size()}\n")
        print_table(
            ["recipe", "layers", "parameter tensors", "kernels", "the record adds", "host waits", "it adds"],
            (
                [
                    *name,
                    r.tensors,
                    r.without.kernels,
                    r.added.kernels,
                    r.without.host_waits,
                    r.added.host_waits,
                ]
                for name, r in results.items()
            ),
        )
    return HOLDS if holds else DIFFERS
