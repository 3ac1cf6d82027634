"""Which CI environment runs a test, so that none goes unrun for want of a package.

`@pytest.mark.needs(MODULE)` skips a test without that module. Under `--ci-env`, which `make test` passes, it is
deselected instead, provided that the Makefile has the module's own environment run it. Any other skip is then an
error, unless it is for what the machine lacks.
"""

import importlib.util
import os
import re
from pathlib import Path

import pytest

HOMES = {
    "megatron.training": "newest",
    "megatron.training.losses": "newest",
    "megatron.core.tuning": "newest",
    "triton": "newest",
    "transformer_engine": "te",
    "megatron.bridge": "trainers",
    "transformers": "trainers",
    "ray": "trainers",
    "swift": "trainers",
}
# Tests that carry no marker of their own, by a part of their id.
_UNMARKED = {
    "determinism/transformer_engine/": "transformer_engine",
    "release/test_second_release.py::test_an_old_checkpoint_resumes_to_the_old_bits[script": "megatron.training",
    "release/test_stored_files.py::test_a_scripts_old_checkpoint_resumes": "megatron.training",
}
_NO_PACKAGE = re.compile(r"GPU|CUDA|AVX2|right to create network namespaces|only megatron-core")
_SYSTEM_PACKAGE = re.compile(r"Chromium|iproute2|C compiler")  # which .ci/run installs, and `make` does not
_UNRUN = pytest.StashKey[str]()


def is_installed(module):
    """Without importing it: Megatron must not be imported before the CPU layer."""
    top, *rest = module.split(".")
    if not ((spec := importlib.util.find_spec(top)) and rest):
        return spec is not None
    # Of a namespace's folders, the first that has the package hides the others.
    folders = [folder for folder in spec.submodule_search_locations if Path(folder, rest[0]).is_dir()]
    paths = (Path(folder, *rest) for folder in folders[:1])
    return any(path.is_dir() or path.with_suffix(".py").exists() for path in paths)


def _is_listed(item, environment):
    listed = os.environ.get(f"TESTS_{environment}", "").split()
    return any(re.match(rf"{re.escape(entry)}($|/|::|\[)", item.nodeid) for entry in listed)


def pytest_addoption(parser):
    parser.addoption("--ci-env", choices=["oldest", *sorted({*HOMES.values()})], help="the CI environment")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(module): one of HOMES in tests/environments.py")
    config.addinivalue_line("markers", "only_in(environment): of the CI environments, this one alone runs it")


def pytest_collection_modifyitems(config, items):
    here, elsewhere = config.getoption("--ci-env"), set()
    for item in items:
        needs = [mark.args[0] for mark in item.iter_markers("needs")]
        needs += [module for part, module in _UNMARKED.items() if part in item.nodeid]
        missing = [module for module in needs if not is_installed(module)]
        homes = {HOMES[module] for module in missing} | {
            mark.args[0] for mark in item.iter_markers("only_in")
        }
        if here and (homes := homes - {here}):
            if any(_is_listed(item, home) for home in homes):
                elsewhere.add(item)
            else:
                item.stash[_UNRUN] = (
                    f"No environment runs this test. Add it to the Makefile's TESTS_{min(homes)}."
                )
        elif missing:
            item.add_marker(pytest.mark.skip(f"{missing[0]} is not installed"))
    config.hook.pytest_deselected(items=list(elsewhere))
    items[:] = [item for item in items if item not in elsewhere]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if _UNRUN in item.stash:
        pytest.fail(item.stash[_UNRUN], pytrace=False)


def _refuse_a_skip(report, node):
    if report.skipped and node.config.getoption("--ci-env") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        is_excused = node.get_closest_marker("gpu") or _NO_PACKAGE.search(reason)
        if not (is_excused or (_SYSTEM_PACKAGE.search(reason) and not os.environ.get("CI"))):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nThat is an error in CI. Install it, or mark the test with `needs`."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _refuse_a_skip((yield), item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _refuse_a_skip((yield), collector)
