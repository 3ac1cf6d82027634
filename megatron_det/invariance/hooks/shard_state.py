"""What Megatron keeps for each tensor-parallel rank, where one process stands for several. For 0.16 to 0.21."""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from megatron_det.compat import stack
from megatron_det.compat.megatron import parallel_state, random_state
from megatron_det.compat.patches import Patches
from megatron_det.invariance import models

_OVERRIDES = {"tp": "TENSOR_MODEL", "expt_tp": "EXPERT_TENSOR", "ep": "EXPERT_MODEL"}
_FLAGS = {
    "megatron.core.tensor_parallel.random": ("IS_CHECKPOINTING",),
    "transformer_engine.pytorch.distributed": (
        *(
            "_USE_REENTRANT_ACTIVATION_RECOMPUTE",
            "_IN_ACTIVATION_RECOMPUTE_REGION",
            "_ACTIVATION_RECOMPUTE_PHASE",
        ),
        *("_FP8_ACTIVATION_RECOMPUTE_ENABLED", "_FP8_ACTIVATION_RECOMPUTE_PHASE"),
    ),
}


class Globals:
    """One shard's global groups, scratch buffer, open NVTX ranges, recompute flags, FP8 state and generators."""

    def __init__(self, groups: Mapping[str, Any]) -> None:
        from megatron.core import parallel_state as module
        from megatron.core import utils

        self._values: dict[tuple[Any, str], Any] = {
            (module, name): value for name, value in parallel_state.by_global(groups).items()
        }
        for axis in (_OVERRIDES[name] for name in _OVERRIDES.keys() & groups.keys()):
            self._values |= {
                (module, f"_MPU_{axis}_PARALLEL_{what}"): None for what in ("RANK", "WORLD_SIZE")
            }
        self._values[module, "_GLOBAL_MEMORY_BUFFER"] = module.GlobalMemoryBuffer()
        if hasattr(utils, "_nvtx_range_messages"):
            self._values[utils, "_nvtx_range_messages"] = []
        for path, flags in _FLAGS.items():
            owner = sys.modules.get(path)
            self._values |= {(owner, name): getattr(owner, name) for name in flags if hasattr(owner, name)}
        names = ("transformer_engine.pytorch.quantization", "transformer_engine.pytorch.fp8")
        if engine := next(filter(None, map(sys.modules.get, names)), None):
            manager = (
                engine.FP8GlobalStateManager
            )  # one object in later versions, and constants' names before
            kept = (name for name in vars(manager) if name.isupper() or name == "quantization_state")
            self._values |= {(manager, name): copy.copy(getattr(manager, name)) for name in kept}
        self._restore_generators: Callable[[], None] | None = None

    def take_generators(self, saved: Callable[[], None] | None = None) -> None:
        """Go on from the states that the generators have now, or that `save_generators` saved."""
        self._restore_generators = saved or save_generators()

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        restore, outside = save_generators(), _pointed_at()
        with Patches() as patches:
            for (module, name), value in self._values.items():
                patches.set(module, name, value)
            if self._restore_generators:
                self._restore_generators()
            try:
                yield
            finally:
                self._values = {(module, name): getattr(module, name) for module, name in self._values}
                self.take_generators(save_generators(outside))
                restore()


def _held() -> list[torch.Generator]:
    """A tracker for CUDA graphs holds generators, which advance in place, and its `fork` points the device's at one."""
    tracker = random_state.tracker_in_use()
    return [
        each
        for each in ((tracker and tracker.get_states()) or {}).values()
        if isinstance(each, torch.Generator)
    ]


def _default() -> Any:
    return torch.cuda.default_generators[stack.device().index or 0]


def _pointed_at() -> list[torch.Generator]:
    return [_default().graphsafe_get_state()] if _held() else []


def save_generators(outside: Sequence[torch.Generator] = ()) -> Callable[[], None]:
    """With the tracker's own fields, since a shard may be inside its `fork`, which will return to `outside`."""
    host = torch.get_rng_state()
    device = torch.cuda.get_rng_state() if torch.cuda.is_available() else None
    tracker, pointed_at = random_state.tracker_in_use(), _pointed_at()
    fields = {name: copy.copy(value) for name, value in vars(tracker).items()} if tracker else {}
    values = [(each, each.get_state()) for each in (*_held(), *outside)]

    def restore() -> None:
        for generator in pointed_at:
            _default().graphsafe_set_state(generator)
        for generator, value in values:
            generator.set_state(value)
        torch.set_rng_state(host)
        if device is not None:
            torch.cuda.set_rng_state(device)
        for name, value in fields.items():
            setattr(tracker, name, copy.copy(value))

    return restore


def hook_models(build: Callable[[Any, Callable[..., Any], dict[str, Any]], None], patches: Patches) -> None:
    """Have `build(model, construct, arguments)` stand in for the constructors of Megatron's language models."""
    from megatron.core.models import gpt, mamba

    for kind in (gpt.GPTModel, mamba.MambaModel, *mamba.MambaModel.__bases__):
        if kind.__name__ in models.COVERED:
            _hook_model(kind, build, patches)


def _hook_model(kind: Any, build: Callable[..., None], patches: Patches) -> None:
    initialise = kind.__init__
    if "config" not in (
        names := list(inspect.signature(initialise).parameters)[1:]
    ):  # it only passes them on
        names = list(inspect.signature(kind.__base__.__init__).parameters)[1:]

    def construct(**arguments: Any) -> Any:
        model = kind.__new__(kind)
        initialise(model, **arguments)
        return model

    def hooked(model: Any, *args: Any, **kwargs: Any) -> None:
        if type(model) is kind:
            build(model, construct, dict(zip(names, args, strict=False), **kwargs))
        else:
            initialise(model, *args, **kwargs)

    patches.set(kind, "__init__", hooked)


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
