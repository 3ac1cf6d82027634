"""`megatron-det pretrain`: the built-in trainer."""

from collections.abc import Sequence

from megatron_det.trainer.arguments import parse_arguments
from megatron_det.trainer.pretrain import pretrain


def main(argv: Sequence[str]) -> int:
    return pretrain(parse_arguments(argv))
