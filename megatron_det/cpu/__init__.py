"""Megatron and Transformer Engine without a GPU."""
