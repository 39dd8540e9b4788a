"""The Triton source of the gated delta rule; `xla.py` states the chunked form.

The columns of a head's state are independent, so a program owns a block of them from its load to its store. Queries and
keys enter products as they are stored, and their norms scale the results, which spares them a rounding.
"""

import triton
import triton.language as tl

from pallas_kernels import batch
from pallas_kernels.gated_delta import reference

DECODE_TOKENS = tl.constexpr(batch.DECODE_TOKENS)
NORM_EPSILON = tl.constexpr(reference.NORM_EPSILON)


@triton.jit
def delta_decode_kernel(
    qkv,  # [T, WIDTH]
    a,  # [T, A_STRIDE], with the Hv heads from A_START on
    b,  # likewise
    a_log,  # [Hv]
    dt_bias,  # [Hv]
    query_starts,  # [SEQUENCES + 1]
    kv_lengths,  # [SEQUENCES]
    slots,  # [SEQUENCES]
    homes,  # [R] each slot's entry of the state, if HAS_HOMES
    state,  # [any, Hv, K, V]
    gate,  # [T, GATE_STRIDE], with the Hv * V columns from GATE_START on
    norm_weight,  # [V]
    draft_counts,  # [SEQUENCES]
    accepted_counts,  # [SEQUENCES]
    held,  # [R, DRAFTS, Hv, K + V + 1]
    out,  # [T, Hv, V]
    WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,  # at least V
    SEQUENCES: tl.constexpr,
    LANES: tl.constexpr,
    DRAFTS: tl.constexpr,  # the most that a slot holds
    NORMS: tl.constexpr,
    HAS_HOMES: tl.constexpr,
    EPS: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GATE_START: tl.constexpr,
    A_STRIDE: tl.constexpr,
    A_START: tl.constexpr,
    B_STRIDE: tl.constexpr,
    B_START: tl.constexpr,
) -> None:
    """One program advances one head, token by token, for every LANES-th sequence."""
    HELD: tl.constexpr = KEY_DIM + VALUE_DIM + 1
    head = tl.program_id(0)
    # The state takes half of the registers, so addresses must not be hoisted out of these loops.
    for sequence in tl.range(tl.program_id(1), SEQUENCES, LANES, disable_licm=True):
        d, column = tl.arange(0, PADDED_KEY_DIM), tl.arange(0, COLUMNS)
        in_key, in_value = d < KEY_DIM, column < VALUE_DIM
        start, end = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
        slot, resumed = tl.load(slots + sequence).to(tl.int64), tl.load(kv_lengths + sequence) > end - start
        settled, accepted = end, 0
        if DRAFTS:
            settled, accepted = end - tl.load(draft_counts + sequence), tl.load(accepted_counts + sequence)
        if (start < end) & (end - start <= DECODE_TOKENS):
            stored_at = tl.load(homes + slot).to(tl.int64) if HAS_HOMES else slot
            home, owned, memory = _load_state(state, stored_at, resumed, head, d, column, HEADS, KEY_DIM, VALUE_DIM)
            own = held + (slot * (DRAFTS * HEADS) + head) * HELD
            if DRAFTS:
                for draft in tl.range(accepted, disable_licm=True):
                    entry = own + draft * (HEADS * HELD)
                    key = tl.load(entry + d, mask=in_key, other=0.0)
                    change = tl.load(entry + KEY_DIM + column, mask=in_value, other=0.0)
                    memory = memory * tl.load(entry + (HELD - 1)) + key[:, None] * change[None, :]
                tl.debug_barrier()  # A held draft is read by one warp and overwritten by another.
            for token in tl.range(start, end, disable_licm=True):
                queries = qkv + (token * WIDTH + head // (HEADS // KEY_HEADS) * KEY_DIM)
                values = qkv + (token * WIDTH + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM)
                # Loaded as columns, these would impose their layout on the state, at the cost of hundreds of shuffles.
                q = tl.load(queries + d, mask=in_key, other=0.0).to(tl.float32)
                k = tl.load(queries + KEY_HEADS * KEY_DIM + d, mask=in_key, other=0.0).to(tl.float32)
                v = tl.load(values + column, mask=in_value, other=0.0).to(tl.float32)
                raw_a = tl.load(a + token * A_STRIDE + A_START + head)
                raw_b = tl.load(b + token * B_STRIDE + B_START + head)
                if NORMS:
                    gate_at = gate + token * GATE_STRIDE + GATE_START + head * VALUE_DIM + column
                    z = tl.load(gate_at, mask=in_value, other=0.0).to(tl.float32)
                    scale = tl.load(norm_weight + column, mask=in_value, other=0.0) * z / (1 + tl.exp(-z))
                log_decay, beta = _gates(raw_a, raw_b, tl.load(a_log + head), tl.load(dt_bias + head))
                q_scale = _inverse_norm(q, 0) * KEY_DIM**-0.5
                k *= _inverse_norm(k, 0)

                decay = tl.exp(log_decay)
                memory *= decay
                update = beta * (v - tl.sum(k[:, None] * memory, 0))
                memory += k[:, None] * update[None, :]
                if token == settled - 1:
                    tl.store(home, memory, mask=owned)
                if DRAFTS and token >= settled:
                    entry = own + (token - settled) * (HEADS * HELD)
                    tl.store(entry + d, k, mask=in_key)
                    tl.store(entry + KEY_DIM + column, update, mask=in_value)
                    tl.store(entry + (HELD - 1), decay)
                # Read again, now from the nearest cache: it would not fit in registers beside the state and the key.
                q = tl.load(queries + d, mask=in_key, other=0.0, eviction_policy="evict_first").to(tl.float32)
                result = tl.sum(q[:, None] * memory, 0) * q_scale
                if NORMS:
                    result *= tl.rsqrt(tl.sum(result * result, 0) / VALUE_DIM + EPS) * scale
                target = out + (token * HEADS + head) * VALUE_DIM + column
                tl.store(target, result.to(out.dtype.element_ty), mask=in_value)


@triton.jit
def delta_solve_kernel(
    qkv,  # [T, WIDTH]
    a,  # [T, A_STRIDE], with the Hv heads from A_START on
    b,  # likewise
    a_log,  # [Hv]
    dt_bias,  # [Hv]
    spans,  # [chunks, 4]: first token, end, position of the first token, slot
    count,  # [1]: of live spans
    mixes,  # [T, Hv, 2, CHUNK]: a token's weights on its chunk's residuals, for its update and for its output
    scales,  # [T, Hv, 4]: of a token's query and key on the old state, of its key on the new one, and of the old state
    WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,  # log2(CHUNK)
    A_STRIDE: tl.constexpr,
    A_START: tl.constexpr,
    B_STRIDE: tl.constexpr,
    B_START: tl.constexpr,
) -> None:
    """One program does, for one chunk and head, all that does not depend on the state."""
    if tl.program_id(1) >= tl.load(count):
        return
    head, span, i = tl.program_id(0), spans + tl.program_id(1) * 4, tl.arange(0, CHUNK)
    token = tl.load(span) + i
    live = token < tl.load(span + 1)
    q, k = _load_queries_and_keys(qkv, token, live, head, WIDTH, KEY_HEADS, HEADS, KEY_DIM, PADDED_KEY_DIM)
    q_scale, k_scale = _inverse_norm(q.to(tl.float32), 1) * KEY_DIM**-0.5, _inverse_norm(k.to(tl.float32), 1)
    raw_a = tl.load(a + token * A_STRIDE + A_START + head, mask=live, other=0.0)
    raw_b = tl.load(b + token * B_STRIDE + B_START + head, mask=live, other=0.0)
    log_decay, beta = _gates(raw_a, raw_b, tl.load(a_log + head), tl.load(dt_bias + head))

    # After a strong decay, a difference of float32 running sums has few digits, so they are kept in two halves.
    steps = tl.where(live, log_decay, 0.0).to(tl.float64)
    running = tl.cumsum(steps, 0)
    high = running.to(tl.float32)
    low = (running - high.to(tl.float64)).to(tl.float32)
    from_start, to_end = tl.exp(high), tl.exp((tl.sum(steps, 0) - running).to(tl.float32))
    target = scales + (token * HEADS + head) * 4
    tl.store(target, from_start * q_scale, mask=live)
    tl.store(target + 1, from_start * k_scale, mask=live)
    tl.store(target + 2, to_end * k_scale, mask=live)
    tl.store(target + 3, from_start, mask=live)

    row, column = i[:, None], i[None, :]
    exponent = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
    between = tl.where(row >= column, tl.exp(exponent), 0.0) * k_scale[None, :]
    # From here on every term is bounded by 1, so float16 serves, with TF32's digits at twice its speed.
    narrow: tl.constexpr = tl.float32 if q.dtype == tl.float32 else tl.float16
    scores = (_dot(q, tl.trans(k)) * q_scale[:, None] * between).to(narrow)
    lower = tl.where(row > column, _dot(k, tl.trans(k)) * (beta * k_scale)[:, None] * between, 0.0).to(narrow)

    # Inverted diagonal blocks are joined in pairs.
    inverse = tl.where(row == column, 1.0, tl.where(row ^ 1 == column, -lower.to(tl.float32), 0.0))
    for level in range(1, LEVELS):
        blocks = inverse.to(narrow)
        corners = tl.where((row >> level) ^ 1 == column >> level, lower, 0.0).to(narrow)
        inverse -= _dot(_dot(blocks, corners).to(narrow), blocks)
    inverse *= beta[None, :]
    mix = mixes + (token[:, None] * HEADS + head) * (2 * CHUNK) + column
    tl.store(mix, inverse.to(q.dtype), mask=live[:, None])
    # The updates of repeated keys cancel in an output. That is done here, before anything is rounded to bfloat16.
    tl.store(mix + CHUNK, _dot(scores, inverse.to(narrow)).to(q.dtype), mask=live[:, None])


@triton.jit
def delta_scan_kernel(
    qkv,  # [T, WIDTH]
    mixes,  # [T, Hv, 2, CHUNK]
    scales,  # [T, Hv, 4]
    spans,  # [sequences, 4]
    count,  # [1]
    homes,  # [R] each slot's entry of the state, if HAS_HOMES
    state,  # [any, Hv, K, V]
    out,  # [T, Hv, V]
    WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    CHUNK: tl.constexpr,
    STAGES: tl.constexpr,
    HAS_HOMES: tl.constexpr,
) -> None:
    """One program advances COLUMNS columns of one head, chunk by chunk, for every LANES-th sequence."""
    head = tl.program_id(1)
    # Addresses hoisted out of this loop would hold registers throughout the inner one.
    for index in tl.range(tl.program_id(2), tl.load(count), LANES, disable_licm=True):
        span, i = spans + index * 4, tl.arange(0, CHUNK)
        d, column = tl.arange(0, PADDED_KEY_DIM), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
        slot, resumed = tl.load(span + 3).to(tl.int64), tl.load(span + 2) > 0
        stored_at = tl.load(homes + slot).to(tl.int64) if HAS_HOMES else slot
        home, owned, memory = _load_state(state, stored_at, resumed, head, d, column, HEADS, KEY_DIM, VALUE_DIM)
        values, scale = qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM, scales + head * 4
        end = tl.load(span + 1)
        # With stages named here, Triton also fetches ahead the loads that feed no product.
        for first in tl.range(tl.load(span), end, CHUNK, num_stages=STAGES):
            token = first + i
            live = token < end  # The rows beyond may hold NaN, which a weight of zero would not hide.
            cells = live[:, None] & (column < VALUE_DIM)[None, :]
            q, k = _load_queries_and_keys(qkv, token, live, head, WIDTH, KEY_HEADS, HEADS, KEY_DIM, PADDED_KEY_DIM)
            v = tl.load(values + (token[:, None] * WIDTH + column[None, :]), mask=cells, other=0.0)
            mix = mixes + (token[:, None] * HEADS + head) * (2 * CHUNK) + i[None, :]
            to_updates = tl.load(mix, mask=live[:, None], other=0.0)
            to_outputs = tl.load(mix + CHUNK, mask=live[:, None], other=0.0)
            q_scale = tl.load(scale + token * (HEADS * 4), mask=live, other=0.0)[:, None]
            k_scale = tl.load(scale + token * (HEADS * 4) + 1, mask=live, other=0.0)[:, None]
            new_scale = tl.load(scale + token * (HEADS * 4) + 2, mask=live, other=0.0)[:, None]
            decay = tl.load(scale + (tl.minimum(first + CHUNK, end) - 1) * (HEADS * 4) + 3)

            old = memory.to(q.dtype)
            residuals = (v.to(tl.float32) - k_scale * _dot(k, old)).to(q.dtype)
            result = _dot(to_outputs, residuals, q_scale * _dot(q, old))
            target = out + ((token[:, None] * HEADS + head) * VALUE_DIM + column[None, :])
            tl.store(target, result.to(q.dtype), mask=cells)
            updates = _dot(to_updates, residuals)
            if q.dtype == tl.float16:  # An update divided by a tiny key's norm would overflow.
                k = (k.to(tl.float32) * new_scale).to(q.dtype)
            else:
                updates *= new_scale
            memory = _dot(tl.trans(k), updates.to(q.dtype), memory * decay)
        tl.store(home, memory, mask=owned)


@triton.jit
def _load_state(
    state,
    slot: tl.tensor,  # int64, as pools outgrow 2**31 elements
    resumed: tl.tensor,
    head: tl.tensor,
    d: tl.tensor,
    column: tl.tensor,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The pointers, mask and values [PADDED_KEY_DIM, COLUMNS] of a program's block: zeros for a new sequence."""
    home = state + (slot * HEADS + head) * (KEY_DIM * VALUE_DIM) + (d[:, None] * VALUE_DIM + column[None, :])
    owned = (d < KEY_DIM)[:, None] & (column < VALUE_DIM)[None, :]
    return home, owned, tl.load(home, mask=owned & resumed, other=0.0)


@triton.jit
def _load_queries_and_keys(
    qkv,
    token: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    WIDTH: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Those of value head `head`, each [CHUNK, PADDED_KEY_DIM], with zeros for what is masked."""
    d = tl.arange(0, PADDED_KEY_DIM)[None, :]
    at = qkv + (token[:, None] * WIDTH + head // (HEADS // KEY_HEADS) * KEY_DIM + d)
    mask = live[:, None] & (d < KEY_DIM)
    return tl.load(at, mask=mask, other=0.0), tl.load(at + KEY_HEADS * KEY_DIM, mask=mask, other=0.0)


@triton.jit
def _gates(a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The log of the decay, and beta."""
    x = a + dt_bias
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    # log1p(small): the quotient undoes the rounding, whose error a weak decay would gather over thousands of tokens.
    tail = tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))
    return -tl.exp(a_log) * (tl.maximum(x, 0.0) + tail), 1 / (1 + tl.exp(-b))


@triton.jit
def _inverse_norm(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, axis) + NORM_EPSILON)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor, acc=None) -> tl.tensor:
    return tl.dot(left, right, acc, input_precision="ieee")  # The default is TF32.
