"""`--layout-invariant` on a script built on `megatron.training`."""

import functools
from collections.abc import Callable
from typing import Any

from megatron_det.compat.megatron import checkpoints, scripts
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError
from megatron_det.integrations import checkpoint_folder, checkpoint_metadata
from megatron_det.invariance import batches

_Call = Callable[[], Any]


def check_parsed(args: Any) -> None:
    """Refuse a batch that the ranks cannot share, before Megatron's own validation says less about it."""
    if not args.global_batch_size:
        raise DeterminismError(
            "Megatron's default batch size depends on the number of ranks. Pass --global-batch-size."
        )
    model_size = (
        args.tensor_model_parallel_size * args.pipeline_model_parallel_size * args.context_parallel_size
    )
    if (
        args.micro_batch_size
        and args.global_batch_size % args.micro_batch_size == args.world_size % model_size == 0
    ):
        microbatches = args.global_batch_size // args.micro_batch_size
        batches.check_data_parallel_size(args.world_size // model_size, microbatches, multiple=1)


def check_validated(args: Any) -> None:
    """Refuse what `LayoutInvariance` would, before the model is built."""
    batches.check_grid(args.gradient_grid or 0)
    if getattr(args, "virtual_pipeline_model_parallel_size", None) and hasattr(args, "data_parallel_size"):
        microbatches = args.global_batch_size // (args.micro_batch_size or 1)
        stages = args.pipeline_model_parallel_size
        batches.check_data_parallel_size(args.data_parallel_size, microbatches, multiple=stages)


class InvariantScript:
    """Each public method is a hook around the function of that name in `megatron.training`."""

    def __init__(self) -> None:
        self._args: Any = None
        self._invariance: Any = None

    def install(self, patches: Patches) -> None:
        for name in ("validate_args", "setup_model_and_optimizer", "train_step", "calc_params_l2_norm"):
            scripts.hook(patches, name, getattr(self, name))
        checkpoints.load_any_optimizer(patches)

    def validate_args(self, call: _Call, given: dict[str, Any]) -> Any:
        args = self._args = given["args"]
        check_parsed(args)
        result = call()
        if folders := checkpoint_folder.of_a_script(args, args.load, getattr(args, "ckpt_step", None)):
            checkpoint_metadata.adopt_grid(checkpoint_metadata.read(folders[0]), args)
        if args.gradient_grid is None:
            args.gradient_grid = batches.DEFAULT_GRID
        check_validated(args)
        return result

    def setup_model_and_optimizer(self, call: _Call, given: dict[str, Any]) -> Any:
        from megatron_det.invariance.api import LayoutInvariance
        from megatron_det.process_groups import ProcessGroupCollection

        args = self._args
        self._invariance = LayoutInvariance(
            given.get("pg_collection") or ProcessGroupCollection.use_mpu_process_groups(),
            seed=args.seed,
            num_microbatches=args.global_batch_size // args.micro_batch_size,
            grid=args.gradient_grid,
        )
        with self._invariance.initialising():
            model, optimizer, *rest = call()
        if optimizer is not None:
            self._invariance.attach(model, optimizer)
        return model, optimizer, *rest

    def train_step(self, call: _Call, given: dict[str, Any]) -> Any:
        step = self._args.curr_iteration if given.get("iteration") is None else given["iteration"]
        schedule = given["forward_backward_func"]
        given["forward_backward_func"] = functools.partial(self._invariance.forward_backward, schedule, step)
        return call()

    def calc_params_l2_norm(self, call: _Call, given: dict[str, Any]) -> float:
        return self._invariance.params_norm()
