"""`megatron-det pretrain`: the built-in trainer."""

from collections.abc import Sequence

from megatron_det.launch.pretrain import pretrain
from megatron_det.runtime import request
from megatron_det.runtime.flags import split_flags
from megatron_det.trainer.arguments import parse_arguments


def main(argv: Sequence[str]) -> int:
    args = parse_arguments([*argv, *request.flags()])
    request.say_if_moved(split_flags(argv)[0].run_dir, args.run_dir)
    return pretrain(args)
