"""The backends as test parameters: interpreted, or compiled when `scripts/gpu-check` runs the tests."""

import os

import pytest

from benchmarks.kernels.checker import Checker, gpu_backend
from pallas_kernels.backend import Backend

ON_GPU = os.environ.get("JAX_PLATFORMS", "").startswith(("cuda", "gpu"))
XLA, TRITON = Backend("xla"), gpu_backend() if ON_GPU else Backend("interpret")
NATIVE = Backend("native")
ON_CPU = [] if ON_GPU else [NATIVE]
MOSAIC = Checker(TRITON).mosaic
NEEDS_HOPPER = pytest.mark.skipif(MOSAIC.capability != 90, reason="the Mosaic kernels need Hopper")


def every_backend(*marks):
    """Parametrizes `backend`, with these marks on Mosaic."""
    triton = pytest.mark.triton
    for_gpus = [pytest.param(TRITON, marks=triton), pytest.param(MOSAIC, marks=[triton, NEEDS_HOPPER, *marks])]
    return pytest.mark.parametrize("backend", [XLA, *ON_CPU, *for_gpus], ids=lambda backend: backend.name)


def every_backend_and_case(names, *, quick=(), slow=(), long=()):
    """Parametrizes `backend` and `name`. `long` names are slow on the other backends.

    A Mosaic run takes seconds, so it is heavy unless its name is `quick` or `slow`.
    """
    params = []
    for name in names:
        speed = [] if name in quick else [pytest.mark.slow if name in slow else pytest.mark.heavy]
        usual = [pytest.mark.slow] * (name in long)
        for backend, marks in [
            *((backend, usual) for backend in (XLA, *ON_CPU)),
            (TRITON, [pytest.mark.triton, *usual]),
            (MOSAIC, [pytest.mark.triton, NEEDS_HOPPER, *speed]),
        ]:
            params.append(pytest.param(backend, name, marks=marks, id=f"{backend.name}-{name}"))
    return pytest.mark.parametrize(("backend", "name"), params)
