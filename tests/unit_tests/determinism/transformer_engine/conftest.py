import pytest

from megatron_det.compat import probes


@pytest.fixture(scope="session", autouse=True)
def _needs_transformer_engine():
    if not probes.transformer_engine_version():
        pytest.skip("needs Transformer Engine: the te-cpu extra, or the te extra on a GPU")
