"""`--layout-invariant` on a script built on `megatron.training`."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_det.checkpoints import metadata_file, save_folder, sharded
from megatron_det.compat.megatron import scripts
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError
from megatron_det.invariance import batches, reference

_Call = Callable[[], Any]

_STAGES = (
    *(
        "pipeline_model_parallel_size",
        "virtual_pipeline_model_parallel_size",
        "pipeline_model_parallel_layout",
    ),
    *("tensor_model_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "use_distributed_optimizer"),
)
_BUCKETS = ("overlap_grad_reduce", "ddp_bucket_size", "ddp_num_buckets")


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


def check_validated(args: Any, parsed: Any) -> None:
    """Refuse what `LayoutInvariance` would, before the model is built, and settle `--reference-layout current`."""
    batches.check_grid(args.gradient_grid or 0)
    if not (args.global_batch_size and hasattr(args, "data_parallel_size")):
        return
    layout, size = reference.settle(args, parsed), args.data_parallel_size
    if getattr(args, "virtual_pipeline_model_parallel_size", None):
        microbatches, stages = reference.Launch.of(args).microbatches, args.pipeline_model_parallel_size
        batches.check_data_parallel_size(size, microbatches, multiple=stages, reference=layout)
    if (layout.dp or size) % size and getattr(args, "iterations_to_skip", None):
        raise DeterminismError(
            "--iterations-to-skip skips the same number of microbatches on each rank, and here they have unequal "
            f"numbers. Use a data-parallel size that divides {layout.dp}."
        )


def check_resume(folder: Path, then: Mapping[str, Any], args: Any) -> None:
    """Refuse a layout that the checkpoint's format cannot serve. `then` has the settings that it was saved with."""
    sharding = sharded.sharding_of(folder)
    with_optimizer = then.get("use_distributed_optimizer") and not args.no_load_optim
    fixed: Sequence[str] = _STAGES if sharding == "torch" else ()
    if with_optimizer and sharding not in ("torch", "fully_reshardable"):
        fixed = _STAGES + _BUCKETS
    now = metadata_file.settings(args)
    if fixed and sharding != "torch":  # the settings have the reference layout's sizes, and not the launch's
        sizes, saved = [name for name in fixed if name.endswith("_size")], sharded.saved_arguments(folder)
        then = {**then, **{name: saved[name] for name in sizes if name in saved}}
        now |= {name: getattr(args, name, None) for name in sizes}
    if changed := [
        f"{name} was {then[name]}" for name in fixed if then.get(name, now.get(name)) != now.get(name)
    ]:
        raise DeterminismError(
            f"{folder} is in a format that ties it to its layout ({sharding}), where {', '.join(changed)}. Resume "
            "on that layout under --layout-invariant, and save once."
        )


@dataclasses.dataclass(frozen=True)
class _Sampler:
    """Stands in for Megatron's sampler where a rank plays several virtual ranks."""

    samples: range
    global_batch_size: int
    micro_batch_size: int
    microbatches: Sequence[int]

    def __len__(self) -> int:
        return self.samples.stop

    def __iter__(self) -> Iterator[list[int]]:
        size = self.micro_batch_size
        for start in range(0, len(self.samples) - self.global_batch_size + 1, self.global_batch_size):
            yield from (list(self.samples[start + n * size :][:size]) for n in self.microbatches)


class InvariantScript:
    """Each public method is a hook around the function of that name in `megatron.training`."""

    def __init__(self) -> None:
        self._args: Any = None
        self._invariance: Any = None
        self._checkpoint: tuple[Path, Mapping[str, Any]] | None = None
        self._has_its_data = self._pads_the_vocabulary = False

    def install(self, patches: Patches) -> None:
        """From within `validate_args`, since only then is it known that the script asks for it."""
        for name in (
            *("setup_model_and_optimizer", "load_checkpoint"),
            *("build_train_valid_test_data_loaders", "train_step", "evaluate", "calc_params_l2_norm"),
        ):
            scripts.hook(patches, name, getattr(self, name))
        sharded.load_any_optimizer(patches)

    def validate_args(self, call: _Call, given: dict[str, Any]) -> Any:
        args = self._args = given["args"]
        check_parsed(parsed := copy.copy(args))
        args.dist_ckpt_optim_fully_reshardable = True  # the one form that any layout can load
        result = call()
        self._pads_the_vocabulary = not getattr(parsed, "padded_vocab_size", None)
        folders = save_folder.of_a_script(args, args.load, getattr(args, "ckpt_step", None))
        if folders and not args.finetune and (metadata := metadata_file.read(folders[0])):
            self._checkpoint = folders[0], metadata["settings"]
            metadata_file.adopt_grid(metadata, args)
        if args.gradient_grid is None:
            args.gradient_grid = batches.DEFAULT_GRID
        check_validated(args, parsed)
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
            reference_layout=args.reference_layout,
        )
        with self._invariance.initialising(
            sequence_parallel=getattr(args, "reference_sequence_parallel", None),
            vocab_multiple=args.make_vocab_size_divisible_by if self._pads_the_vocabulary else 1,
        ):
            model, optimizer, *rest = call()
        if optimizer is not None:
            self._invariance.attach(model, optimizer)
        return model, optimizer, *rest

    def load_checkpoint(self, call: _Call, given: dict[str, Any]) -> Any:
        if self._checkpoint and given.get("optimizer") is not None:
            check_resume(*self._checkpoint, self._args)
        return call()

    def build_train_valid_test_data_loaders(self, call: _Call, given: dict[str, Any]) -> Any:
        loaders = call()
        if loaders[0] is not None and self._reorders():
            samples = scripts.samples_left(loaders[0])
            if samples is None:
                return loaders
            sizes = self._args.global_batch_size, self._args.micro_batch_size
            vars(loaders[0])["batch_sampler"] = _Sampler(samples, *sizes, self._invariance.microbatches)
        self._has_its_data = True
        return loaders

    def train_step(self, call: _Call, given: dict[str, Any]) -> Any:
        if not self._has_its_data and self._reorders():
            raise DeterminismError(
                f"A replay of --reference-layout {self._args.reference_layout} must choose each rank's samples, "
                "and this script does not read them through Megatron's sampler. Use --dataloader-type single."
            )
        step = self._args.curr_iteration if given.get("iteration") is None else given["iteration"]
        schedule = given["forward_backward_func"]

        def forward_backward(**arguments: Any) -> Any:
            if self._reorders():  # Megatron has counted on equal shares
                del arguments["num_microbatches"]
            return self._invariance.forward_backward(schedule, step, **arguments)

        given["forward_backward_func"] = forward_backward
        return call()

    def evaluate(self, call: _Call, given: dict[str, Any]) -> Any:
        numbers = itertools.count()

        def choose(original: _Call, _: dict[str, Any]) -> Any:
            evaluate = functools.partial(self._invariance.evaluate, original())
            return lambda **arguments: evaluate(next(numbers), **arguments)

        with Patches() as patches:
            scripts.hook(patches, "get_forward_backward_func", choose)
            return call()

    def calc_params_l2_norm(self, call: _Call, given: dict[str, Any]) -> float:
        return self._invariance.params_norm()

    def _reorders(self) -> bool:
        return not isinstance(self._invariance.microbatches, range)
