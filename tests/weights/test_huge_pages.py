import ctypes
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.weights.huge_pages import use_huge_pages


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked")
def test_whole_huge_pages_around_a_large_array_are_asked_for_and_it_stays_as_it_is(monkeypatch):
    small, large = jnp.arange(1000), jnp.arange(1_000_000)
    address = large.unsafe_buffer_pointer()
    use_huge_pages([small, large])
    assert large.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(large, np.arange(len(large)))

    monkeypatch.setattr(ctypes, "CDLL", library := mock.Mock())  # Whether the system has any to give varies.
    use_huge_pages([small, large])
    ((start, size, _),) = (call.args for call in library().madvise.call_args_list)
    assert start % 2**21 == size % 2**21 == 0
    assert 0 <= address - start < 2**21
    assert 0 <= start + size - address - large.nbytes < 2**21
