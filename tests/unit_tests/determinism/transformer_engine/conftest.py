import pytest

from megatron_det.compat import stack


@pytest.fixture(scope="module", params=["stand-ins", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if stack.gpu_in_use() != (request.param == "gpu"):
        pytest.skip("the stand-ins run where no GPU is visible, and the real kernels where one is")
    return request.param
