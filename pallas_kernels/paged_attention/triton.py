"""Ragged paged attention in Triton: the launches. The kernels are in `triton_kernels.py`.

One attention kernel is launched with two tile sizes. Sequences with few query tokens are bound by memory: they get
narrow tiles, split along their keys to fill the card, and a merge. The others get tiles wide enough for tensor cores.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.launch import launch, next_power_of_two
from pallas_kernels.paged_attention.batch import RaggedBatch
from pallas_kernels.paged_attention.plan import Tiles, cdiv, list_tiles, split_tiles
from pallas_kernels.paged_attention.tiles import TileSize, tile_sizes
from pallas_kernels.paged_attention.triton_kernels import attention_kernel, merge_kernel

DECODE_TOKENS = 16  # Up to this many query tokens count as a decode: drafts, or the tail of a cached prompt.
PROGRAMS_PER_MULTIPROCESSOR = 2  # Splitting aims at this many.
MIN_PART_KEYS = 128  # A shorter part costs more to merge than it saves.
MERGE_ELEMENTS = 4096  # of partial results, per turn of the merge's loop


def paged_attention(
    q: Array, pool: Array, page_table: Array, batch: RaggedBatch, *, scale: float, window: int | None, backend: Backend
) -> Array:
    tokens, heads, dim = q.shape
    _, _, kv_heads, page_size, _ = pool.shape
    if q.size >= 2**31:
        raise ValueError(f"queries of shape {q.shape} are too large for 32-bit offsets: use fewer tokens in a step")
    group, padded_dim = heads // kv_heads, max(next_power_of_two(dim), 16)
    decode, prefill = tile_sizes(backend, q.dtype.itemsize, dim)
    shape: dict[str, Any] = {"KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "PADDED_DIM": padded_dim}
    tiles_of = functools.partial(list_tiles, batch, tokens=tokens, group=group, window=window)

    def attend(
        tiles: Tiles, slot: Array, size: TileSize, *refs: jax.Ref, out_types: tuple[jax.ShapeDtypeStruct, ...]
    ) -> tuple[Array, ...]:
        return launch(
            attention_kernel,
            q,
            pool,
            page_table,
            jnp.stack([*tiles, slot], axis=1),
            *refs,
            out_types=out_types,
            grid=(len(slot) * kv_heads,),
            warps=size.warps,
            stages=size.stages,
            backend=backend,
            PAGE=page_size,
            MAX_PAGES=page_table.shape[1],
            SCALE=float(scale) * math.log2(math.e),
            WINDOW=window or 0,
            ROWS=size.rows,
            KEYS=size.keys,
            DECODE=not refs,
            **shape,
        )

    tiles, _ = tiles_of(shortest=1, longest=DECODE_TOKENS, rows=decode.rows)
    shares = cdiv(PROGRAMS_PER_MULTIPROCESSOR * backend.multiprocessors, kv_heads)
    parts, slot, merges = split_tiles(
        tiles, shares=shares, block=decode.keys, min_blocks=cdiv(MIN_PART_KEYS, decode.keys)
    )
    out_types = (
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        jax.ShapeDtypeStruct((2 * shares, kv_heads, decode.rows, dim), jnp.float32),  # each part's weighted values
        jax.ShapeDtypeStruct((2 * shares, kv_heads, decode.rows, 2), jnp.float32),  # its peak and its total weight
    )
    out, sums, stats = attend(parts, slot, decode, out_types=out_types)
    out_ref = jax.new_ref(out)
    launch(
        merge_kernel,
        jnp.stack(merges, axis=1),
        sums,
        stats,
        out_ref,
        grid=(min(group, decode.rows), kv_heads, len(merges.parts)),
        warps=4,
        backend=backend,
        ROWS=decode.rows,
        PARTS=min(MERGE_ELEMENTS // padded_dim, next_power_of_two(shares)),
        **shape,
    )

    if tokens > DECODE_TOKENS:
        tiles, count = tiles_of(shortest=DECODE_TOKENS + 1, longest=tokens, rows=prefill.rows)
        # Start the tiles at the end of a prompt first, as they see the most keys; spare ones stay last.
        index = jnp.arange(len(tiles.first_row))
        order = jnp.where(index < count, count - 1 - index, index)
        unused = (jax.ShapeDtypeStruct((1,), jnp.float32),) * 2  # Whole tiles have no partial results.
        attend(Tiles(*(field[order] for field in tiles)), jnp.full_like(order, -1), prefill, out_ref, out_types=unused)
    return jax.freeze(out_ref)
