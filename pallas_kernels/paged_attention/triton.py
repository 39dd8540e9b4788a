"""Ragged paged attention in Triton: the launches. The kernels are in `triton_kernels.py`.

One attention kernel is launched with two tile sizes. Sequences with few query tokens are bound by memory, and get
narrow tiles. The others get tiles wide enough for tensor cores. Both are split along their keys to fill the card, and
one merge serves both.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.batch import RaggedBatch
from pallas_kernels.kv_write.heads import Heads
from pallas_kernels.kv_write.triton import Projection
from pallas_kernels.paged_attention.tiles import LaunchConfig, tile_sizes
from pallas_kernels.paged_attention.triton_kernels import attention_kernel, merge_kernel
from pallas_kernels.paged_attention.triton_plan import Work, count_shares, plan_work
from pallas_kernels.partial_sums import PartialSums
from pallas_kernels.pool import CacheScales, or_zero
from pallas_kernels.runtime.launch import launch, next_power_of_two

MERGE_ELEMENTS = 4096  # of partial results, per turn of the merge's loop


def paged_attention(
    q: Array,
    pool: Array,
    page_table: Array,
    batch: RaggedBatch,
    scales: CacheScales | None,
    *,
    scale: float,
    window: int | None,
    first_page: Array | None,
    backend: Backend,
) -> Array:
    result = jax.ShapeDtypeStruct(q.shape, q.dtype)
    return _attend(
        q, pool, page_table, batch, scales, result, scale=scale, window=window, first_page=first_page, backend=backend
    )


def self_attention(
    pool: Array,
    projected: PartialSums,
    cos: Array,
    sin: Array,
    slots: Array,
    q_weight: Array | None,
    k_weight: Array | None,
    scales: CacheScales | None,
    page_table: Array,
    batch: RaggedBatch,
    *,
    heads: Heads,
    dtype: np.dtype,
    scale: float,
    window: int | None,
    first_page: Array | None,
    backend: Backend,
) -> tuple[Array, Array]:
    """For a batch with no prefill. The decode launch also rotates, writes and gates."""
    pool_ref = jax.new_ref(pool) if heads.projects else None
    out = _attend(
        projected.array,
        pool if pool_ref is None else pool_ref,
        page_table,
        batch,
        scales,
        jax.ShapeDtypeStruct((len(slots), heads.queries, pool.shape[-1]), dtype),
        Projection.of(pool, projected, cos, scales, heads, dtype),
        (cos, sin, slots, q_weight, k_weight),
        scale=scale,
        window=window,
        first_page=first_page,
        backend=backend,
    )
    return out, pool if pool_ref is None else jax.freeze(pool_ref)


def plan_launches(
    batch: RaggedBatch,
    result: jax.ShapeDtypeStruct,
    kv_heads: int,
    window: int | None,
    backend: Backend,
    *,
    converts: bool = False,
) -> list[tuple[LaunchConfig, int, Work]]:
    """For the decodes, and then any prefills: the tile, the programs that each part takes, and the work."""
    (tokens, heads, dim), end, launches = result.shape, 0, list[tuple[LaunchConfig, int, Work]]()
    for size in tile_sizes(backend, result.dtype.itemsize, dim, converts=converts)[: 1 + batch.has_prefills(tokens)]:
        copies = kv_heads * _padded(dim) // size.columns(_padded(dim))
        work = plan_work(
            batch,
            decodes=not launches,
            tokens=tokens,
            group=heads // kv_heads,
            window=window,
            rows=size.rows,
            keys=size.keys,
            shares=count_shares(batch, tokens=tokens, window=window, copies=copies, backend=backend),
            after=end,
            backend=backend,
        )
        launches.append((size, copies, work))
        end = work.end
    return launches


def _attend(
    q: Array,
    pool: Array | jax.Ref,
    page_table: Array,
    batch: RaggedBatch,
    scales: CacheScales | None,
    result: jax.ShapeDtypeStruct,
    projection: Projection | None = None,
    rotary: tuple[Array | None, ...] = (None,) * 5,
    *,
    scale: float,
    window: int | None,
    first_page: Array | None,
    backend: Backend,
) -> Array:
    (_, heads, dim), (_, _, kv_heads, page_size, _) = result.shape, pool.shape
    launches = plan_launches(batch, result, kv_heads, window, backend, converts=pool.dtype != result.dtype)
    refs: list[jax.Ref] = []
    partial_rows = launches[-1][2].end * kv_heads
    partials = (jax.ShapeDtypeStruct((max(partial_rows, 1), width), jnp.float32) for width in (dim, 2))
    for size, copies, work in launches:
        optional = batch.ahead, *(scales or (None, None)), *rotary
        made = launch(
            attention_kernel,
            q,
            pool,
            or_zero(first_page),
            page_table,
            work.parts,
            *(work.parts if unread is None else unread for unread in optional),
            *refs,
            out_types=() if refs else (result, *partials),
            grid=(len(work.parts) * copies,),
            warps=size.warps,
            stages=size.stages,
            backend=backend,
            P=projection,
            KV_HEADS=kv_heads,
            GROUP=heads // kv_heads,
            DIM=dim,
            PADDED_DIM=_padded(dim),
            COLUMNS=size.columns(_padded(dim)),
            PAGE=page_size,
            MAX_PAGES=page_table.shape[1],
            SCALE=float(scale) * math.log2(math.e),
            WINDOW=window or 0,
            TWO_WAY=batch.ahead is not None,
            SCALES=scales.keys.size if scales else 0,
            HAS_E4M3=backend.has_fp8,
            ROWS=size.rows,
            KEYS=size.keys,
            DECODE=not refs,
        )
        refs = refs or list(map(jax.new_ref, made))
    out, sums, stats = refs
    merges = jnp.concatenate([work.merges for *_, work in launches])
    merge(merges, jax.freeze(sums), jax.freeze(stats), out, kv_heads=kv_heads, group=heads // kv_heads, backend=backend)
    return jax.freeze(out)


def merge(
    merges: Array,
    sums: Array,  # [slots * N * rows, K] float32: each part's weighted values
    stats: Array,  # as [slots, N, 2, rows] float32: its peak and its total weight
    out: jax.Ref,  # [T, H, K]
    *,
    kv_heads: int,
    group: int,
    backend: Backend,
) -> None:
    """Finish the tiles that were split, if any can be."""
    dim, lanes = sums.shape[-1], 3 if backend.interpreted else 16  # The interpreter pays for each spare program.
    if len(merges):
        launch(
            merge_kernel,
            merges,
            sums,
            stats,
            out,
            grid=(lanes, kv_heads, len(merges)),
            warps=4,
            backend=backend,
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=dim,
            PADDED_DIM=_padded(dim),
            LANES=lanes,
            PARTS=min(MERGE_ELEMENTS // _padded(dim), 64),
        )


def _padded(dim: int) -> int:
    return max(next_power_of_two(dim), 16)
