"""Replaying many cases in worker processes, so that one that crashes or hangs costs only its own result."""

import collections
import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from megatron_det.kernels.entry import Case, Mode
from megatron_det.launch import processes
from megatron_det.launch.processes import Process, ProcessFailure
from megatron_det.verify import kernel_cases
from megatron_det.verify.kernel_cases import ERROR, SKIPPED, Result

START_METHOD = processes.FRESH


class _Worker(Process):
    def __init__(self, mode: Mode, log: Path, start_method: str) -> None:
        # Each worker would otherwise start a compiler process for every core.
        env = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **os.environ}
        env["TRITON_INTERPRET"] = str(int(mode is Mode.INTERPRETER))
        if mode is not Mode.GPU:
            env["CUDA_VISIBLE_DEVICES"] = env["HIP_VISIBLE_DEVICES"] = ""
        super().__init__(start_method, env, log)
        self._log = log

    def outcome(self, case: Case) -> tuple[Result, bool]:
        """The case's result, and whether this worker is unfit for another."""
        try:
            return self.result()
        except ProcessFailure as failure:
            text = self._log.read_text(errors="replace") if self.ending else str(failure)
            said = text.strip().rpartition("\n")[2]
            return Result(
                case.id, ERROR, f"the worker ended ({self.ending or 'an error'}). {said}".strip()
            ), True


def replay_all(
    cases: Sequence[Case],
    mode: Mode,
    *,
    runs: int = 3,
    jobs: int = 1,
    timeout: float = 300,
    time_limit: float = float("inf"),
    progress: Callable[[Result], None] = lambda result: None,
    start_method: str | None = None,
) -> list[Result]:
    """One result for each case, in order. `timeout` is for a case; past `time_limit` the rest are skipped."""
    deadline = time.monotonic() + time_limit
    results: dict[str, Result] = {}
    pending: collections.deque[Case] = collections.deque()
    for case in cases:
        if reason := kernel_cases.why_not(case, mode):
            results[case.id] = Result(case.id, SKIPPED, reason)
        else:
            pending.append(case)
    idle: list[_Worker] = []
    busy: dict[_Worker, tuple[Case, float]] = {}
    with tempfile.TemporaryDirectory(prefix="megatron-det-") as logs, contextlib.ExitStack() as exits:
        while (pending or busy) and time.monotonic() < deadline:
            while pending and len(busy) < jobs:
                if not idle:
                    idle.append(_Worker(mode, Path(logs, str(len(pending))), start_method or START_METHOD))
                    exits.callback(idle[0].close)
                worker = idle.pop()
                busy[worker] = (case := pending.popleft()), time.monotonic() + timeout
                worker.submit(kernel_cases.replay_in_worker, case.id, mode, runs)
            finished = processes.ready(list(busy))
            for worker, (case, due) in list(busy.items()):
                if worker in finished:
                    results[case.id], is_unfit = worker.outcome(case)
                elif time.monotonic() > due:
                    results[case.id], is_unfit = (
                        Result(case.id, ERROR, f"no result within {timeout:g} s"),
                        True,
                    )
                else:
                    continue
                del busy[worker]
                if is_unfit:
                    worker.close()
                else:
                    idle.append(worker)
                progress(results[case.id])
    return [results.get(case.id) or Result(case.id, SKIPPED, "the time limit was reached") for case in cases]
