"""Collectives whose floating-point sums have one specified order."""

from megatron_det.collectives.backends import register_backends
from megatron_det.collectives.functional import all_reduce, reduce_scatter
from megatron_det.collectives.group import is_fixed_order
from megatron_det.collectives.observers import Observer, Operation, observe
from megatron_det.collectives.order_check import OrderCheck, check_order
from megatron_det.collectives.work import CollectiveError

__all__ = [
    "CollectiveError",
    "Observer",
    "Operation",
    "OrderCheck",
    "all_reduce",
    "check_order",
    "is_fixed_order",
    "observe",
    "reduce_scatter",
    "register_backends",
]
