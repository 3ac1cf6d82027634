"""torch's CPU kernels."""
