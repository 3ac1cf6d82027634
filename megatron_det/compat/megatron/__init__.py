"""Patches and readers for the parts of Megatron that have no stable interface."""
