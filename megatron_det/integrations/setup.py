"""Setting up a run."""

import argparse
import os

from megatron_det import determinism
from megatron_det.compat.cpu import portable_cpu
from megatron_det.guarantee import Guarantee


def prepare_environment(args: argparse.Namespace) -> None:
    """Refuse what breaks the guarantee, and set the defaults that the ranks will inherit."""
    if Guarantee.of(args):
        report = determinism.check(args)
        report.raise_if_refused()
        os.environ.update(report.defaults)
    if getattr(args, "portable_cpu", False):
        portable_cpu.enable()
