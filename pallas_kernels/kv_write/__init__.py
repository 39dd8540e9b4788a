"""Store a step's keys and values in the paged KV cache."""

from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.kv_write import reference
from pallas_kernels.pool import value_dtype

__all__ = ["write_kv"]


def write_kv(
    pool: Array,  # [pages, 2 (keys, values), N, page_size, K]
    keys: Array,  # [T, N, K]
    values: Array,  # [T, N, K]
    slots: Array,  # [T] int32: page * page_size + offset, all different; -1 skips the token
    *,
    backend: Backend,
) -> Array:
    """Return the updated pool. The update is in place when the caller's jit donates the pool."""
    _, planes, kv_heads, _, dim = pool.shape
    if planes != 2 or not keys.shape == values.shape == (len(slots), kv_heads, dim):
        raise ValueError(
            f"keys {keys.shape}, values {values.shape} and slots {slots.shape} do not fit a pool of shape {pool.shape}"
        )
    keys, values = (new.astype(value_dtype(pool)).view(pool.dtype) for new in (keys, values))
    if backend.implementation("kv_write") == "xla":
        return reference.write_kv(pool, keys, values, slots)
    from pallas_kernels.kv_write import triton  # Triton is optional, so it is imported on first use.

    return triton.write_kv(pool, keys, values, slots, backend=backend)
