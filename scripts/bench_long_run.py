"""Time `diff` and `golden record` on two synthetic records of a long run, and report their peak memory.

    python scripts/bench_long_run.py [--steps 1000000]

The runs differ only in the last step, so that all of both records is read.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def write_run(folder: Path, steps: int, *, faulty: bool) -> None:
    folder.mkdir()
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "status": "finished"}))
    rng = random.Random(0)
    with open(folder / "steps.jsonl", "w") as file:
        for step in range(1, steps + 1):
            line = {name: rng.random() for name in ("lm loss", "grad-norm", "params-norm")}
            line["lm loss"] += faulty and step == steps
            digests = {name: f"{rng.getrandbits(64):016x}" for name in ("state", "aux-state")}
            file.write(json.dumps({"step": step, **line, "num-zeros": step % 999, **digests}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10**6)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_run(Path(scratch, "a"), args.steps, faulty=False)
        write_run(Path(scratch, "b"), args.steps, faulty=True)
        for words in ("diff a b", "diff a b --html page.html", "golden record a -o golden.json"):
            start = time.perf_counter()
            command = [sys.executable, "-m", "megatron_det", *words.split()]
            with subprocess.Popen(
                command, cwd=scratch, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            ) as child:
                verdict = child.stdout.read().decode().partition("\n")[0]
                usage = os.wait4(child.pid, 0)[2]
            seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
            print(
                f"{words}: {seconds:.1f} s ({cpu:.1f} s of CPU), {usage.ru_maxrss / 1024:.0f} MiB\n  {verdict}"
            )


if __name__ == "__main__":
    main()
