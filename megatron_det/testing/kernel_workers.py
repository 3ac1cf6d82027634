"""Replaying many cases in worker processes, so that one that crashes or hangs costs only its own result."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from megatron_det.kernels.entry import Case, Mode
from megatron_det.testing import kernel_cases
from megatron_det.testing.kernel_cases import ERROR, SKIPPED, Result

COMMAND = (sys.executable, "-m", kernel_cases.__name__)


class _Worker:
    def __init__(self, mode: Mode, runs: int) -> None:
        # Each worker would otherwise start a compiler process for every core.
        env = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ}
        env["TRITON_INTERPRET"] = str(int(mode is Mode.INTERPRETER))
        if mode is not Mode.GPU:
            env["CUDA_VISIBLE_DEVICES"] = env["HIP_VISIBLE_DEVICES"] = ""
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.process = subprocess.Popen([*COMMAND, mode, str(runs)], env=env, text=True, **pipes)  # type: ignore[call-overload]

    def replay(self, case: Case, seconds: float) -> Result | None:
        """None if the time ran out."""
        late = threading.Event()

        def give_up() -> None:
            late.set()
            self.process.kill()

        timer = threading.Timer(seconds, give_up)
        timer.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                print(case.id, file=self.process.stdin, flush=True)
            line = self.process.stdout.readline()
        finally:
            timer.cancel()
        if line.endswith("\n"):
            answer = json.loads(line)
            if answer.pop("last") or late.is_set():
                self.stop()
            return Result(**{**answer, "launched": tuple(answer["launched"])})
        code = self.process.wait()
        self.log.seek(0)
        said = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
        ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        return (
            None if late.is_set() else Result(case.id, ERROR, f"the worker ended ({ending}). {said}".strip())
        )

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def close(self) -> None:
        self.stop()
        for file in (self.process.stdin, self.process.stdout, self.log):
            with contextlib.suppress(BrokenPipeError):
                file.close()


def replay_all(
    cases: Sequence[Case],
    mode: Mode,
    *,
    runs: int = 3,
    jobs: int = 1,
    timeout: float = 300,
    time_limit: float = float("inf"),
    progress: Callable[[Result], None] = lambda result: None,
) -> list[Result]:
    """One result for each case, in order. `timeout` is for a case; past `time_limit` the rest are skipped."""
    deadline = time.monotonic() + time_limit
    results: dict[str, Result] = {}
    pending: queue.SimpleQueue[Case] = queue.SimpleQueue()
    for case in cases:
        if reason := kernel_cases.why_not(case, mode):
            results[case.id] = Result(case.id, SKIPPED, reason)
        else:
            pending.put(case)
    workers: list[_Worker] = []
    interrupted = threading.Event()

    def work() -> None:
        worker = None
        while not interrupted.is_set() and (left := deadline - time.monotonic()) > 0:
            try:
                case = pending.get_nowait()
            except queue.Empty:
                break
            if worker is None or worker.process.poll() is not None:
                workers.append(worker := _Worker(mode, runs))
            result = worker.replay(case, min(timeout, left))
            if result or timeout < left:
                results[case.id] = result or Result(case.id, ERROR, f"no result within {timeout:g} s")
                progress(results[case.id])
        if worker:
            worker.stop()

    try:
        with ThreadPoolExecutor(jobs) as pool:
            try:
                for job in [pool.submit(work) for _ in range(jobs)]:
                    job.result()
            finally:
                interrupted.set()
                for worker in workers:
                    worker.stop()
    finally:
        for worker in workers:
            worker.close()
    return [results.get(case.id) or Result(case.id, SKIPPED, "the time limit was reached") for case in cases]
