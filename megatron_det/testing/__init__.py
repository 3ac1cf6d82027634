"""Helpers for bit-exact tests."""

from megatron_det.testing.ranks import RankError, run_on_ranks

__all__ = ["RankError", "run_on_ranks"]
