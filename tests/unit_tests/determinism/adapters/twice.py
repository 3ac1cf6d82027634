"""Usage: twice.py SCRIPT FLAGS FLAGS. Two runs in one process. Each prints what it has left patched."""

import json
import os
import runpy
import sys

import torch.distributed as dist

import megatron_det
from megatron_det import cli
from megatron_det.compat.megatron import scripts
from tests.unit_tests.determinism.adapters.faults import functions, our_wrappers

megatron_det.register_backends()  # for good, as torch has it. Their patches act only on their own groups.
script, *runs = sys.argv[1:]
for flags in runs:
    before = set().union(*map(our_wrappers, functions().values()))
    sys.argv = [script, *flags.split()]
    if script == "pretrain":
        assert cli.main(sys.argv) == 0
    else:
        sys.path.insert(0, os.path.dirname(script))
        if "--callback" not in sys.argv:
            megatron_det.attach()
        runpy.run_path(script, run_name="__main__")
        megatron_det.detach()
    left = [name for name, each in functions().items() if our_wrappers(each) - before]
    print("\npatched:", json.dumps(left))
    # The trainers' own globals are the program's to clear.
    if script.endswith("pretrain_script.py"):
        scripts._module("training").destroy_global_state()
    if dist.is_initialized():
        dist.destroy_process_group()
