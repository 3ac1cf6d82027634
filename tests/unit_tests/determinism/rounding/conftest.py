import pytest

from . import forks


@pytest.fixture(scope="package")
def server():
    with forks.server() as process:
        yield process
