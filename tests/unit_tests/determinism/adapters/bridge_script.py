"""The config of examples/bridge.py, changed by flags with Megatron's names. With --callback it passes ours on."""

import argparse
import runpy
import sys
from pathlib import Path

from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

import megatron_det

# Flag: the section and the field that it sets, and its type.
FLAGS = {
    "--train-iters": ("train", "train_iters", int),
    "--exit-interval": ("train", "exit_interval", int),
    "--exit-signal-handler": ("train", "exit_signal_handler", bool),
    "--save": ("checkpoint", "save", str),
    "--load": ("checkpoint", "load", str),
    "--save-interval": ("checkpoint", "save_interval", int),
    "--overlap-grad-reduce": ("ddp", "overlap_grad_reduce", bool),
    "--ddp-bucket-size": ("ddp", "bucket_size", int),
    "--hybrid-context-parallel": ("model", "hybrid_context_parallel", bool),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--callback", action="store_true")
    for flag, (_, _, kind) in FLAGS.items():
        parser.add_argument(flag, dest=flag, **({"action": "store_true"} if kind is bool else {"type": kind}))
    args, ours = parser.parse_known_args()
    assert args.callback or not ours, ours
    config = runpy.run_path(str(Path(__file__).parents[4] / "examples/bridge.py"))["config"]
    for flag, (section, name, _) in FLAGS.items():
        if value := vars(args)[flag]:
            setattr(getattr(config, section), name, value)
    del sys.argv[1:]
    pretrain(config, forward_step, callbacks=[megatron_det.BridgeCallback(*ours)] if args.callback else None)
