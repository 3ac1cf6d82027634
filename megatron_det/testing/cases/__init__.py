"""Functional cases in Megatron-LM's form: reading them, launching them, and judging them. See docs/ci.md."""
