import pytest

from megatron_det.compat import probes, stack


@pytest.fixture(scope="session", autouse=True)
def _needs_transformer_engine():
    if not probes.transformer_engine_version():
        pytest.skip("needs Transformer Engine: the te-cpu extra, or the te extra on a GPU")


@pytest.fixture(scope="module", params=["stand-ins", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if stack.gpu_in_use() != (request.param == "gpu"):
        pytest.skip("the stand-ins run where no GPU is visible, and the real kernels where one is")
    return request.param
