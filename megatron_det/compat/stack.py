"""Getting torch and Megatron ready to run on this machine."""


def prepare() -> None:
    """Import Megatron, with the CPU layer when there is no GPU, and mend its known faults. Idempotent."""
