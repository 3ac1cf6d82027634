"""Seeds that are a function of names and positions, and of nothing that ran before."""

import hashlib


def derive_seed(*parts: int | str) -> int:
    """A 62-bit seed, the same in every process. There is room above it for Megatron's rank offsets."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little") >> 2
