"""Attention over a paged KV cache, for prefills and decodes mixed in one flat batch."""

from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike

from pallas_kernels import kv_write
from pallas_kernels.backend import Backend
from pallas_kernels.batch import RaggedBatch
from pallas_kernels.kv_write.heads import Heads
from pallas_kernels.paged_attention import native, reference, xla
from pallas_kernels.paged_attention.check import AttentionCall, SelfAttentionCall
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.pool import CacheScales


def paged_attention(
    q: Array,  # [T, H, K]
    pool: Array,  # [pages, 2 (keys, values), N, page_size, K], already holding this step's tokens
    page_table: Array,  # [rows, max_pages] int32
    batch: RaggedBatch,
    scales: CacheScales | None = None,  # that the pool was written with
    *,
    scale: float,
    window: int | None,
    first_page: Array | None = None,  # [1] int32: the page from which the table counts
    backend: Backend,
) -> Array:  # [T, H, K] in q's dtype
    """Each token attends to the keys of its own sequence with `-batch.ahead <= query - key < window`.

    Slots that no token of a sequence can see may hold anything, NaN included, and unused table entries may name any
    page of the pool. The rows of padding tokens are unspecified.
    """
    call = _describe(q, pool, page_table, batch, scales, scale, window, first_page)
    kernel = call.record(backend)
    if backend.record:  # That program never runs, and tracing XLA's attention would be a third of its cost.
        return jax.numpy.full_like(q, jax.numpy.nan)
    if kernel != "triton" and first_page is not None:
        page_table = page_table + first_page
    if kernel == "native":
        return native.paged_attention(q, pool, page_table, batch, scales, scale=scale, window=window)
    if kernel == "xla":
        return xla.paged_attention(q, pool, page_table, batch, scales, scale=scale, window=window)
    if q.size >= 2**31:
        raise ValueError(f"queries of shape {q.shape} are too large for 32-bit offsets: use fewer tokens in a step")
    if kernel == "mosaic":
        from pallas_kernels.paged_attention import mosaic

        return mosaic.paged_attention(q, pool, page_table, batch, scale=scale, window=window, backend=backend)
    from pallas_kernels.paged_attention import triton  # Triton is optional, so it is imported on first use.

    how: dict[str, Any] = {"scale": scale, "window": window, "first_page": first_page, "backend": backend}
    return triton.paged_attention(q, pool, page_table, batch, scales, **how)


def self_attention(
    pool: Array,
    projected: Array | PartialSums,
    cos: Array,
    sin: Array,
    slots: Array,  # where the table has this step's tokens
    q_weight: Array | None,
    k_weight: Array | None,
    scales: CacheScales | None,
    page_table: Array,
    batch: RaggedBatch,
    *,
    heads: Heads,
    dtype: DTypeLike,
    scale: float,
    window: int | None,
    first_page: Array | None = None,  # [1] int32: the page from which the table counts
    backend: Backend,
) -> tuple[Array, Array]:  # [T, H, K] in `dtype`, and the pool
    """`rotate_and_write`, `paged_attention`, and the sigmoid gate of heads that have one.

    No sequence may read a slot that another writes. If none is a prefill, Triton does it all in one kernel.
    """
    written, terms = (cos, sin, slots, q_weight, k_weight, scales), PartialSums.of(projected)
    how: dict[str, Any] = {"scale": scale, "window": window, "first_page": first_page, "backend": backend}
    if backend.implementation("attention") in ("mosaic", "triton") and not batch.has_prefills(len(slots)):
        write = kv_write.describe(pool, terms, *written, heads=heads, dtype=dtype, first_page=first_page)
        queries = jax.ShapeDtypeStruct((len(slots), heads.queries, write.head_size), write.dtype)
        call = SelfAttentionCall.of(
            _describe(queries, pool, page_table, batch, scales, scale, window, first_page), write
        )
        if call.record(backend) == write.kernel(backend) == "triton":
            from pallas_kernels.paged_attention import triton

            return triton.self_attention(
                pool, terms, *written, page_table, batch, heads=heads, dtype=write.dtype, **how
            )
    q, pool = kv_write.rotate_and_write(
        pool, terms, *written, heads=heads, dtype=dtype, first_page=first_page, backend=backend
    )
    out = paged_attention(q, pool, page_table, batch, scales, **how)
    return reference.gated(out, terms) if heads.gated else out, pool


def _describe(
    q: Array | jax.ShapeDtypeStruct,
    pool: Array,
    page_table: Array,
    batch: RaggedBatch,
    scales: CacheScales | None,
    scale: float,
    window: int | None,
    first_page: Array | None,
) -> AttentionCall:
    """Refuses arguments that do not fit."""
    _, heads, dim = q.shape
    _, planes, kv_heads, page_size, pool_dim = pool.shape
    if planes != 2 or pool_dim != dim or heads % kv_heads:
        raise ValueError(f"queries of shape {q.shape} do not fit a pool of shape {pool.shape}")
    if q.dtype.itemsize < pool.dtype.itemsize:
        raise ValueError(f"queries are {q.dtype} but the pool is {pool.dtype}")
    if page_size & (page_size - 1):
        raise ValueError(f"the page size must be a power of two, not {page_size}")
    if not len(batch.query_starts) - 1 == len(batch.kv_lengths) == len(batch.table_rows):
        raise ValueError("a batch of S sequences needs S + 1 query starts, S lengths and S table rows")
    if not scale > 0:
        raise ValueError(f"the scale must be positive, not {scale}")
    if window is not None and window < 1:
        raise ValueError(f"the window must be None or at least 1, not {window}")
    length, two_way = page_table.shape[1] * page_size, batch.ahead is not None
    of_pool = AttentionCall.pool_fields(pool, q.dtype, scales, first_page)
    return AttentionCall(q.dtype, heads, kv_heads, dim, page_size, window, scale, length, two_way, **of_pool)
