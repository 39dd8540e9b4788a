"""Cut a ragged batch into tiles of queries.

A plan depends on the batch and not on the layer, so XLA computes it once per step for all layers of a kind. Lists have
a static length that holds the worst case; entries past the live ones are spare.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.batch import RaggedBatch, take


class TilePlan(NamedTuple):
    """Each field is [tiles] int32. Row r is query head `r % G` of token `r // G`, for any one KV head."""

    first_row: Array
    end_row: Array  # one past its last row: a tile never crosses into the next sequence
    shift: Array  # a token's position in its sequence, less its index in the batch
    key_begin: Array
    key_end: Array  # equal to key_begin in a spare tile
    table_row: Array
    first_token: Array  # of its sequence in this step


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def most_tiles(sequences: int, *, tokens: int, shortest: int, longest: int, rows: int, group: int) -> int:
    sequences = min(sequences, tokens // shortest)
    return min(sequences * cdiv(longest * group, rows), (tokens * group + sequences * (rows - 1)) // rows)


def list_tiles(
    batch: RaggedBatch, *, tokens: int, shortest: int, longest: int, rows: int, group: int, window: int | None
) -> tuple[TilePlan, Array]:
    """Tiles of up to `rows` rows for the sequences with `shortest` to `longest` query tokens, and their count."""
    starts, ends = batch.query_starts[:-1], batch.query_starts[1:]
    chosen = (ends - starts >= shortest) & (ends - starts <= longest)
    counts = jnp.where(chosen, lax.div((ends - starts) * group + rows - 1, rows), 0)
    bound = most_tiles(len(starts), tokens=tokens, shortest=shortest, longest=longest, rows=rows, group=group)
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
    of_sequence = take(batch.table_rows, sequence), take(starts, sequence)
    return TilePlan(first_row, end_row, shift, key_begin, key_end, *of_sequence), counts.sum()


def list_spans(batch: RaggedBatch, tokens: int, shortest: int, longest: int, rows: int) -> tuple[Array, Array]:
    """Those tiles for a recurrent layer: [spans, 4] of (first token, end, the first token's position, slot)."""
    tiles, count = list_tiles(batch, tokens=tokens, shortest=shortest, longest=longest, rows=rows, group=1, window=None)
    return jnp.stack([tiles.first_row, tiles.end_row, tiles.first_row + tiles.shift, tiles.table_row], axis=1), count


def _repeat(counts: Array, bound: int) -> tuple[Array, Array, Array]:
    """List owner i `counts[i]` times. Returns each entry's owner, its rank within it, and whether it is live."""
    index, ends = jnp.arange(bound, dtype=jnp.int32), jnp.cumsum(counts)
    owner = (index[:, None] >= ends[:-1]).sum(1, dtype=jnp.int32)
    return owner, index - take(ends - counts, owner), index < ends[-1]
