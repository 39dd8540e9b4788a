"""One suite for every backend of the cache write. The `xla` backend is the reference."""

import functools

import jax
import numpy as np
import pytest

from pallas_kernels.backend import Backend
from pallas_kernels.kv_write import write_kv
from tests.support.kernel_cases import write_inputs


@pytest.mark.parametrize(
    ("tokens", "kv_heads", "dim", "page_size", "dtype"),
    [(1, 3, 64, 16, "bfloat16"), (50, 3, 80, 16, "float16"), (300, 4, 16, 64, "float32"), (9, 1, 512, 32, "bfloat16")],
)
def test_changes_its_slots_and_nothing_else(backend, tokens, kv_heads, dim, page_size, dtype):
    pool, keys, values, slots = write_inputs(
        tokens=tokens, kv_heads=kv_heads, dim=dim, page_size=page_size, dtype=dtype
    )
    got = jax.jit(functools.partial(write_kv, backend=backend))(pool, keys, values, slots)
    expected = pool.copy()
    for key, value, slot in zip(keys, values, slots, strict=True):
        if slot >= 0:
            expected[slot // page_size, :, :, slot % page_size] = key, value
    np.testing.assert_array_equal(np.asarray(got).view(np.uint8), expected.view(np.uint8))


@pytest.mark.parametrize("tokens", [1, 4])
def test_padding_changes_nothing(backend, tokens):
    pool, keys, values, slots = write_inputs(tokens=tokens, kv_heads=2, dim=16)
    got = jax.jit(functools.partial(write_kv, backend=backend))(pool, keys, values, np.full_like(slots, -1))
    np.testing.assert_array_equal(got, pool)


def test_misshapen_keys_are_refused():
    pool, keys, values, slots = write_inputs(tokens=4, kv_heads=2, dim=16)
    with pytest.raises(ValueError, match="do not fit"):
        write_kv(pool, keys[:, :1], values, slots, backend=Backend("xla"))
