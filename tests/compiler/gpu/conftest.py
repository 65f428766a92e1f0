from functools import partial

import pytest

from tests import gpus


def _runner(name):
    """Takes a graph and its arguments, and gives its outputs."""
    if name == "real cuda":
        return partial(gpus.run_on_gpu, gpus.real_cuda(), environment={})
    if name == "real opencl":
        return partial(gpus.run_on_gpu, "opencl", environment={})
    return partial(gpus.run_on_gpu, {"double": "cuda:sm_80", "pocl": "opencl"}[name])


@pytest.fixture(
    params=[
        "double",
        pytest.param("pocl", marks=pytest.mark.slow),
        pytest.param("real cuda", marks=pytest.mark.gpu),
        pytest.param("real opencl", marks=pytest.mark.gpu),
    ]
)
def on_gpu(request):
    return _runner(request.param)
