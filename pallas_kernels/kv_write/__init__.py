"""Store a step's keys and values in the paged KV cache, straight from the layer's projection."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.kv_write import native, reference
from pallas_kernels.kv_write.check import WriteCall
from pallas_kernels.kv_write.heads import Heads
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.pool import FP8, CacheScales, value_dtype


def rotate_and_write(
    pool: Array,  # [pages, 2 (keys, values), N, page_size, K]
    projected: Array | PartialSums,  # [T, the sum of `heads.widths`]
    cos: Array,  # [T, 1, C / 2] float32: of a head's first C channels, i is paired with i + C / 2
    sin: Array,
    slots: Array,  # [T] int32: page * page_size + offset, all different; -1 skips the token
    q_weight: Array | None = None,  # [K] float32, if `heads` has norms
    k_weight: Array | None = None,
    scales: CacheScales | None = None,
    *,
    heads: Heads,
    dtype: DTypeLike | None = None,  # the model's, if the pool's values have another
    first_page: Array | None = None,  # [1] int32: the page from which `slots` count
    backend: Backend,
) -> tuple[Array, Array]:  # the queries [T, H, K] in `dtype`, and the pool
    """Normalises and rotates queries and keys, in float32, and stores keys and values.

    The pool is updated in place when the caller's jit donates it. A pool of another type than the model's saturates.
    """
    rest = cos, sin, slots, q_weight, k_weight, scales
    call = describe(pool, projected, *rest, heads=heads, dtype=dtype, first_page=first_page)
    terms, dtype = PartialSums.of(projected), call.dtype
    if (kernel := call.record(backend)) != "triton" and first_page is not None:
        rest = cos, sin, jnp.where(slots < 0, -1, slots + first_page * call.page_size), q_weight, k_weight, scales
    if kernel == "native":
        return native.rotate_and_write(pool, terms, *rest, heads=heads, dtype=dtype)
    if kernel == "xla":
        return reference.rotate_and_write(pool, terms.total(), *rest, heads=heads, dtype=dtype)
    from pallas_kernels.kv_write import triton  # Triton is optional, so it is imported on first use.

    return triton.rotate_and_write(pool, terms, *rest, heads=heads, dtype=dtype, first_page=first_page, backend=backend)


def describe(
    pool: Array,
    projected: Array | PartialSums,
    cos: Array,
    sin: Array,
    slots: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    scales: CacheScales | None,
    *,
    heads: Heads,
    dtype: DTypeLike | None,
    first_page: Array | None,
) -> WriteCall:
    """Refuses arguments that do not fit."""
    (_, _, kv_heads, page_size, dim), tokens, half = pool.shape, len(slots), cos.shape[-1]
    if projected.shape != (tokens, sum(heads.widths(kv_heads, dim))):
        raise ValueError(f"a projection {projected.shape} does not fit {heads}, {tokens} slots and a pool {pool.shape}")
    if not cos.shape == sin.shape == (tokens, 1, half) or 2 * half > dim:
        raise ValueError(f"cosines {cos.shape} and sines {sin.shape} do not fit {tokens} tokens with heads of {dim}")
    needed = (heads.eps is not None, heads.eps is not None and bool(heads.projects))
    for weight, is_needed in zip((q_weight, k_weight), needed, strict=True):
        if (None if weight is None else weight.shape) != ((dim,) if is_needed else None):
            raise ValueError(f"the norms' weights do not fit {heads} of size {dim}")
    dtype = value_dtype(pool) if dtype is None else np.dtype(dtype)
    if dtype == FP8:
        raise ValueError("an FP8 pool needs the model's dtype, for the queries")
    of_pool = WriteCall.pool_fields(pool, dtype, scales, first_page)
    return WriteCall(dtype, kv_heads, dim, page_size, heads, 2 * half, **of_pool)
