"""`megatron-det selftest`: the guarantees, tried on this machine's devices."""
