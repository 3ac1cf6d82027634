"""Where the first release's docs import `digest` from."""

from megatron_det.numerics.digest import digest

__all__ = ["digest"]
