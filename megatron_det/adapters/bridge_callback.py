"""Importing this module imports Megatron-Bridge."""

from megatron.bridge.training.callbacks import Callback

from megatron_det.adapters import attachment


class BridgeCallback(Callback):
    """For the `callbacks` of Bridge's `pretrain`. It attaches with `flags`, unless `run` or `attach` has."""

    def __init__(self, *flags: str) -> None:
        attachment.attach(*flags)
