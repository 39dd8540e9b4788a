"""The element type that a KV pool is stored in."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend


def pool_dtype(dtype: DTypeLike, backend: Backend) -> np.dtype:
    """The type to allocate a pool of `dtype` keys and values with.

    XLA:CPU in jax 0.10 widens a whole bfloat16 pool to float32 around every gather and scatter, and a bitcast of the
    pool is a copy too. There the pool holds the same bits as uint16, which XLA leaves alone.
    """
    widens = backend.name == "xla" and jax.__version_info__ < (0, 11, 2)
    return np.dtype(np.uint16 if widens and np.dtype(dtype) == jnp.bfloat16 else dtype)


def value_dtype(pool: Array) -> np.dtype:
    """The type of the numbers that a pool holds."""
    return np.dtype(jnp.bfloat16 if pool.dtype == np.uint16 else pool.dtype)
