import pytest

from . import shell


@pytest.fixture(scope="package")
def forked():
    with shell.started() as call:
        yield call
