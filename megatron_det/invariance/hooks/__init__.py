"""Where layout invariance reaches into Megatron and torch."""
