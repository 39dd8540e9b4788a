"""Paged attention on CPU: see `native.cc`."""

from jax import Array

from pallas_kernels.batch import RaggedBatch
from pallas_kernels.pool import CacheScales
from pallas_kernels.runtime import native


def paged_attention(
    q: Array,
    pool: Array,
    page_table: Array,
    batch: RaggedBatch,
    scales: CacheScales | None,
    *,
    scale: float,
    window: int | None,
) -> Array:
    arrays = q, pool, page_table, batch.query_starts, batch.kv_lengths, batch.table_rows, batch.ahead
    by_head = [each.ravel() for each in scales] if scales else [None, None]
    return native.call("paged_attention", [q], *arrays, *by_head, scale=float(scale), window=window or 0)[0]
