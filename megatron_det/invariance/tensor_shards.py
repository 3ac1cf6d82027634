"""Several of the reference layout's ranks on one: its tensor-parallel shards, and its CP and EP ranks.

Each shard is a whole model, built and run as its own rank would build and run it. So every kernel gets the
reference layout's shapes, in Megatron's layers and Transformer Engine's alike, and no arithmetic is copied.
"""

import contextlib
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_det.compat.classes import is_a
from megatron_det.compat.patches import Patches
from megatron_det.errors import DeterminismError
from megatron_det.invariance import twins
from megatron_det.invariance.hooks import ddp, language_models, lockstep, shard_state, threads, tp_sizes
from megatron_det.invariance.lockstep import Lockstep
from megatron_det.invariance.network import Network
from megatron_det.invariance.placement import Placement
from megatron_det.invariance.virtual_groups import VirtualGroups


class Shards:
    """The models of this rank, over all of its pipeline chunks. The first `running` run, `count` for each slot."""

    def __init__(self, groups: Any, placement: Placement, levels: Sequence[int] = ()) -> None:
        rank, whole = groups.tp_dp_cp.rank(), placement.whole
        self.count, self.running, self.current = placement.count, len(placement.running(rank)), 0
        self._real, self._placement, self._levels, roles = groups, placement, levels, placement.roles(rank)
        dense = [role.rank % whole.tp for role in roles]
        experts = [role.expert_rank % whole.expert_shards for role in roles]
        self.originals = [(dense.index(t), experts.index(e)) for t, e in zip(dense, experts, strict=True)]
        self.reference_ranks = [role.rank for role in roles] if placement.is_in_lockstep else dense
        self.order = placement.order(rank)
        self._threads = threads.Threads(len(roles), self.context)
        virtual, network = VirtualGroups(groups, placement, levels), Network(self._threads, groups.tp_dp_cp)
        self._groups = [virtual.of_a_model(index, role, network) for index, role in enumerate(roles)]
        self._globals = [shard_state.Globals(each) for each in self._groups]
        self._gradients: list[list[tuple[Any, Tensor]]] = [[] for _ in roles]
        self.lockstep = Lockstep(groups, placement, virtual) if placement.is_in_lockstep else None

    def group(self, name: str) -> Any:
        """That of the shard that is running."""
        return self._groups[self.current].get(name, getattr(self._real, name))

    @contextlib.contextmanager
    def context(self, index: int) -> Iterator[None]:
        with (
            Patches() as patches,
            self._globals[index].in_place(),
            twins.accumulating_in(self._gradients[index]),
        ):
            patches.set(self, "current", index)
            yield

    def run(self, work: Callable[[int], Any], count: int, generators: Sequence[Any] = ()) -> list[Any]:
        """`generators` are each slot's, from `save_generators`."""
        for index, each in enumerate(self._globals[:count]):
            each.take_generators(generators[index // self.count] if generators else None)
        return self._threads.run(work, count)

    def hook_construction(
        self, sequence_parallel: bool | None, vocab_multiple: int, patches: Patches
    ) -> None:
        """A language model that is built now becomes a `TensorShards`."""

        def build(model: Any, construct: Callable[..., Any], given: dict[str, Any]) -> None:
            real, size = given["config"], self._placement.whole.tp
            split = real.sequence_parallel if sequence_parallel is None else sequence_parallel
            config = copy.copy(real)
            sizes = {axis: self.group(axis).size() for axis in ("cp", "ep", "expt_tp")}
            vars(config).update(tp_sizes.sizes_at(real, size, split, **sizes, levels=self._levels))
            vocab_size = given["vocab_size"]
            if self.count > 1:
                vocab_size = tp_sizes.padded(vocab_size, vocab_multiple * size)
            collection, built = given.get("pg_collection") or self._real, list[Any]()

            def shard(index: int) -> None:
                groups = copy.copy(collection)
                vars(groups).update(self._groups[index])
                own = construct(
                    **given | {"config": config, "pg_collection": groups, "vocab_size": vocab_size}
                )
                twins.share(own, self.originals[index], built)
                built.append(own)

            self.run(shard, len(self.originals))
            for name in (
                vars(config).keys() - vars(real).keys()
            ):  # what a model has noted there for the schedule
                setattr(real, name, getattr(config, name))
            model.__class__ = TensorShards
            TensorShards.__init__(model, built, self, real, collection)

        shard_state.hook_models(build, patches)
        shard_state.allow_duplicates(patches)

    def attach(self, model: Sequence[Any], patches: Patches) -> None:
        """Have each shard take part in the sums over tensor-parallel ranks that end a step."""
        roots = [language_models.roots_of(chunk) for chunk in model]
        if any(
            len(each) != len(self.originals) or not language_models.has_shards(model[0]) for each in roots
        ):
            raise DeterminismError(
                "Below the reference layout's TP, CP or EP size, the model must be Megatron's own GPTModel or "
                "HybridModel, built under initialising(). Build it there, or run at those sizes."
            )
        if ddp.reduces_in_two_stages(model[0]):
            raise DeterminismError(
                "Below the reference layout's sizes, use one distributed optimizer instance."
            )
        patches.set(self, "_gradients", [[] for _ in self.originals])
        for each in roots:
            twins.check(each, self.originals)
            for index, gradients in enumerate(twins.add_gradients(each[: self.running])):
                self._gradients[index] += gradients
        if self.lockstep:
            lockstep.send_on(lambda: self.group("cp"), patches)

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

            with (
                Patches() as patches
            ):  # the sums are in the parameters' own `main_grad`, which the first slot has
                patches.set(self, "_gradients", [()] * self.running)
                self.run(on_shard, self.count if group == "tp" else self.running)

        for name, group, keyword in (
            ("_allreduce_non_tensor_model_parallel_grads", "tp", "tp_group"),
            ("_update_router_expert_bias", "tp_dp_cp", "tp_dp_cp_group"),
        ):
            ddp.replace_in_finalize(model, name, functools.partial(for_each_shard, group, keyword), patches)
        shard_state.allow_duplicates(patches)


@dataclasses.dataclass(frozen=True)
class _Call:
    """One slot's call of the model, with the generators and the modes under which it was made."""

    args: Any
    kwargs: Any
    generators: Callable[[], None]
    settings: Callable[[], contextlib.AbstractContextManager[Any]]


class TensorShards(nn.Module):
    """One pipeline chunk. To DDP, the schedules and the checkpoints it is one model at this launch's TP size."""

    def __init__(self, models: Sequence[nn.Module], shards: Shards, config: Any, groups: Any) -> None:
        super().__init__()
        for index in shards.order:
            self.add_module(str(index), models[index])
        self.config, self.pg_collection, self._shards = config, groups, shards
        self.reference_ranks = shards.reference_ranks
        self._models: tuple[Any, ...] = tuple(models)
        self._splits_the_sequence: bool = self._models[0].config.sequence_parallel
        self._received: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        """Which stage it is, and the like, is the same in each shard."""
        modules = vars(self).get("_modules", {})
        if name in modules or "0" not in modules:
            return super().__getattr__(name)
        return getattr(modules["0"], name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """From 0.21 on, Megatron loads a hybrid model's checkpoint only into an instance of that class."""
        first = vars(self).get("_models", (None,))[0]
        return type(first if is_a(first, "HybridModel") else self)

    def set_input_tensor(self, tensor: Any) -> None:
        self._received = tensor[0] if isinstance(tensor, list) else tensor

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        call = _Call(args, kwargs, shard_state.save_generators(), threads.settings_of_this_thread())
        if lockstep := self._shards.lockstep:
            return lockstep.threads.meet("the model", call, self._forward)[0]
        return self._forward({0: call})[0][0]

    def _forward(self, calls: Mapping[int, "_Call"]) -> dict[int, list[Tensor]]:
        received, self._received = self._received, None
        with calls[0].settings():
            grad = torch.is_grad_enabled()
            outputs = _EachShard.apply(
                self, list(calls.values()), grad, received, torch.empty(0, requires_grad=grad)
            )
        return {slot: [output] for slot, output in enumerate(outputs)}

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The checkpoint is that of the reference layout."""
        found: dict[str, Any] = {}
        for index, (model, originals) in enumerate(zip(self._models, self._shards.originals, strict=True)):
            with self._shards.context(index):
                own = model.sharded_state_dict(prefix, *args, **kwargs) if index in originals else {}
            found |= {
                f"{prefix}{index}.{name.removeprefix(prefix)}": value
                for name, value in own.items()
                if twins.original_of(name, originals) == index
            }
        return found

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        twins.fill_in(state_dict, prefix, self._shards.originals)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def state_dict_for_save_checkpoint(self, prefix: str = "", keep_vars: bool = False) -> Any:
        return self.state_dict(prefix=prefix, keep_vars=keep_vars)

    def split(self, tensor: Tensor, *, between_stages: bool) -> list[Tensor]:
        """Each shard's own copy of its part."""
        count = self._shards.count
        parts = tensor.chunk(count) if between_stages and self._splits_the_sequence else [tensor] * count
        return [part.detach().clone() for part in parts]

    def join(self, parts: Sequence[Any], *, between_stages: bool) -> Tensor:
        if not between_stages and len(parts) > 1 and parts[0].dim() != 2:
            raise DeterminismError(
                "Below the reference layout's TP size, the model has to compute the loss, since each shard has "
                "only part of the logits. Pass it `labels`, or run at that size."
            )
        return torch.cat(list(parts)) if between_stages and self._splits_the_sequence else parts[0].clone()


class _EachShard(torch.autograd.Function):
    """The shards' graphs stay apart, so that each one's backward pass can wait for the others in its own thread."""

    @staticmethod
    def forward(ctx: Any, chunk: Any, calls: list[_Call], grad: bool, received: Any, _: Tensor) -> Any:
        shards = chunk._shards
        inputs: list[Any] = [None] * shards.running
        if received is not None:
            parts = [
                part for each in received.chunk(len(calls)) for part in chunk.split(each, between_stages=True)
            ]
            inputs = [part.requires_grad_(grad) for part in parts]

        def forward(index: int) -> Tensor:
            call = calls[index // shards.count]
            chunk._models[index].set_input_tensor(inputs[index])
            return chunk._models[index](*call.args, **call.kwargs)

        with torch.set_grad_enabled(grad):
            outputs = shards.run(forward, shards.running, [call.generators for call in calls])
        ctx.state = chunk, inputs, outputs
        return tuple(_by_slot(chunk, outputs, between_stages=not chunk.post_process))

    @staticmethod
    def backward(ctx: Any, *of_slots: Tensor) -> Any:
        chunk, inputs, outputs = vars(ctx).pop("state")
        gradients = [
            part for each in of_slots for part in chunk.split(each, between_stages=not chunk.post_process)
        ]
        chunk._shards.run(
            lambda index: torch.autograd.backward(outputs[index], gradients[index]), len(outputs)
        )
        if inputs[0] is None:
            return None, None, None, None, None
        return (
            None,
            None,
            None,
            torch.cat(_by_slot(chunk, [each.grad for each in inputs], between_stages=True)),
            None,
        )


def _by_slot(chunk: Any, parts: Sequence[Tensor], *, between_stages: bool) -> list[Tensor]:
    count = chunk._shards.count
    return [
        chunk.join(parts[i : i + count], between_stages=between_stages) for i in range(0, len(parts), count)
    ]
