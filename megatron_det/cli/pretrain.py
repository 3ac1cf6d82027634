"""`megatron-det pretrain`: the built-in trainer."""

from collections.abc import Sequence

from megatron_det.training.arguments import parse_arguments
from megatron_det.training.pretrain import pretrain


def main(argv: Sequence[str]) -> int:
    return pretrain(parse_arguments(argv))
