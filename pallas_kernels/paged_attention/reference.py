"""Paged attention as plainly as it can be written: the truth for tests, too slow to serve with."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch import RaggedBatch
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.pool import CacheScales, value_dtype


def paged_attention(
    q: Array,
    pool: Array,
    page_table: Array,
    batch: RaggedBatch,
    scales: CacheScales | None = None,
    *,
    scale: float,
    window: int | None,
) -> Array:
    """Each token gathers every slot of its sequence's table row (C of them) and attends in float32."""
    tokens, heads, dim = q.shape
    kv_heads = pool.shape[2]

    def attend(token: Array) -> Array:
        row, position = batch.locate(token)
        pages = pool[page_table[row]].view(value_dtype(pool)).astype(jnp.float32)
        cache = jnp.einsum("pxnok->xnpok", pages).reshape(2, kv_heads, -1, dim)  # [2, N, C, K]
        cache = cache if scales is None else cache * jnp.stack(scales).reshape(2, -1, 1, 1)

        age = position - jnp.arange(cache.shape[2])
        visible = age >= (0 if batch.ahead is None else -batch.ahead[token])
        visible = visible if window is None else visible & (age < window)
        keys, values = jnp.where(visible[:, None], cache, 0)  # A weight of zero would not hide a NaN.

        query = q[token].astype(jnp.float32).reshape(kv_heads, -1, dim)
        scores = jnp.einsum("ngk,nck->ngc", query, keys, precision="highest") * scale
        weights = jax.nn.softmax(scores, where=visible)
        return jnp.einsum("ngc,nck->ngk", weights, values, precision="highest").reshape(heads, dim)

    return jax.lax.map(attend, jnp.arange(tokens)).astype(q.dtype)


def gated(out: Array, projected: PartialSums) -> Array:
    """[T, H, K] times the sigmoid of the K columns that follow each query in the projection."""
    tokens, heads, dim = out.shape
    gates = projected.split([2 * heads * dim])[0].total().reshape(tokens, heads, 2, dim)[:, :, 1]
    return (out * jax.nn.sigmoid(gates.astype(jnp.float32))).astype(out.dtype)
