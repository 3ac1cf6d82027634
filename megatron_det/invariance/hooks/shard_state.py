"""What Megatron keeps for each tensor-parallel rank, where one process stands for several. For 0.16 to 0.21."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from megatron_det.compat.megatron import parallel_state, random_state
from megatron_det.compat.patches import Patches

GROUPS = ("tp", "expt_tp", "tp_cp", "tp_ep", "tp_dp_cp")
"""The groups that the model uses and that span tensor-parallel ranks. In each, those ranks are neighbours."""
_OVERRIDES = [
    f"_MPU_{axis}_PARALLEL_{what}"
    for axis in ("TENSOR_MODEL", "EXPERT_TENSOR")
    for what in ("RANK", "WORLD_SIZE")
]


class Globals:
    """One shard's global groups, scratch buffer, open NVTX ranges and generators."""

    def __init__(self, groups: Mapping[str, Any]) -> None:
        from megatron.core import parallel_state as module
        from megatron.core import utils
        from megatron.core.tensor_parallel import random

        self._values = {(module, name): group for name, group in parallel_state.by_global(groups).items()}
        self._values |= {(module, name): None for name in _OVERRIDES}
        self._values[module, "_GLOBAL_MEMORY_BUFFER"] = module.GlobalMemoryBuffer()
        for owner, name, value in ((random, "IS_CHECKPOINTING", False), (utils, "_nvtx_range_messages", [])):
            if hasattr(owner, name):
                self._values[owner, name] = value
        self._restore_generators: Callable[[], None] | None = None

    def take_generators(self) -> None:
        """Go on from the states that the generators have now."""
        self._restore_generators = _save_generators()

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        restore = _save_generators()
        with Patches() as patches:
            for (module, name), value in self._values.items():
                patches.set(module, name, value)
            if self._restore_generators:
                self._restore_generators()
            try:
                yield
            finally:
                self._values = {(module, name): getattr(module, name) for module, name in self._values}
                self.take_generators()
                restore()


def _save_generators() -> Callable[[], None]:
    """With the tracker's own fields, since a shard may be inside its `fork`."""
    host = torch.get_rng_state()
    device = torch.cuda.get_rng_state() if torch.cuda.is_available() else None
    tracker = random_state.tracker_in_use()
    fields = {name: copy.copy(value) for name, value in vars(tracker).items()} if tracker else {}

    def restore() -> None:
        torch.set_rng_state(host)
        if device is not None:
            torch.cuda.set_rng_state(device)
        for name, value in fields.items():
            setattr(tracker, name, value)

    return restore


def hook_models(build: Callable[[Any, Callable[..., Any], dict[str, Any]], None], patches: Patches) -> None:
    """Have `build(model, construct, arguments)` stand in for `GPTModel`'s constructor."""
    from megatron.core.models.gpt import GPTModel

    initialise = GPTModel.__init__
    names = list(inspect.signature(initialise).parameters)[1:]

    def construct(**arguments: Any) -> Any:
        model = GPTModel.__new__(GPTModel)
        initialise(model, **arguments)
        return model

    def hooked(model: Any, *args: Any, **kwargs: Any) -> None:
        if type(model) is GPTModel:
            build(model, construct, dict(zip(names, args, strict=False), **kwargs))
        else:
            initialise(model, *args, **kwargs)

    patches.set(GPTModel, "__init__", hooked)


def allow_duplicates(patches: Patches) -> None:
    """A rank's shards each have a copy of the replicated weights, which Megatron's checkpoints do not expect."""
    _save_once(patches)
    _load_into_each(patches)


def _name(leaf: Any) -> str:
    return repr((leaf.key, leaf.global_offset, getattr(leaf, "flattened_range", None)))


def _save_once(patches: Patches) -> None:
    """A fully parallel save picks the rank that writes a tensor, and would have it write every copy."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.strategies import fully_parallel

    def keep_the_first(call: Callable[[], Any], given: dict[str, Any]) -> None:
        call()
        written = set()
        for leaf in nested_values(given["sharded_state_dict"]):
            if hasattr(leaf, "local_shape") and leaf.replica_id == 0:
                leaf.replica_id = int(_name(leaf) in written)
                written.add(_name(leaf))

    patches.wrap(fully_parallel, "distribute_main_replicas_with_precomputed_distribution", keep_the_first)


def _load_into_each(patches: Patches) -> None:
    """Shards of one rank ask for the same replicated weights, and torch's loader would fill only the first."""
    from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy as Strategy

    @patches.around(Strategy, "load")
    def load_once(load: Any, strategy: Any, wanted: Any, *args: Any, **kwargs: Any) -> Any:
        firsts = {_name(leaf): leaf for leaf in reversed(list(nested_values(wanted)))}
        loaded = load(strategy, dict(firsts), *args, **kwargs)

        def value(leaf: Any) -> Any:
            found = loaded[_name(leaf)]
            if leaf is firsts[_name(leaf)]:
                return found
            return (
                leaf.data.copy_(found)
                if hasattr(leaf, "local_shape") and leaf.data is not None
                else copy.deepcopy(found)
            )

        with torch.no_grad():
            return dict_list_map_outplace(value, wanted)
