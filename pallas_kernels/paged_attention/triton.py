"""Ragged paged attention in Triton: the launches. The kernels are in `triton_kernels.py`.

One attention kernel is launched with two tile sizes. Sequences with few query tokens are bound by memory: they get
narrow tiles, split along their keys to fill the card, and a merge. The others get tiles wide enough for tensor cores.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.batch import RaggedBatch
from pallas_kernels.paged_attention.plan import plan_decodes, plan_prefills
from pallas_kernels.paged_attention.tiles import LaunchConfig, tile_sizes
from pallas_kernels.paged_attention.triton_kernels import attention_kernel, merge_kernel
from pallas_kernels.pool import CacheScales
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
    backend: Backend,
) -> Array:
    tokens, heads, dim = q.shape
    _, _, kv_heads, page_size, _ = pool.shape
    group = heads // kv_heads
    decode, prefill = tile_sizes(backend, q.dtype.itemsize, dim)

    def attend(
        tiles: Array, size: LaunchConfig, *refs: jax.Ref, out_types: tuple[jax.ShapeDtypeStruct, ...]
    ) -> tuple[Array, ...]:
        return launch(
            attention_kernel,
            q,
            pool,
            page_table,
            tiles,
            tiles if batch.ahead is None else batch.ahead,
            *(scales or (tiles, tiles)),
            *refs,
            out_types=out_types,
            grid=(len(tiles) * kv_heads,),
            warps=size.warps,
            stages=size.stages,
            backend=backend,
            PAGE=page_size,
            MAX_PAGES=page_table.shape[1],
            SCALE=float(scale) * math.log2(math.e),
            WINDOW=window or 0,
            TWO_WAY=batch.ahead is not None,
            SCALES=scales.keys.size if scales else 0,
            HAS_E4M3=backend.capability >= 89,
            ROWS=size.rows,
            KEYS=size.keys,
            DECODE=not refs,
            KV_HEADS=kv_heads,
            GROUP=group,
            DIM=dim,
            PADDED_DIM=_padded(dim),
        )

    sizes = {"tokens": tokens, "group": group}
    parts, merges, slots = plan_decodes(
        batch, **sizes, window=window, rows=decode.rows, keys=decode.keys, kv_heads=kv_heads, backend=backend
    )
    out_types = (
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        jax.ShapeDtypeStruct((slots, kv_heads, decode.rows, dim), jnp.float32),
        jax.ShapeDtypeStruct((slots, kv_heads, 2, decode.rows), jnp.float32),
    )
    out, sums, stats = attend(parts, decode, out_types=out_types)
    out_ref = jax.new_ref(out)
    merge(merges, sums, stats, out_ref, group=group, backend=backend)
    if batch.has_prefills(tokens):
        unused = (jax.ShapeDtypeStruct((1,), jnp.float32),) * 2  # Whole tiles have no partial results.
        attend(plan_prefills(batch, **sizes, window=window, rows=prefill.rows), prefill, out_ref, out_types=unused)
    return jax.freeze(out_ref)


def merge(
    merges: Array,
    sums: Array,  # [slots, N, rows, K] float32: each part's weighted values
    stats: Array,  # [slots, N, 2, rows] float32: its peak and its total weight
    out: jax.Ref,  # [T, H, K]
    *,
    group: int,
    backend: Backend,
) -> None:
    """Finish the tiles that were split."""
    (slots, kv_heads, _, rows), dim = stats.shape, sums.shape[-1]
    launch(
        merge_kernel,
        merges,
        sums,
        stats,
        out,
        grid=(min(group, rows), kv_heads, len(merges)),
        warps=4,
        backend=backend,
        ROWS=rows,
        PARTS=min(MERGE_ELEMENTS // _padded(dim), next_power_of_two(slots // 2)),
        KV_HEADS=kv_heads,
        GROUP=group,
        DIM=dim,
        PADDED_DIM=_padded(dim),
    )


def _padded(dim: int) -> int:
    return max(next_power_of_two(dim), 16)
