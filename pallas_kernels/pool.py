"""How a KV pool holds its numbers: in the model's type, in another 16-bit one, or in FP8."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend

FP8 = np.dtype(jnp.float8_e4m3fn)


class CacheScales(NamedTuple):
    """A pool holds keys and values divided by these. Each is float32, of one element or of one for each KV head."""

    keys: Array
    values: Array


def scales_count(scales: CacheScales | None, kv_heads: int) -> int:
    """How many the keys have, and the values as many."""
    if scales is None:
        return 0
    if (count := scales.keys.size) not in (1, kv_heads) or any((x.size, x.dtype) != (count, "float32") for x in scales):
        found = " and ".join(f"{x.dtype} {x.shape}" for x in scales)
        raise ValueError(f"a cache's scales must both be 1 or {kv_heads} of float32, not {found}")
    return count


def or_zero(first_page: Array | None) -> Array:
    """A value and not a constant of the kernel, so that the layers which share an array share a build too."""
    return jnp.asarray(np.zeros(1, np.int32)) if first_page is None else first_page


def pool_dtype(dtype: DTypeLike, backend: Backend) -> np.dtype:
    """The type to allocate a pool of `dtype` keys and values with.

    FP8 is held as bytes, since not every GPU has the type. XLA:CPU in jax 0.10 widens a whole bfloat16 pool to float32
    around every gather and scatter, and a bitcast of the pool is a copy too. There the pool holds the same bits as
    uint16, which XLA leaves alone.
    """
    widens = backend.is_plain and jax.__version_info__ < (0, 11, 2) and np.dtype(dtype) == jnp.bfloat16
    return np.dtype(np.uint8 if np.dtype(dtype) == FP8 else np.uint16 if widens else dtype)


def value_dtype(pool: Array) -> np.dtype:
    """The type of the numbers that a pool holds."""
    return np.dtype({"uint8": FP8, "uint16": jnp.bfloat16}.get(pool.dtype.name, pool.dtype))


def saturation(held: np.dtype, dtype: np.dtype) -> float | None:
    """The largest size that a pool of `held` stores for a model of `dtype`: both hold it. None if they are the same."""
    if held == dtype:
        return None
    narrow, wide = sorted((jnp.finfo(held), jnp.finfo(dtype)), key=lambda info: float(info.max))
    return 2.0 ** (narrow.maxexp - 1) * min(float(narrow.max) / 2 ** (narrow.maxexp - 1), 2 - float(wide.eps))


def encode(x: Array, held: np.dtype, dtype: np.dtype, scale: Array | None = None) -> Array:
    """[..., N, K] as numbers of `held`. What is out of range saturates, and a NaN stays one."""
    if scale is not None:
        x = x.astype(jnp.float32) / scale.reshape(-1, 1)
    if (limit := saturation(held, dtype)) is None:
        return x.astype(held)
    x = jnp.clip(x.astype(jnp.float32), -limit, limit)
    return _e4m3_codes(x).view(FP8) if held == FP8 else x.astype(held)


def _e4m3_codes(x: Array) -> Array:
    """To the nearest, ties to even, as `triton_pool.py` has it. XLA's own conversion may round twice."""
    size = jnp.abs(x)
    bits = size.view(jnp.int32)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    code = jnp.where(size < 2**-6, jnp.round(size * 2**9).astype(jnp.int32), normal)
    return (jnp.where(jnp.isnan(x), 0x7F, code) | ((x.view(jnp.int32) >> 24) & 0x80)).astype(jnp.uint8)
