"""Ragged paged attention in Mosaic GPU: the launches. The kernel is in `mosaic_kernel.py`.

The plan is the Triton kernel's, with wider tiles. So is the merge, which has no product for tensor cores to do.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.batch import RaggedBatch
from pallas_kernels.paged_attention.mosaic_kernel import Shape, attention_kernel
from pallas_kernels.paged_attention.tiles import MOSAIC
from pallas_kernels.paged_attention.triton import merge
from pallas_kernels.paged_attention.triton_plan import count_shares, plan_work
from pallas_kernels.runtime.mosaic import ROWS, launch


def paged_attention(
    q: Array, pool: Array, page_table: Array, batch: RaggedBatch, *, scale: float, window: int | None, backend: Backend
) -> Array:
    tokens, heads, dim = q.shape
    _, _, kv_heads, page_size, _ = pool.shape
    group = heads // kv_heads
    if window is not None and window >= page_table.shape[1] * page_size:
        window = None  # It hides nothing, and might overflow the masks.
    decode, prefill = (
        Shape(kv_heads, group, page_size, window, float(scale) * math.log2(math.e), *size) for size in MOSAIC[dim]
    )
    # A tile's rows become neighbours. Its readers load 64 each, however few are live.
    rows = q.reshape(tokens, kv_heads, group, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
    rows = jnp.pad(rows, ((0, 0), (0, prefill.readers * ROWS), (0, 0)))
    ahead = None if batch.ahead is None else jnp.pad(batch.ahead.repeat(group) * group, (0, prefill.readers * ROWS))

    def attend(
        tiles: Array, shape: Shape, *refs: jax.Ref, out_types: tuple[jax.ShapeDtypeStruct, ...] = ()
    ) -> tuple[Array, ...]:
        return launch(
            functools.partial(attention_kernel, shape=shape, backend=backend),
            rows,
            pool.reshape(-1, shape.piece, dim),
            page_table,
            tiles,
            ahead,
            *refs,
            name="prefill_kernel" if refs else "decode_kernel",
            out_types=out_types,
            programs=len(tiles) * kv_heads,
            warpgroups=shape.readers + (shape.readers > 1),
            backend=backend,
        )

    plan = functools.partial(plan_work, batch, tokens=tokens, group=group, window=window, backend=backend)
    shares = count_shares(batch, tokens=tokens, window=window, copies=kv_heads, backend=backend)
    parts, merges, _ = plan(decodes=True, rows=decode.rows, keys=decode.keys, shares=shares)
    out_types = (
        jax.ShapeDtypeStruct((tokens * heads, dim), q.dtype),
        jax.ShapeDtypeStruct((shares * kv_heads * ROWS, dim), jnp.float32),
        jax.ShapeDtypeStruct((shares, kv_heads, 2, ROWS), jnp.float32),
    )
    out, sums, stats = attend(parts, decode, out_types=out_types)
    out_ref = jax.new_ref(out)
    # A slot has a warpgroup's rows, even if whole tokens do not fill them.
    merge(merges.at[:, 4].set(ROWS), sums, stats, out_ref, kv_heads=kv_heads, group=group, backend=backend)
    if batch.has_prefills(tokens):
        whole = plan(decodes=False, rows=prefill.readers * prefill.rows, keys=prefill.keys, shares=1)
        attend(whole.parts, prefill, out_ref)
    return jax.freeze(out_ref).reshape(q.shape)
