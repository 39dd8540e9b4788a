"""Cut a ragged batch into tiles of queries, and tiles into parts of their keys.

A plan depends on the batch and not on the layer, so XLA computes it once per step for all layers of a kind. Lists have
a static length that holds the worst case; entries past the live ones are spare.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.backend import Backend
from pallas_kernels.batch import DECODE_TOKENS, RaggedBatch, take

PROGRAMS_PER_MULTIPROCESSOR = 2  # Splitting aims at this many.
MIN_PART_KEYS = 128  # A shorter part costs more to merge than it saves.


class TilePlan(NamedTuple):
    """Each field is [tiles] int32. Row r is query head `r % G` of token `r // G`, for any one KV head."""

    first_row: Array
    end_row: Array  # one past its last row: a tile never crosses into the next sequence
    shift: Array  # a token's position in its sequence, less its index in the batch
    key_begin: Array
    key_end: Array  # equal to key_begin in a spare tile
    table_row: Array


class Merges(NamedTuple):
    """One entry for each tile that was split. Each field is [merges] int32."""

    first_row: Array
    end_row: Array  # equal to first_row in a spare entry
    first_slot: Array
    parts: Array


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def plan_decodes(
    batch: RaggedBatch,
    *,
    tokens: int,
    group: int,
    window: int | None,
    rows: int,
    keys: int,
    kv_heads: int,
    backend: Backend,
) -> tuple[Array, Array, int]:
    """The parts [parts, 7] as `TilePlan`'s fields and a slot, the merges [merges, 4], and the count of slots."""
    longest = min(batch.longest(tokens), DECODE_TOKENS)
    tiles, _ = list_tiles(batch, tokens=tokens, shortest=1, longest=longest, rows=rows, group=group, window=window)
    shares = cdiv(PROGRAMS_PER_MULTIPROCESSOR * backend.multiprocessors, kv_heads)
    parts, slot, merges = split_tiles(tiles, shares=shares, block=keys, min_blocks=cdiv(MIN_PART_KEYS, keys))
    return jnp.stack([*parts, slot], axis=1), jnp.stack(merges, axis=1), 2 * shares


def plan_prefills(batch: RaggedBatch, *, tokens: int, group: int, window: int | None, rows: int) -> Array:
    """Whole tiles [tiles, 7], in the form of `plan_decodes`'s parts."""
    tiles, count = list_tiles(
        batch, tokens=tokens, shortest=DECODE_TOKENS + 1, longest=tokens, rows=rows, group=group, window=window
    )
    # Start the tiles at the end of a prompt first, as they see the most keys; spare ones stay last.
    index = jnp.arange(len(tiles.first_row))
    order = jnp.where(index < count, count - 1 - index, index)
    return jnp.stack([*(field[order] for field in tiles), jnp.full_like(order, -1)], axis=1)


def list_tiles(
    batch: RaggedBatch, *, tokens: int, shortest: int, longest: int, rows: int, group: int, window: int | None
) -> tuple[TilePlan, Array]:
    """Tiles of up to `rows` rows for the sequences with `shortest` to `longest` query tokens, and their count."""
    starts, ends = batch.query_starts[:-1], batch.query_starts[1:]
    chosen = (ends - starts >= shortest) & (ends - starts <= longest)
    counts = jnp.where(chosen, lax.div((ends - starts) * group + rows - 1, rows), 0)
    sequences = min(len(starts), tokens // shortest)
    bound = min(sequences * cdiv(longest * group, rows), (tokens * group + sequences * (rows - 1)) // rows)
    sequence, rank, live = _repeat(counts, bound)

    first_row = take(starts, sequence) * group + rank * rows
    end_row = jnp.minimum(first_row + rows, take(ends, sequence) * group)
    shift = take(batch.kv_lengths - ends, sequence)
    last_token = lax.div(end_row - 1, group)
    key_end = last_token + shift + 1
    if batch.ahead is not None:
        key_end += batch.ahead.at[last_token].get(mode="clip", wrap_negative_indices=False)
    key_begin = jnp.zeros_like(key_end)
    if window is not None:
        key_begin = jnp.maximum(lax.div(first_row, group) + shift - window + 1, 0)
    key_end = jnp.where(live, key_end, key_begin)
    return TilePlan(first_row, end_row, shift, key_begin, key_end, take(batch.table_rows, sequence)), counts.sum()


def list_spans(batch: RaggedBatch, tokens: int, shortest: int, longest: int, rows: int) -> tuple[Array, Array]:
    """Those tiles for a recurrent layer: [spans, 4] of (first token, end, the first token's position, slot)."""
    tiles, count = list_tiles(batch, tokens=tokens, shortest=shortest, longest=longest, rows=rows, group=1, window=None)
    return jnp.stack([tiles.first_row, tiles.end_row, tiles.first_row + tiles.shift, tiles.table_row], axis=1), count


def split_tiles(tiles: TilePlan, *, shares: int, block: int, min_blocks: int) -> tuple[TilePlan, Array, Merges]:
    """Split tiles along their keys so that no part has more than one of `shares` equal shares of all the work.

    One long context is thus spread over the card whether it is alone or among short ones, and a large even batch is not
    split at all. Returns the parts, each part's slot for its partial result (below `2 * shares`; -1 for a whole tile)
    and the merges that finish the split tiles.
    """
    first_block = lax.div(tiles.key_begin, block)
    blocks = jnp.where(tiles.key_end > tiles.key_begin, lax.div(tiles.key_end + block - 1, block) - first_block, 0)
    share = jnp.maximum(lax.div(blocks.sum() + shares - 1, shares), min_blocks)
    counts = lax.div(blocks + share - 1, share)
    slots = jnp.where(counts > 1, counts, 0)
    first_slot = jnp.cumsum(slots) - slots

    tile, rank, live = _repeat(counts, len(counts) + shares - 1)
    parts = TilePlan(*(take(field, tile) for field in tiles))
    size = take(lax.div(blocks + counts - 1, jnp.maximum(counts, 1)), tile)  # Equal parts, not a short last one.
    begin = (take(first_block, tile) + rank * size) * block
    key_begin = jnp.maximum(parts.key_begin, begin)
    key_end = jnp.where(live, jnp.minimum(parts.key_end, begin + size * block), key_begin)
    slot = jnp.where(take(counts, tile) > 1, take(first_slot, tile) + rank, -1)

    tile, _, live = _repeat((counts > 1).astype(jnp.int32), min(len(counts), shares))
    first_row = take(tiles.first_row, tile)
    end_row = jnp.where(live, take(tiles.end_row, tile), first_row)
    merges = Merges(first_row, end_row, take(first_slot, tile), take(counts, tile))
    return parts._replace(key_begin=key_begin, key_end=key_end), slot, merges


def _repeat(counts: Array, bound: int) -> tuple[Array, Array, Array]:
    """List owner i `counts[i]` times. Returns each entry's owner, its rank within it, and whether it is live."""
    index, ends = jnp.arange(bound, dtype=jnp.int32), jnp.cumsum(counts)
    owner = (index[:, None] >= ends[:-1]).sum(1, dtype=jnp.int32)
    return owner, index - take(ends - counts, owner), index < ends[-1]
