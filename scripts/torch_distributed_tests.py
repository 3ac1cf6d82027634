"""Run the CPU tests of `torch.testing._internal.distributed.distributed_test` on `det_gloo`. Needs `expecttest`.

The tests believe that they run on gloo, which decides what they skip. Exits 1 if one fails.
"""

import argparse
import collections
import inspect
import multiprocessing
import os
import re
import sys
import tempfile
import time
from multiprocessing.connection import wait
from typing import Any

SECONDS = 120
#: The documented differences from gloo, by the text of the test's error.
EXPECTED = {
    "refused": r"ReduceOp\.PRODUCT on|only dense tensors",
    "reworded": r'does not match "On rank .* did not complete|\'det_gloo\' != \'gloo\'',
}


def run(cases: Any, name: str, size: int) -> tuple[str, str]:
    """The outcome of one test, and the end of its traceback."""
    from torch.testing._internal import common_distributed as common
    from torch.testing._internal.distributed.distributed_test import Barrier

    context = multiprocessing.get_context("fork")
    common.initialize_temp_directories()
    Barrier.init()
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe() for _ in range(size)]
        ranks = [
            context.Process(target=quietly, args=(cases._run, rank, name, f"{folder}/store", pipe))
            for rank, (_, pipe) in enumerate(pipes)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + SECONDS
        while time.monotonic() < deadline and not any(process.exitcode for process in ranks):
            if not (running := [process.sentinel for process in ranks if process.is_alive()]):
                break
            wait(running, 1)
        codes = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
    common.cleanup_temp_dir()
    errors = "\n".join(pipe.recv() for pipe, _ in pipes if pipe.poll())
    if codes == [0] * size:
        return "passed", ""
    if set(codes) & {skip.exit_code for skip in common.TEST_SKIPS.values()}:
        return "skipped", ""
    known = [outcome for outcome, text in EXPECTED.items() if re.search(text, errors)]
    return (known[0], "") if known else ("failed", errors[-700:] or f"exit codes {codes}")


def quietly(function: Any, *args: Any) -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    function(*args)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the tests' names")
    parser.add_argument("--nproc", type=int, default=3, help="the tests on subgroups need 8")
    args = parser.parse_args()
    os.environ.update(
        BACKEND="gloo", WORLD_SIZE=str(args.nproc), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1"
    )
    import torch.distributed as dist
    from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

    import megatron_det

    class Cases(TestDistBackend, DistributedTest._DistTestBase):
        pass

    megatron_det.register_backends()
    initialise = dist.init_process_group
    dist.init_process_group = lambda backend, **options: initialise("det_gloo", **options)  # type: ignore[assignment,misc]
    totals = collections.Counter[str]()
    for name, test in inspect.getmembers(Cases):
        if not (name.startswith("test_") and re.search(args.pattern, name)) or hasattr(
            test, "__unittest_skip__"
        ):
            continue
        if re.search(r"@skip_if_(no|lt_x)_gpu", inspect.getsource(test)):
            continue
        outcome, error = run(Cases, name, args.nproc)
        totals[outcome] += 1
        print(f"{outcome:9}{name}", *[error] * bool(error), sep="\n", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in totals.most_common()))
    return int(totals["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
