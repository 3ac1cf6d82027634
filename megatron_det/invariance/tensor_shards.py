"""Several of the reference layout's tensor-parallel shards on one rank.

Each shard is a whole `GPTModel`, built and run as its own rank would build and run it. So every kernel gets the
reference layout's shapes, in Megatron's layers and Transformer Engine's alike, and no arithmetic is copied.
"""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError
from megatron_det.invariance.hooks import ddp, language_models, shard_state, tp_sizes
from megatron_det.invariance.hooks.threads import Threads
from megatron_det.invariance.shard_groups import ShardGroup


class Shards:
    """The `count` shards of this rank, over all of its pipeline chunks."""

    def __init__(self, groups: Any, count: int) -> None:
        self.count, self.current = count, 0
        self._real, self._threads = groups, Threads(count, self.context)
        self._groups = [
            {
                name: ShardGroup(getattr(groups, name), index, count, self._threads)
                for name in shard_state.GROUPS
            }
            for index in range(count)
        ]
        self._globals = [shard_state.Globals(each) for each in self._groups]

    @contextlib.contextmanager
    def context(self, index: int) -> Iterator[None]:
        with Patches() as patches, self._globals[index].in_place():
            patches.set(self, "current", index)
            yield

    def run(self, work: Callable[[int], Any]) -> list[Any]:
        for each in self._globals:
            each.take_generators()
        return self._threads.run(work)

    def hook_construction(
        self, sequence_parallel: bool | None, vocab_multiple: int, patches: Patches
    ) -> None:
        """A `GPTModel` that is built now becomes a `TensorShards`."""

        def build(model: Any, construct: Callable[..., Any], given: dict[str, Any]) -> None:
            real, size = given["config"], self._real.tp.size() * self.count
            split = real.sequence_parallel if sequence_parallel is None else sequence_parallel
            config = copy.copy(real)
            vars(config).update(tp_sizes.sizes_at(real, size, split))
            vocab_size = tp_sizes.padded(given["vocab_size"], vocab_multiple * size)
            collection = given.get("pg_collection") or self._real

            def shard(index: int) -> Any:
                groups = copy.copy(collection)
                vars(groups).update(self._groups[index])
                return construct(
                    **given | {"config": config, "pg_collection": groups, "vocab_size": vocab_size}
                )

            built = self.run(shard)
            model.__class__ = TensorShards
            TensorShards.__init__(model, built, self, real, collection)

        shard_state.hook_models(build, patches)
        shard_state.allow_duplicates(patches)

    def attach(self, model: Sequence[Any], patches: Patches) -> None:
        """Have each shard take part in the sums over tensor-parallel ranks that end a step."""
        if any(len(language_models.roots_of(chunk)) != self.count for chunk in model):
            raise DeterminismError(
                "Below the reference layout's TP size, the model must be a GPTModel that was built under "
                "initialising(). Build it there, or run at that size."
            )

        if ddp.reduces_in_two_stages(model[0]):
            raise DeterminismError(
                "Below the reference layout's TP size, use one distributed optimizer instance."
            )

        def for_each_shard(
            group: str, keyword: str, original: Callable[..., Any], *_: Any, **given: Any
        ) -> None:
            def on_shard(index: int) -> None:
                roots = [language_models.roots_of(chunk)[index] for chunk in model]
                chunks = [
                    types.SimpleNamespace(
                        ddp_config=model[0].ddp_config,
                        named_parameters=root.named_parameters,
                        modules=root.modules,
                    )
                    for root in roots
                ]
                takes_the_group = group == "tp" or keyword in given  # before 0.21, the router reads a global
                original(
                    chunks,
                    roots[0].config,
                    **{keyword: self._groups[index][group]} if takes_the_group else {},
                )

            self.run(on_shard)

        for name, group, keyword in (
            ("_allreduce_non_tensor_model_parallel_grads", "tp", "tp_group"),
            ("_update_router_expert_bias", "tp_dp_cp", "tp_dp_cp_group"),
        ):
            ddp.replace_in_finalize(model, name, functools.partial(for_each_shard, group, keyword), patches)
        shard_state.allow_duplicates(patches)


class TensorShards(nn.Module):
    """One pipeline chunk. To DDP, the schedules and the checkpoints it is one model at this launch's TP size."""

    def __init__(self, models: Sequence[nn.Module], shards: Shards, config: Any, groups: Any) -> None:
        super().__init__()
        for index, model in enumerate(models):
            self.add_module(str(index), model)
        self.config, self.pg_collection, self._shards = config, groups, shards
        self._models: tuple[Any, ...] = tuple(models)
        self._splits_the_sequence: bool = self._models[0].config.sequence_parallel
        self._received: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        """Which stage it is, and the like, is the same in each shard."""
        modules = vars(self).get("_modules", {})
        if name in modules or "0" not in modules:
            return super().__getattr__(name)
        return getattr(modules["0"], name)

    def set_input_tensor(self, tensor: Any) -> None:
        self._received = tensor[0] if isinstance(tensor, list) else tensor

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        received, self._received = self._received, None
        grad = torch.is_grad_enabled()
        return _EachShard.apply(self, args, kwargs, grad, received, torch.empty(0, requires_grad=grad))

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The checkpoint is that of the reference layout."""
        found: dict[str, Any] = {}
        for index, model in enumerate(self._models):
            with self._shards.context(index):
                own = model.sharded_state_dict(prefix, *args, **kwargs)
            found |= {f"{prefix}{index}.{name.removeprefix(prefix)}": value for name, value in own.items()}
        return found

    def state_dict_for_save_checkpoint(self, prefix: str = "", keep_vars: bool = False) -> Any:
        return self.state_dict(prefix=prefix, keep_vars=keep_vars)

    def split(self, tensor: Tensor, *, between_stages: bool) -> list[Tensor]:
        """Each shard's own copy of its part."""
        count = len(self._models)
        parts = tensor.chunk(count) if between_stages and self._splits_the_sequence else [tensor] * count
        return [part.detach().clone() for part in parts]

    def join(self, parts: Sequence[Any], *, between_stages: bool) -> Tensor:
        if not between_stages and parts[0].dim() != 2:
            raise DeterminismError(
                "Below the reference layout's TP size, the model has to compute the loss, since each shard has "
                "only part of the logits. Pass it `labels`, or run at that size."
            )
        return torch.cat(list(parts)) if between_stages and self._splits_the_sequence else parts[0].clone()


class _EachShard(torch.autograd.Function):
    """The shards' graphs stay apart, so that each one's backward pass can wait for the others in its own thread."""

    @staticmethod
    def forward(ctx: Any, chunk: Any, args: Any, kwargs: Any, grad: bool, received: Any, _: Tensor) -> Tensor:
        inputs: list[Any] = [None] * chunk._shards.count
        if received is not None:
            inputs = [part.requires_grad_(grad) for part in chunk.split(received, between_stages=True)]

        def forward(index: int) -> Tensor:
            chunk._models[index].set_input_tensor(inputs[index])
            return chunk._models[index](*args, **kwargs)

        with torch.set_grad_enabled(grad):
            outputs = chunk._shards.run(forward)
        ctx.state = chunk, inputs, outputs
        return chunk.join(outputs, between_stages=not chunk.post_process)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        chunk, inputs, outputs = vars(ctx).pop("state")
        gradients = chunk.split(gradient, between_stages=not chunk.post_process)
        chunk._shards.run(lambda index: torch.autograd.backward(outputs[index], gradients[index]))
        sent = None if inputs[0] is None else chunk.join([each.grad for each in inputs], between_stages=True)
        return None, None, None, None, sent, None
