"""Bit-exact Megatron training, and the tools to prove it.

Importing this package has no side effects and does not import torch: names load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from megatron_det.lazy import Homes as _Homes
from megatron_det.version import __version__ as __version__

if TYPE_CHECKING:
    from megatron_det.adapters.attachment import attach as attach
    from megatron_det.adapters.attachment import data_parallel_ranks as data_parallel_ranks
    from megatron_det.adapters.attachment import detach as detach
    from megatron_det.adapters.bridge_callback import BridgeCallback as BridgeCallback
    from megatron_det.collectives import all_reduce as all_reduce
    from megatron_det.collectives import reduce_scatter as reduce_scatter
    from megatron_det.collectives import register_backends as register_backends
    from megatron_det.collectives.confinement import confined_to as confined_to
    from megatron_det.collectives.halo import halo_exchange as halo_exchange
    from megatron_det.determinism import enable_deterministic_mode as enable_deterministic_mode
    from megatron_det.errors import DeterminismError as DeterminismError
    from megatron_det.errors import DeterminismWarning as DeterminismWarning
    from megatron_det.errors import ReplicaDriftError as ReplicaDriftError
    from megatron_det.guarantee import add_determinism_args as add_determinism_args
    from megatron_det.invariance.api import LayoutInvariance as LayoutInvariance
    from megatron_det.process_groups import ProcessGroupCollection as ProcessGroupCollection
    from megatron_det.runtime.recorder import Recorder as Recorder

_HOMES = _Homes(__name__, __file__)
_MODULES = ("collectives", "determinism", "testing")

__all__ = [name for name in _HOMES if name != "BridgeCallback"]  # which needs Megatron-Bridge


def __getattr__(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}") if name in _MODULES else _HOMES.load(name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
