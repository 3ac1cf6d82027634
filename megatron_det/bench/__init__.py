"""The benchmarks: what the collectives cost, and what each guarantee adds to a training step."""
