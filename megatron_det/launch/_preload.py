"""Imported once by the fork server, so that each rank of a CPU test starts with Megatron loaded."""

from megatron_det.compat.stack import preload

preload()
