"""Time `megatron-det diff` on two synthetic traces, and report its peak memory.

    python scripts/bench_diff.py --events 1000000 [--ranks 8] [--steps 10]

The runs differ only in the last forward pass of the last rank and step, so that all of both traces is read. Each
step also has collectives that finish in another order, as overlapped ones do, which rules out the short cut for
equal files.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from megatron_det.trace.format import EVENT, Kind, Label, TraceWriter

LAUNCH = "0123456789ab"
KINDS = (Kind.CALL, Kind.INPUT, Kind.OUTPUT, Kind.OUTPUT_GRADIENT, Kind.INPUT_GRADIENT)
LABELS = [
    *(Label(kind, f"decoder.layers.{i // 10}.part{i % 10}", "x") for i in range(500) for kind in KINDS),
    *(Label(Kind.COLLECTIVE_OUTPUT, f"ranks 0-7 #{i}", "all_reduce", portable=False) for i in range(2)),
]


def write_run(folder: Path, args: argparse.Namespace, *, faulty: bool) -> None:
    count, passes = args.events // (args.ranks * args.steps), len(LABELS) - 2
    events = np.zeros(count, EVENT)
    events["microbatch"], events["label"] = np.divmod(np.arange(count), passes)
    events["label"][-2:] = [passes + faulty, passes + (not faulty)]
    for rank in range(args.ranks):
        writer = TraceWriter(folder, LAUNCH, rank, {})
        for step in range(1, args.steps + 1):
            events["digest"][:-2] = np.random.default_rng([rank, step]).integers(2**63, size=count - 2)
            if faulty and (rank, step) == (args.ranks - 1, args.steps):
                events["digest"][np.flatnonzero(events["label"][:-2] % len(KINDS) == 2)[-1]] ^= 1
            writer.append(step, LABELS, events, {})
        writer.close()
    trace = {"id": LAUNCH, "steps": [None, None], "ranks": None}
    launch = {"first_step": 1, "ranks": args.ranks, "trace": trace}
    header = {"format_version": 1, "status": "finished", "launches": [launch]}
    (folder / "run.json").write_text(json.dumps(header))
    lines = (json.dumps({"step": step, "lm loss": 1.0}) + "\n" for step in range(1, args.steps + 1))
    (folder / "steps.jsonl").write_text("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--events", type=int, default=10**6, help="in each of the two runs")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        a, b = Path(scratch, "a"), Path(scratch, "b")
        write_run(a, args, faulty=False)
        write_run(b, args, faulty=True)
        start = time.perf_counter()
        command = [sys.executable, "-m", "megatron_det", "diff", "--json", a, b]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            origin = json.load(process.stdout)["origin"]
            usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
    if (origin["step"], origin["rank"]) != (args.steps, args.ranks - 1):
        sys.exit(f"diff named the wrong origin: {origin}")
    print(f"{args.events:,} events in {args.steps} steps: {seconds:.2f} s, {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
