"""The cache write as one scatter."""

import jax.numpy as jnp
from jax import Array


def write_kv(pool: Array, keys: Array, values: Array, slots: Array) -> Array:
    pages, _, _, page_size, _ = pool.shape
    page = jnp.where(slots < 0, pages, slots // page_size)  # Past the end, where a scatter drops it.
    return pool.at[page, :, :, slots % page_size].set(jnp.stack([keys, values], axis=1), mode="drop")
