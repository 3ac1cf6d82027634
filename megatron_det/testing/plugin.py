"""The pytest plugin. It loads in every session, so it imports torch only when a test needs it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import pytest

from megatron_det.kernels.replaying import options


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("megatron_det", "bit-exact tests")
    group.addoption(
        "--replay-runs", type=int, metavar="N", help="make at least N runs in each assert_replays"
    )
    group.addoption("--replay-stress", action="store_true", help="use every stressor in each assert_replays")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu(count=1): needs that many CUDA devices, and skips without them")
    config.addinivalue_line(
        "markers", "ranks(n, backend='gloo', env=None, timeout=300): runs the test on n local ranks"
    )
    environment = pytest.MonkeyPatch()
    config.add_cleanup(environment.undo)
    if (runs := config.getoption("--replay-runs")) is not None:
        if runs < 2:
            raise pytest.UsageError(f"--replay-runs {runs} leaves nothing to compare. Pass 2 or more.")
        environment.setenv(options.RUNS, str(runs))
    if config.getoption("--replay-stress"):
        environment.setenv(options.STRESS, "1")


def pytest_runtest_setup(item: pytest.Item) -> None:
    for mark in item.iter_markers("gpu"):
        import torch

        count = mark.kwargs.get("count", mark.args[0] if mark.args else 1)
        if (found := torch.cuda.device_count()) < count:
            pytest.skip(f"needs {count} CUDA device(s); this machine has {found}")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if (mark := pyfuncitem.get_closest_marker("ranks")) is None:
        return None
    from megatron_det.testing.ranks import RankError, run_on_ranks

    if len(mark.args) != 1 or not isinstance(mark.args[0], int) or mark.args[0] < 1:
        pytest.fail("The marker takes the number of ranks: @pytest.mark.ranks(4).", pytrace=False)
    test, fixtures = pyfuncitem.obj, pyfuncitem.funcargs
    arguments = {name: fixtures[name] for name in inspect.signature(test).parameters if name in fixtures}
    try:
        outcomes = run_on_ranks(_call, mark.args[0], functools.partial(test, **arguments), **mark.kwargs)
    except RankError as error:
        # The rank's traceback is in the message. That of this process shows only the launcher.
        raise pytest.fail.Exception(str(error), pytrace=False) from None
    if outcome := next(filter(None, outcomes), None):
        name, reason = outcome
        getattr(pytest, name)(reason)
    return True


def _call(test: Callable[[], Any]) -> tuple[str, str | None] | None:
    try:
        test()
    except pytest.skip.Exception as skipped:
        return "skip", skipped.msg
    except pytest.xfail.Exception as failed:
        return "xfail", failed.msg
    return None
