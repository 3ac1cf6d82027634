"""Our own arithmetic, as pure functions: the ordered sum, the digest, fixed point and seeds."""
