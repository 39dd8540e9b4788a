"""The interpreter shows the faults that a GPU would hide."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.launch import launch
from tests.support.no_device import build_kernels

pytestmark = pytest.mark.triton

X = np.arange(1, 17).astype(jnp.bfloat16)


def double(x, fault=0, backend="interpret"):
    from tests.support.faulty_kernels import double_kernel

    out_types = (jax.ShapeDtypeStruct(x.shape, x.dtype),)
    return launch(double_kernel, x, out_types=out_types, grid=(1,), warps=1, backend=Backend(backend), FAULT=fault)[0]


def test_one_process_interprets_and_compiles():
    np.testing.assert_array_equal(double(jnp.asarray(X)), X + X)
    assert len(build_kernels(lambda x: double(x, backend="triton"), X)) == 1
    np.testing.assert_array_equal(double(jnp.asarray(X)), X + X)


@pytest.mark.parametrize(("fault", "message"), [(1, r"bytes 2\.\.32 of `x`"), (2, "writes to its input `x`")])
def test_a_bad_access_raises(fault, message):
    with pytest.raises(Exception, match=message):
        double(jnp.asarray(X), fault).block_until_ready()


@pytest.mark.parametrize("fault", [3, 4])
def test_undefined_lanes_and_unwritten_outputs_are_nan(fault):
    assert np.isnan(np.asarray(double(jnp.asarray(X), fault))).tolist() == [False] * 8 + [True] * 8
