"""Paged attention in plain XLA, at a cost that follows the live contexts: the CPU path.

A loop visits tiles of one sequence's query tokens, and an inner loop visits blocks of that tile's keys with an online
softmax. Both trip counts are values, so nothing depends on the size of the table or of the pool.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.paged_attention.batch import RaggedBatch

PREFILL_TOKENS = 64
PREFILL_KEYS = 128
DECODE_KEYS = 128


class _Tile(NamedTuple):
    token: Array  # its first token in the flat batch
    position: Array  # that token's position in its sequence
    end: Array  # one past the last key that it sees
    table_row: Array


def paged_attention(
    q: Array, pool: Array, page_table: Array, batch: RaggedBatch, *, scale: float, window: int | None
) -> Array:
    tokens, heads, dim = q.shape
    lengths = jnp.diff(batch.query_starts)
    width = min(tokens, PREFILL_TOKENS)
    # A sequence's last tile runs over into the rows that follow. Tiles go in order and decodes go last, so the owners
    # of those rows overwrite them; the spare rows keep the very last tile in bounds.
    queries = jnp.pad(q.astype(jnp.float32) * scale, ((0, width - 1), (0, 0), (0, 0)))
    out = jnp.zeros_like(queries)
    passes = [(lengths > 1, width, PREFILL_KEYS)] * (tokens > 1) + [(lengths == 1, 1, DECODE_KEYS)]
    for chosen, width, block in passes:
        tiles, count = _list_tiles(batch, chosen, width, tokens)

        def visit(index, out):
            tile = _Tile(*tiles[index])
            result = _attend(
                lax.dynamic_slice_in_dim(queries, tile.token, width), pool, page_table, tile, block, window
            )
            return lax.dynamic_update_slice_in_dim(out, result, tile.token, 0)

        out = lax.fori_loop(0, count, visit, out)
    return out[:tokens].astype(q.dtype)


def _list_tiles(batch, chosen, width, tokens):
    starts, ends = batch.query_starts[:-1], batch.query_starts[1:]
    counts = jnp.where(chosen, (ends - starts + width - 1) // width, 0)
    last = jnp.cumsum(counts)
    index = jnp.arange(min(tokens, tokens // width + len(counts)))
    sequence = (index[:, None] >= last[:-1]).sum(1)
    token = starts[sequence] + (index - (last - counts)[sequence]) * width
    length = batch.kv_lengths[sequence]
    position = length - (ends[sequence] - token)
    return jnp.stack([token, position, jnp.minimum(position + width, length), batch.table_rows[sequence]], 1), last[-1]


def _attend(q, pool, page_table, tile, block, window):
    width, heads, dim = q.shape
    _, _, kv_heads, page_size, _ = pool.shape
    group = heads // kv_heads
    pages = max(block // page_size, 1)
    block = pages * page_size
    q = q.reshape(width, kv_heads, group, dim).swapaxes(0, 1).reshape(kv_heads, -1, dim)
    position = tile.position + jnp.arange(width * group)[:, None] // group
    begin = 0 if window is None else jnp.maximum(tile.position - window + 1, 0)

    def step(index, state):
        peak, total, acc = state
        key = index * block + jnp.arange(block)
        numbers = page_table.at[tile.table_row, index * pages + jnp.arange(pages)].get(mode="clip")
        cache = pool.at[numbers].get(mode="clip").astype(jnp.float32)
        keys, values = cache.transpose(1, 2, 0, 3, 4).reshape(2, kv_heads, block, dim)
        values = jnp.where(((key >= begin) & (key < tile.end))[:, None], values, 0)
        visible = key <= position
        if window is not None:
            visible &= key > position - window
        scores = jnp.where(visible, jnp.einsum("nrk,nck->nrc", q, keys, precision="highest"), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(2, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        acc = acc * decay + jnp.einsum("nrc,nck->nrk", weights, values, precision="highest")
        return new_peak, total * decay + weights.sum(2, keepdims=True), acc

    zeros = jnp.zeros((kv_heads, width * group, 1), jnp.float32)
    _, total, acc = lax.fori_loop(
        begin // block, (tile.end + block - 1) // block, step, (zeros - 1e30, zeros, jnp.zeros_like(q))
    )
    return (acc / total).reshape(kv_heads, width, group, dim).swapaxes(0, 1).reshape(width, heads, dim)
