"""A trainer's settings, as the rules and the runtime see them."""

import argparse
import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Self

from megatron_det.guarantee import Guarantee


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Whatever the trainer calls them, settings have the names of Megatron-LM's arguments or Megatron's configs.

    The fields are those that our code acts on. The tables of rules, the record and the checkpoints take `settings`.
    """

    settings: Mapping[str, Any]

    reference_layout: str | None = None
    gradient_grid: int | None = None
    reference_sequence_parallel: bool | None = None
    run_dir: str | None = None

    world_size: int = 1
    data_parallel_size: int = 0
    """0 until the trainer has validated its settings."""
    tensor_model_parallel_size: int = 1
    pipeline_model_parallel_size: int = 1
    virtual_pipeline_model_parallel_size: int | None = None
    context_parallel_size: int = 1
    expert_model_parallel_size: int = 1
    expert_tensor_parallel_size: int | None = None
    sequence_parallel: bool = False
    use_distributed_optimizer: bool = False

    seed: int = 0
    num_experts: int = 0
    micro_batch_size: int = 1
    global_batch_size: int = 0
    iterations_to_skip: list[int] | None = None
    make_vocab_size_divisible_by: int = 1
    padded_vocab_size: int | None = None
    eval_interval: int = 0
    skip_train: bool = False
    log_num_zeros_in_grad: bool = False
    tensorboard_dir: str | None = None

    save: str | None = None
    load: str | None = None
    checkpoint: str | None = None
    """The very folder that was loaded, where a trainer has no `load`."""
    pretrained_checkpoint: str | None = None
    ckpt_step: int | None = None
    override_ckpt_iteration: int | None = None
    non_persistent_ckpt_type: str | None = None
    non_persistent_global_ckpt_dir: str | None = None
    finetune: bool = False
    no_load_optim: bool = False
    no_load_rng: bool = False
    no_save_optim: bool = False
    no_save_rng: bool = False
    use_checkpoint_opt_param_scheduler: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        names = (field.name for field in dataclasses.fields(cls)[1:])
        given = {name: settings[name] for name in names if settings.get(name) is not None}
        job = cls(settings=dict(settings), **given)
        return dataclasses.replace(job, global_batch_size=job.batch_sizes[0])

    def changed(self, changes: Mapping[str, Any]) -> Self:
        return self.of({**self.settings, **changes})

    @property
    def config(self) -> argparse.Namespace:
        """The form in which the rules take every config."""
        return argparse.Namespace(**self.settings)

    @property
    def guarantee(self) -> Guarantee:
        return Guarantee.of(self.config)

    @property
    def batch_sizes(self) -> list[int]:
        """The global batch sizes of the whole run, from the least, which is `global_batch_size`."""
        found = re.findall(
            r":(\d+(?:\.\d*)?)(K?)", str(self.settings.get("step_batch_size_schedule")).upper()
        )
        return sorted(int(float(size) * (1000 if k else 1)) for size, k in found) or [self.global_batch_size]

    @property
    def microbatches(self) -> int:
        """In one global batch."""
        return self.global_batch_size // self.micro_batch_size

    @property
    def evaluation_microbatches(self) -> int:
        size = self.settings.get("eval_global_batch_size") or self.global_batch_size
        return size // (self.settings.get("eval_micro_batch_size") or self.micro_batch_size)
