"""A launch's list of work: the batch's tiles, cut along their keys into parts, and the merges that finish those.

One small kernel makes it, and is built once for all sizes and layers. As XLA's fusions it would be eight launches, and
half of what a step takes to compile. It depends on the batch alone, so XLA keeps one for each kind of layer.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
import triton.language as tl
from jax import Array

from pallas_kernels.backend import Backend
from pallas_kernels.batch import DECODE_TOKENS, RaggedBatch
from pallas_kernels.paged_attention.plan import cdiv, most_tiles
from pallas_kernels.runtime.launch import launch

PROGRAMS_PER_MULTIPROCESSOR = 2  # Splitting aims at this many.
MIN_PART_KEYS = 128  # A shorter part costs more to merge than it saves,
MIN_PART_KEYS_PER_ROW = 4  # and so does one whose partial result is half as large as its keys and values.
SHORT_WINDOW = 1024  # No program with so few keys holds up a card that has enough others.
BLOCK = tl.constexpr(32)  # sequences, tiles or parts at a time


class Work(NamedTuple):
    """One launch's. Each KV head has a program for each part, and the card starts them in order. A spare is zeros."""

    # [parts, 9]: the fields of `TilePlan`, the slot of its partial result (-1 for a whole tile), and the step's tokens.
    # As a constant of the kernel, that count would cost a compilation for each size of step.
    parts: Array
    merges: Array  # [merges, 5]: a split tile's first and end rows, its first slot, its parts, and the rows of a slot
    end: int  # the rows of partial results that it and the launch before it need, for each KV head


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
    backend: Backend,
) -> Work:
    """Each tile gets a part for each of `shares` equal shares of all the work that it holds. The longest come first.

    One long context is thus spread over the card whether it is alone or among short ones, and a large even batch is not
    split at all. Rounding down leaves no few parts for a last turn of the card.
    """
    sequences, longest = len(batch.kv_lengths), batch.longest(tokens)
    shortest, longest = (1, min(longest, DECODE_TOKENS)) if decodes else (DECODE_TOKENS + 1, longest)
    tiles = most_tiles(sequences, tokens=tokens, shortest=shortest, longest=longest, rows=rows, group=group)
    first, min_blocks = cdiv(after, rows), cdiv(max(MIN_PART_KEYS, MIN_PART_KEYS_PER_ROW * rows * (not decodes)), keys)
    most_parts, most_merges = tiles + shares - 1, min(tiles, shares // 2)
    shapes = (tiles, 9), (most_parts, 9), (max(most_merges, 1), 5)
    tiling = sequences, shortest, longest, group, rows, window or 2**30, keys
    splitting = shares, min_blocks, first, tokens, most_parts, max(most_merges, 1)
    _, parts, merges = launch(
        plan_kernel,
        *(batch.query_starts, batch.kv_lengths, batch.table_rows),
        batch.kv_lengths if batch.ahead is None else batch.ahead,
        jnp.asarray(np.array([*tiling, *splitting], np.int32)),
        out_types=tuple(jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes),
        grid=(1,),
        warps=4,
        backend=backend,
        TWO_WAY=batch.ahead is not None,
    )
    return Work(parts, merges[:most_merges], (first + shares) * rows if shares > 1 else after)


@triton.jit
def plan_kernel(
    query_starts,  # These four are `RaggedBatch`'s.
    kv_lengths,
    table_rows,
    ahead,  # read only if TWO_WAY
    sizes,  # [13], as `plan_work` lists them
    tiles,  # [tiles, 9] scratch: the fields of `TilePlan`, the count of parts, and the blocks of keys in the longest
    parts,
    merges,
    TWO_WAY: tl.constexpr,
) -> None:
    """One program. Each of its stages reads what other threads stored in the one before."""
    count, all_blocks = _list_tiles(query_starts, kv_lengths, table_rows, ahead, sizes, tiles, TWO_WAY)
    tl.debug_barrier()
    used, split = _count_parts(sizes, tiles, count, all_blocks)
    tl.debug_barrier()
    _list_parts(sizes, tiles, count, parts, merges)
    _clear(parts, used * 9, tl.load(sizes + 11) * 9)
    _clear(merges, split * 5, tl.load(sizes + 12) * 5)


@triton.jit
def _list_tiles(query_starts, kv_lengths, table_rows, ahead, sizes, tiles, TWO_WAY: tl.constexpr):
    """As `plan.list_tiles`. Gives their count, and their blocks of keys in all."""
    sequences, shortest, longest = tl.load(sizes), tl.load(sizes + 1), tl.load(sizes + 2)
    group, rows, window, keys = tl.load(sizes + 3), tl.load(sizes + 4), tl.load(sizes + 5), tl.load(sizes + 6)
    count, all_blocks = 0, 0
    for first in range(0, sequences, BLOCK):
        sequence = first + tl.arange(0, BLOCK)[:, None]
        exists = sequence < sequences
        start, end = tl.load(query_starts + sequence, exists, 0), tl.load(query_starts + sequence + 1, exists, 0)
        shift, table_row = tl.load(kv_lengths + sequence, exists, 0) - end, tl.load(table_rows + sequence, exists, 0)
        own = tl.where((end - start >= shortest) & (end - start <= longest), tl.cdiv((end - start) * group, rows), 0)
        first_tile = count + tl.cumsum(own, 0) - own
        for first_rank in range(0, tl.max(own), BLOCK):
            rank = first_rank + tl.arange(0, BLOCK)[None, :]
            live, tile = rank < own, tiles + (first_tile + rank) * 9
            first_row = start * group + rank * rows
            end_row = tl.minimum(first_row + rows, end * group)
            last_token = (end_row - 1) // group
            key_begin, key_end = tl.maximum(first_row // group + shift - window + 1, 0), last_token + shift + 1
            if TWO_WAY:
                key_end += tl.load(ahead + last_token, live, 0)
            _store(tile, live, (first_row, end_row, shift, key_begin, key_end, table_row, start))
            all_blocks += tl.sum(tl.where(live, tl.cdiv(key_end, keys) - key_begin // keys, 0))
        count += tl.sum(own)
    return count, all_blocks


@triton.jit
def _count_parts(sizes, tiles, count, all_blocks):
    """Gives the parts in all, and the tiles that have several."""
    keys, shares, min_blocks = tl.load(sizes + 6), tl.load(sizes + 7), tl.load(sizes + 8)
    share, used, split = tl.maximum(tl.cdiv(all_blocks, shares), 1), 0, 0
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        live, tile = index < count, tiles + index * 9
        blocks = tl.cdiv(tl.load(tile + 4, live, 0), keys) - tl.load(tile + 3, live, 0) // keys
        own = tl.maximum(tl.minimum(blocks // share, tl.cdiv(blocks, min_blocks)), 1)
        _store(tile + 7, live, (own, tl.cdiv(blocks, own)))
        used += tl.sum(tl.where(live, own, 0))
        split += tl.sum(tl.where(own > 1, 1, 0))
    return used, split


@triton.jit
def _list_parts(sizes, tiles, count, parts, merges) -> None:
    rows, keys, first_slot, tokens = tl.load(sizes + 4), tl.load(sizes + 6), tl.load(sizes + 9), tl.load(sizes + 10)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)[:, None]
        live, tile = index < count, tiles + index * 9
        own, size = tl.load(tile + 7, live, 0), tl.load(tile + 8, live, 0)
        # Sums over all pairs of tiles put them in order.
        before = tl.zeros([BLOCK, BLOCK], tl.int32)
        slots_before, merges_before = before, before
        for first_other in range(0, count, BLOCK):
            other = first_other + tl.arange(0, BLOCK)[None, :]
            theirs = tl.load(tiles + other * 9 + 7, other < count, 0)
            their_size = tl.load(tiles + other * 9 + 8, other < count, 0)
            earlier = tl.where((their_size > size) | ((their_size == size) & (other < index)), theirs, 0)
            before += earlier
            slots_before += tl.where(earlier > 1, earlier, 0)
            merges_before += tl.where(earlier > 1, 1, 0)
        first_part, slot = tl.sum(before, 1)[:, None], first_slot + tl.sum(slots_before, 1)[:, None]

        first_row, end_row, shift = tl.load(tile, live, 0), tl.load(tile + 1, live, 0), tl.load(tile + 2, live, 0)
        key_begin, key_end = tl.load(tile + 3, live, 0), tl.load(tile + 4, live, 0)
        table_row, first_token = tl.load(tile + 5, live, 0), tl.load(tile + 6, live, 0)
        _store(merges + tl.sum(merges_before, 1)[:, None] * 5, own > 1, (first_row, end_row, slot, own, rows))
        first_block = key_begin // keys
        blocks, divisor = tl.cdiv(key_end, keys) - first_block, tl.maximum(own, 1)
        for first_rank in range(0, tl.max(own), BLOCK):
            rank = first_rank + tl.arange(0, BLOCK)[None, :]
            begin = tl.maximum((first_block + blocks * rank // divisor) * keys, key_begin)
            end = tl.minimum((first_block + blocks * (rank + 1) // divisor) * keys, key_end)
            own_slot = tl.where(own > 1, slot + rank, -1)
            fields = (first_row, end_row, shift, begin, end, table_row, first_token, own_slot, tokens)
            _store(parts + (first_part + rank) * 9, rank < own, fields)


@triton.jit
def _store(entry, mask, fields) -> None:
    for at in tl.static_range(len(fields)):
        tl.store(entry + at, fields[at], mask)


@triton.jit
def _clear(array, start, end) -> None:
    for first in range(start, end, BLOCK * BLOCK):
        at = first + tl.arange(0, BLOCK * BLOCK)
        tl.store(array + at, 0, at < end)
