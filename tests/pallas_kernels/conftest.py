import pytest

from pallas_kernels.backend import Backend


@pytest.fixture(params=["xla", pytest.param("interpret", marks=pytest.mark.triton)])
def backend(request):
    """Each backend that runs without a GPU. `scripts/gpu-check` puts the same cases to the compiled kernels."""
    return Backend(request.param)
