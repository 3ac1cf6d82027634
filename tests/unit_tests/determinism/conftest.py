import pytest

from megatron_det import cli


@pytest.fixture
def command(capsys):
    """Runs `megatron-det` in this process, and returns its exit status and all that it printed."""

    def run(*words):
        status = cli.main([str(word) for word in words])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run
