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
MIN_PART_KEYS = 128  # A shorter part costs more to merge than it saves,
MIN_PART_KEYS_PER_ROW = 4  # and so does one whose partial result is half as large as its keys and values.
SHORT_WINDOW = 1024  # No program with so few keys holds up a card that has enough others.


class TilePlan(NamedTuple):
    """Each field is [tiles] int32. Row r is query head `r % G` of token `r // G`, for any one KV head."""

    first_row: Array
    end_row: Array  # one past its last row: a tile never crosses into the next sequence
    shift: Array  # a token's position in its sequence, less its index in the batch
    key_begin: Array
    key_end: Array  # equal to key_begin in a spare tile
    table_row: Array
    first_token: Array  # of its sequence in this step


class Merges(NamedTuple):
    """One entry for each tile that was split. Each field is [merges] int32."""

    first_row: Array
    end_row: Array  # equal to first_row in a spare entry
    first_slot: Array
    parts: Array


class Work(NamedTuple):
    """One launch's. Each KV head has a program for each part, and the card starts them in order."""

    # [parts, 9]: the fields of `TilePlan`, the slot, and the step's tokens. As a constant of the kernel, that count
    # would cost a compilation for each size of step.
    parts: Array
    merges: Array  # [merges, 5]: the fields of `Merges`, and the rows of a slot
    end: int  # the rows of partial results that it and the launch before it need, for each KV head


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def count_shares(batch: RaggedBatch, *, tokens: int, window: int | None, copies: int, backend: Backend) -> int:
    """Into how many a launch's work is cut, if each part takes `copies` programs. With 1, nothing is ever split."""
    shares = max(PROGRAMS_PER_MULTIPROCESSOR * backend.multiprocessors // copies, 1)
    is_full = tokens // min(batch.longest(tokens), DECODE_TOKENS) >= shares
    return 1 if is_full and window is not None and window <= SHORT_WINDOW else shares


def plan_work(
    batch: RaggedBatch,
    *,
    decodes: bool,  # for the sequences of up to DECODE_TOKENS, or for the others
    tokens: int,
    group: int,
    window: int | None,
    rows: int,
    keys: int,
    shares: int,
    after: int = 0,  # the `end` of the launch before
) -> Work:
    longest = batch.longest(tokens)
    shortest, longest = (1, min(longest, DECODE_TOKENS)) if decodes else (DECODE_TOKENS + 1, longest)
    tiles, _ = list_tiles(
        batch, tokens=tokens, shortest=shortest, longest=longest, rows=rows, group=group, window=window
    )
    first, min_blocks = cdiv(after, rows), cdiv(max(MIN_PART_KEYS, MIN_PART_KEYS_PER_ROW * rows * (not decodes)), keys)
    parts, slot, merges = split_tiles(tiles, shares=shares, block=keys, min_blocks=min_blocks, first_slot=first)
    return Work(
        jnp.stack([*parts, slot, jnp.full_like(slot, tokens)], axis=1),
        jnp.stack([*merges, jnp.full_like(merges.parts, rows)], axis=1),
        (first + shares) * rows if shares > 1 else after,
    )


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
    of_sequence = take(batch.table_rows, sequence), take(starts, sequence)
    return TilePlan(first_row, end_row, shift, key_begin, key_end, *of_sequence), counts.sum()


def list_spans(batch: RaggedBatch, tokens: int, shortest: int, longest: int, rows: int) -> tuple[Array, Array]:
    """Those tiles for a recurrent layer: [spans, 4] of (first token, end, the first token's position, slot)."""
    tiles, count = list_tiles(batch, tokens=tokens, shortest=shortest, longest=longest, rows=rows, group=1, window=None)
    return jnp.stack([tiles.first_row, tiles.end_row, tiles.first_row + tiles.shift, tiles.table_row], axis=1), count


def split_tiles(
    tiles: TilePlan, *, shares: int, block: int, min_blocks: int, first_slot: int = 0
) -> tuple[TilePlan, Array, Merges]:
    """Split each tile along its keys, into a part for each of `shares` equal shares of all the work that it holds.

    One long context is thus spread over the card whether it is alone or among short ones, and a large even batch is not
    split at all. Rounding down leaves no few parts for a last turn of the card. Returns the parts with the longest
    first, each part's slot for its partial result (one of `shares`; -1 for a whole tile) and the merges that finish the
    split tiles.
    """
    first_block = lax.div(tiles.key_begin, block)
    blocks = jnp.where(tiles.key_end > tiles.key_begin, lax.div(tiles.key_end + block - 1, block) - first_block, 0)
    share = jnp.maximum(lax.div(blocks.sum() + shares - 1, shares), 1)
    counts = jnp.minimum(lax.div(blocks, share), lax.div(blocks + min_blocks - 1, min_blocks))
    counts = jnp.maximum(counts, jnp.minimum(blocks, 1))

    # Sums over all pairs of tiles put them in order. That is one launch, and compiles much sooner than a sort.
    index, size = jnp.arange(len(counts)), lax.div(blocks + counts - 1, jnp.maximum(counts, 1))
    is_earlier = (size > size[:, None]) | ((size == size[:, None]) & (index < index[:, None]))
    first_part, slots_before, merge = (
        jnp.where(is_earlier, each, 0).sum(1) for each in (counts, jnp.where(counts > 1, counts, 0), counts > 1)
    )

    tile, rank, live = _spread(first_part, counts, len(counts) + shares - 1)
    parts, count = TilePlan(*(take(field, tile) for field in tiles)), jnp.maximum(take(counts, tile), 1)
    begin, end = ((take(first_block, tile) + lax.div(take(blocks, tile) * (rank + n), count)) * block for n in (0, 1))
    key_begin = jnp.maximum(parts.key_begin, begin)
    key_end = jnp.where(live, jnp.minimum(parts.key_end, end), key_begin)
    slot = jnp.where(count > 1, first_slot + take(slots_before, tile) + rank, -1)

    tile, _, live = _spread(merge, (counts > 1).astype(jnp.int32), min(len(counts), shares // 2))
    first_row = take(tiles.first_row, tile)
    end_row = jnp.where(live, take(tiles.end_row, tile), first_row)
    merges = Merges(first_row, end_row, first_slot + take(slots_before, tile), take(counts, tile))
    return parts._replace(key_begin=key_begin, key_end=key_end), slot, merges


def _spread(firsts: Array, counts: Array, bound: int) -> tuple[Array, Array, Array]:
    """As `_repeat`, for owners whose entries begin at `firsts`, in any order."""
    index = jnp.arange(bound, dtype=jnp.int32)
    owns = (index[:, None] >= firsts) & (index[:, None] < firsts + counts)
    owner = jnp.where(owns, jnp.arange(len(counts)), -1).max(1)
    live, owner = owner >= 0, jnp.maximum(owner, 0)
    return owner, jnp.where(live, index - take(firsts, owner), 0), live


def _repeat(counts: Array, bound: int) -> tuple[Array, Array, Array]:
    """List owner i `counts[i]` times. Returns each entry's owner, its rank within it, and whether it is live."""
    index, ends = jnp.arange(bound, dtype=jnp.int32), jnp.cumsum(counts)
    owner = (index[:, None] >= ends[:-1]).sum(1, dtype=jnp.int32)
    return owner, index - take(ends - counts, owner), index < ends[-1]
