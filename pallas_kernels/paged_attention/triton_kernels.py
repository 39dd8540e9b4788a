"""The Triton source of ragged paged attention.

A tile's rows are (token, query head) pairs of one KV head, so grouped heads share each load of keys and values. Scores
are kept in base 2: SCALE includes log2(e).
"""

import triton
import triton.language as tl

from pallas_kernels.kv_write.triton import load_gates, load_keys, load_queries, load_values, store_heads
from pallas_kernels.triton_pool import decode

NEW_TOKENS = tl.constexpr(4)  # whose keys and values are stored at a time


@triton.jit
def attention_kernel(
    q,  # [T, H, K]; with P, the terms of the layer's projection
    pool,  # [pages, 2, N, PAGE, K]
    first_page,  # [1], from which the table and the slots count
    page_table,  # [rows, MAX_PAGES]
    parts,  # [parts, 9], as in triton_plan.Work
    ahead,  # [T], read only if TWO_WAY
    k_scale,  # [SCALES]
    v_scale,
    cos,  # These five are `rotary_kernel`'s, and are read only with P.
    sin,
    slots,
    q_weight,
    k_weight,
    out,  # [T, H, K]
    sums,  # [slots, N, ROWS, K]
    stats,  # [slots, N, 2, ROWS]
    P: tl.constexpr,  # a `Projection`, or None
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,  # of the values, that one program takes
    PAGE: tl.constexpr,
    MAX_PAGES: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,  # 0 for none
    TWO_WAY: tl.constexpr,
    SCALES: tl.constexpr,  # 0, 1 or KV_HEADS
    HAS_E4M3: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DECODE: tl.constexpr,
) -> None:
    """One program attends one part, for one KV head. With a slot, it leaves a partial result for `merge_kernel`."""
    BANDS: tl.constexpr = PADDED_DIM // COLUMNS
    band, job = tl.program_id(0) % BANDS, tl.program_id(0) // BANDS
    part, head = parts + job // KV_HEADS * 9, job % KV_HEADS
    begin, end = tl.load(part + 3), tl.load(part + 4)
    if begin >= end:
        return
    first_row, end_row, shift = tl.load(part), tl.load(part + 1), tl.load(part + 2)
    pages = page_table + tl.load(part + 5) * MAX_PAGES
    pool += tl.load(first_page).to(tl.int64) * (2 * KV_HEADS * PAGE * DIM)
    cache, scale = pool + head * PAGE * DIM, SCALE
    if SCALES:
        scale *= tl.load(k_scale + head % SCALES)

    row, d = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
    column, live = band * COLUMNS + tl.arange(0, COLUMNS)[None, :], (row < end_row)[:, None]
    if P is None:
        at = _row_offset(row, head, KV_HEADS, GROUP, DIM)[:, None]
        queries = tl.load(q + at + d, mask=live & (d < DIM), other=0.0)
    else:
        tokens, token, query_head = tl.load(part + 8), (row // GROUP)[:, None], (head * GROUP + row % GROUP)[:, None]
        queries = load_queries(q, cos, sin, q_weight, token, query_head, d, live, tokens, P).to(out.dtype.element_ty)
        if P.writes:
            # It stores the new keys that it will read. Another tile of the sequence may store the same bits again.
            for first in range(tl.maximum(tl.load(part + 6), begin - shift), end - shift, NEW_TOKENS):
                new = first + tl.arange(0, NEW_TOKENS)[:, None]
                is_own = new < end - shift
                new_keys = load_keys(q, cos, sin, k_weight, new, head, d, is_own, tokens, P)
                new_values = load_values(q, new, head, d, is_own, tokens, P)
                store_heads(new_keys, pool, slots, k_scale, 0, new, head, d, is_own, P)
                store_heads(new_values, pool, slots, v_scale, 1, new, head, d, is_own, P)
            tl.debug_barrier()
    position = row // GROUP + shift
    common_last = first_row // GROUP + shift  # the last key that every row sees
    if TWO_WAY:
        common_last += tl.load(ahead + first_row // GROUP)

    peak = tl.full([ROWS], -1e30, tl.float32)  # Finite, as a row may see nothing in a block or in a whole part.
    total = tl.full([ROWS], 0.0, tl.float32)
    acc = tl.full([ROWS, COLUMNS], 0.0, tl.float32)

    # Every row sees all of the blocks inner_begin:inner_end, so those need no masks. A decode waits on memory, not on
    # masks, and does better with one unbroken pipeline.
    first_block, end_block = begin // KEYS, (end + KEYS - 1) // KEYS
    inner_begin, inner_end = first_block, first_block
    if not DECODE:
        if WINDOW:
            common_first = (end_row - 1) // GROUP + shift + 1 - WINDOW
            inner_begin = tl.minimum((tl.maximum(common_first, begin) + KEYS - 1) // KEYS, end_block)
        inner_end = tl.maximum(tl.minimum(common_last + 1, end) // KEYS, inner_begin)
        for block in range(inner_begin, inner_end):
            key = block * KEYS + tl.arange(0, KEYS)
            keys, values = _load_block(cache, pages, key, None, d, column, queries.dtype, KV_HEADS, PAGE, DIM, HAS_E4M3)
            peak, total, acc = _accumulate(_score(queries, keys, COLUMNS), values, peak, total, acc, scale)

    youngest = 0
    if TWO_WAY:
        youngest = -tl.load(ahead + row // GROUP, mask=row < end_row, other=0)[:, None]
    inner_blocks = inner_end - inner_begin
    for index in range(first_block, end_block - inner_blocks):  # The blocks on both sides of the inner ones.
        key = tl.where(index < inner_begin, index, index + inner_blocks) * KEYS + tl.arange(0, KEYS)
        owned = (key >= begin) & (key < end)  # Other slots may hold NaN, which a weight of zero would not hide.
        keys, values = _load_block(cache, pages, key, owned, d, column, queries.dtype, KV_HEADS, PAGE, DIM, HAS_E4M3)
        age = position[:, None] - key[None, :]
        visible = age >= youngest
        if WINDOW:
            visible &= age < WINDOW
        scores = tl.where(visible, _score(queries, keys, COLUMNS), float("-inf"))
        peak, total, acc = _accumulate(scores, values, peak, total, acc, scale)

    # Loaded again, or all that follows from the rows would hold registers throughout the loops.
    slot, row = tl.load(part + 7), tl.load(part, volatile=True) + tl.arange(0, ROWS)
    live = (row < end_row)[:, None]
    # A factor of the result is one of each partial result too, so the merge knows of neither.
    if SCALES:
        acc *= tl.load(v_scale + head % SCALES)
    if P is not None and P.gated:
        acc *= load_gates(q, (row // GROUP)[:, None], (head * GROUP + row % GROUP)[:, None], column, live, tokens, P)
    if slot < 0:
        at = _row_offset(row, head, KV_HEADS, GROUP, DIM)[:, None]
        tl.store(out + at + column, (acc * (1 / total)[:, None]).to(out.dtype.element_ty), mask=live & (column < DIM))
    else:
        start = (slot * KV_HEADS + head) * ROWS
        part_row = start + tl.arange(0, ROWS)
        tl.store(sums + part_row[:, None] * DIM + column, acc, mask=live & (column < DIM))
        tl.store(stats + start + part_row, peak, mask=(row < end_row) & (band == 0))
        tl.store(stats + start + ROWS + part_row, total, mask=(row < end_row) & (band == 0))


@triton.jit
def merge_kernel(
    merges,  # [merges, 5], as in triton_plan.Work
    sums,  # [slots, N, rows, K], where each launch has its own count of rows
    stats,  # [slots, N, 2, rows]
    out,  # [T, H, K]
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    LANES: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """One program finishes every LANES-th row of one split tile and KV head: a single row, for a decode."""
    head, merge = tl.program_id(1), merges + tl.program_id(2) * 5
    first_row, end_row = tl.load(merge), tl.load(merge + 1)
    first_slot, parts, rows = tl.load(merge + 2), tl.load(merge + 3), tl.load(merge + 4)
    for row in range(first_row + tl.program_id(0), end_row, LANES):
        d = tl.arange(0, PADDED_DIM)
        peak, total = tl.full([], -1e30, tl.float32), tl.full([], 0.0, tl.float32)
        acc = tl.full([PADDED_DIM], 0.0, tl.float32)
        for first in range(0, parts, PARTS):
            part = first + tl.arange(0, PARTS)
            live = part < parts
            start = ((first_slot + part) * KV_HEADS + head) * rows
            at = start + row - first_row
            peaks = tl.load(stats + start + at, mask=live, other=-1e30)
            totals = tl.load(stats + start + rows + at, mask=live, other=0.0)
            values = tl.load(sums + at[:, None] * DIM + d[None, :], mask=live[:, None] & (d < DIM)[None, :], other=0.0)
            new_peak = tl.maximum(peak, tl.max(peaks, 0))
            weights, decay = tl.exp2(peaks - new_peak), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights * totals, 0)
            acc = acc * decay + tl.sum(weights[:, None] * values, 0)
            peak = new_peak
        target = out + _row_offset(row, head, KV_HEADS, GROUP, DIM) + d
        tl.store(target, (acc / total).to(out.dtype.element_ty), mask=d < DIM)


@triton.jit
def _row_offset(
    row: tl.tensor, head: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Where a row starts in the queries and in the output."""
    return ((row // GROUP * KV_HEADS + head) * GROUP + row % GROUP) * DIM


@triton.jit
def _load_block(
    cache,
    pages,
    key: tl.tensor,
    owned,  # [KEYS] bool, or None for all
    d: tl.tensor,
    column: tl.tensor,
    dtype: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    HAS_E4M3: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """At the positions `key`, the keys' channels `d` and the values' `column`, with zeros for what is masked."""
    key_mask, value_mask = d < DIM, column < DIM
    if owned is None:
        page = tl.load(pages + key // PAGE)
    else:
        page = tl.load(pages + key // PAGE, mask=owned, other=0)
        key_mask, value_mask = key_mask & owned[:, None], value_mask & owned[:, None]
    # Pools outgrow 2**31 elements.
    at = cache + (page.to(tl.int64) * (2 * KV_HEADS * PAGE * DIM) + key % PAGE * DIM)[:, None]
    keys = tl.load(at + d, mask=key_mask, other=0)
    values = tl.load(at + KV_HEADS * PAGE * DIM + column, mask=value_mask, other=0)
    return decode(keys, dtype, HAS_E4M3), decode(values, dtype, HAS_E4M3)


@triton.jit
def _score(queries: tl.tensor, keys: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    if queries.shape[0] >= 64 and COLUMNS > 256:
        # Triton lines up the warps of two chained products along the columns. Each warp would then read all of the
        # queries at every turn, and several would compute the same scores. It sees no chain through a transpose.
        return -tl.trans(-tl.trans(tl.dot(queries, tl.trans(keys), input_precision="ieee")))
    return tl.dot(queries, tl.trans(keys), input_precision="ieee")  # The default is TF32.


@triton.jit
def _accumulate(
    scores: tl.tensor, values: tl.tensor, peak: tl.tensor, total: tl.tensor, acc: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One turn of the online softmax. Scaling after the maximum makes each exponent a single multiply-add."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, decay = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), acc
