"""The gated delta rule in plain XLA, at a cost that follows the live tokens and sequences.

A loop visits chunks of Q tokens of one sequence and advances that sequence's slot in place. With G the running sum of
the log decays and D[i, j] = exp(G[i] - G[j]) for j <= i, a chunk does at once what its tokens would do in turn:

    U = inverse(I + strictly_lower(beta * (k @ k.T) * D)) @ (beta * (v - exp(G) * k @ S))
    out = exp(G) * q @ S + ((q @ k.T) * D) @ U
    S = exp(G[-1]) * S + (D[-1] * k).T @ U
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_kernels.batch import DECODE_TOKENS, Drafts, RaggedBatch
from pallas_kernels.gated_delta.reference import NORM_EPSILON, GatedNorm
from pallas_kernels.paged_attention.plan import list_spans

CHUNK_TOKENS = 32

_einsum = functools.partial(jnp.einsum, precision="highest")
_slice = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
_update = functools.partial(lax.dynamic_update_slice_in_dim, axis=0, allow_negative_indices=False)


def gated_delta(
    qkv: Array,
    a: Array,
    b: Array,
    a_log: Array,
    dt_bias: Array,
    state: Array,
    batch: RaggedBatch,
    norm: GatedNorm | None,
    drafts: Drafts | None,
    homes: Array | None,
) -> tuple[Array, ...]:
    tokens, (_, heads, key_dim, value_dim) = len(qkv), state.shape
    spare = CHUNK_TOKENS - 1 if batch.has_prefills(tokens) else 0
    qk, values = jnp.split(qkv.astype(jnp.float32), [qkv.shape[1] - heads * value_dim], axis=1)
    qk = qk.reshape(tokens, 2, -1, key_dim)
    qk *= lax.rsqrt((qk * qk).sum(3, keepdims=True) + NORM_EPSILON)
    gates = jnp.stack([-jnp.exp(a_log) * jax.nn.softplus(a + dt_bias), jax.nn.sigmoid(b)], axis=1)
    # A sequence's last chunk runs over into the rows that follow. Chunks go in order and decodes go last, so the owners
    # of those rows overwrite them; the spare rows keep the very last chunk in bounds.
    inputs = [
        jnp.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1))
        for array in (qk, values.reshape(tokens, heads, value_dim), gates)
    ]

    def spans(shortest: int, longest: int, width: int) -> tuple[Array, Array]:
        return list_spans(batch, tokens, shortest, longest, width)

    def advance(carry: tuple[Array, Array], table: Array, count: Array, width: int) -> tuple[Array, Array]:
        def visit(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            out, state = carry
            first, end, position, slot = _slice(table, index, 1)[0]
            slot = _home(slot, homes)
            rows = [_slice(array, first, width) for array in inputs]
            if width > 1:  # Rows of zeros leave the state as it is, and hide a neighbour's NaN.
                live = jnp.arange(width) < end - first
                rows = [jnp.where(jnp.expand_dims(live, range(1, array.ndim)), array, 0) for array in rows]
            result, memory, *_ = (_chunk if width > 1 else _token)(_slice(state, slot, 1)[0], position > 0, *rows)
            return _update(out, result, first), _update(state, memory[None], slot)

        return lax.fori_loop(0, count, visit, carry)

    def look_ahead(out: Array, state: Array, drafts: Drafts) -> tuple[Array, Array]:
        """The drafts' outputs, from a copy of each slot's state, and what is held of them."""

        def visit(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            first, end, slot = _slice(table, index, 1)[0]

            def step(token: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
                out, held, memory = carry
                result, memory, kept = _token(memory, jnp.array(True), *(_slice(array, token, 1) for array in inputs))
                held = lax.dynamic_update_slice(held, kept[None, None], (slot, token - first, 0, 0))
                return _update(out, result, token), held, memory

            return lax.fori_loop(first, end, step, (*carry, _slice(state, _home(slot, homes), 1)[0]))[:2]

        ends = batch.query_starts[1:]
        table, count = _chosen(jnp.stack([ends - drafts.counts, ends, batch.table_rows], 1), drafts.counts > 0)
        return lax.fori_loop(0, count, visit, (out, drafts.held))

    decodes, count = spans(1, DECODE_TOKENS, 1)
    if drafts is not None:
        state = _catch_up(state, batch, drafts, homes)
        decodes, count = _chosen(decodes, (drafts.rank(batch, decodes[:, 0]) < 0) & (jnp.arange(len(decodes)) < count))
    carry = jnp.zeros_like(inputs[1]), state
    if batch.has_prefills(tokens):
        carry = advance(carry, *spans(DECODE_TOKENS + 1, tokens, CHUNK_TOKENS), CHUNK_TOKENS)
    out, *pools = advance(carry, decodes, count, 1)
    if drafts is not None:
        out, held = look_ahead(out, pools[0], drafts)
        pools.append(held)
    out = out[:tokens] * key_dim**-0.5
    return (out if norm is None else norm(out)).astype(qkv.dtype), *pools


def _home(slot: Array, homes: Array | None) -> Array:
    return slot if homes is None else _slice(homes, slot, 1)[0]


def _chosen(table: Array, kept: Array) -> tuple[Array, Array]:
    """The table with those rows first, and their count."""
    return table[jnp.argsort(~kept, stable=True)], kept.sum()


def _catch_up(state: Array, batch: RaggedBatch, drafts: Drafts, homes: Array | None) -> Array:
    """Applies the accepted drafts, in one pass over each state that has any."""
    key_dim, rank = state.shape[2], jnp.arange(drafts.held.shape[1])[:, None]
    is_due = (drafts.accepted > 0) & (jnp.diff(batch.query_starts) > 0)
    table, count = _chosen(jnp.stack([drafts.accepted, batch.table_rows], 1), is_due)

    def visit(index: Array, state: Array) -> Array:
        accepted, slot = _slice(table, index, 1)[0]
        held = jnp.where(rank[..., None] < accepted, _slice(drafts.held, slot, 1)[0], 0)  # [D, Hv, K + V + 1]
        decays = jnp.where(rank < accepted, held[..., -1], 1)
        later = jnp.where((rank < rank.T)[..., None], decays, 1).prod(1)  # [D, Hv]: of the drafts after each
        added = _einsum("dhk,dhv->hkv", held[..., :key_dim] * later[..., None], held[..., key_dim:-1])
        home = _home(slot, homes)
        return _update(state, decays.prod(0)[:, None, None] * _slice(state, home, 1) + added, home)

    return lax.fori_loop(0, count, visit, state)


def _token(memory: Array, resumed: Array, qk: Array, values: Array, gates: Array) -> tuple[Array, ...]:
    """`_chunk` for Q = 1, with one pass over the state to read it and one to update it; then the token's held form."""
    qk = qk[0].swapaxes(0, 1).repeat(len(memory) // qk.shape[2], axis=0)  # [Hv, 2, K]
    decay, beta = jnp.exp(gates[0, 0, :, None]), gates[0, 1, :, None]
    recalled = jnp.where(resumed, _einsum("hxk,hkv->hxv", qk, memory), 0)
    update = beta * (values[0] - decay * recalled[:, 1])
    out = decay * recalled[:, 0] + (qk[:, 0] * qk[:, 1]).sum(1, keepdims=True) * update
    memory = jnp.where(resumed, decay[:, :, None] * memory, 0) + qk[:, 1, :, None] * update[:, None, :]
    return out[None], memory, jnp.hstack([qk[:, 1], update, decay])


def _chunk(memory: Array, resumed: Array, qk: Array, values: Array, gates: Array) -> tuple[Array, Array]:
    """[Hv, K, V], [], [Q, 2, Hk, K], [Q, Hv, V] and [Q, 2, Hv] to the results [Q, Hv, V] and the new state."""
    width, heads, _ = values.shape
    qk = qk.transpose(2, 1, 0, 3).repeat(heads // qk.shape[2], axis=0).reshape(heads, 2 * width, -1)  # [Hv, 2 * Q, K]
    keys, (log_decay, beta) = qk[:, width:], gates.transpose(1, 2, 0)[..., None]  # The gates are [Hv, Q, 1].

    # Each span of log decays is summed by itself: after a strong decay, a difference of running sums has few digits.
    spans = np.tri(width)[:, None, :] * np.tri(width, width + 1).T  # [i, j, m]: j <= m <= i
    decays = jnp.exp(_einsum("hm,ijm->hij", log_decay[..., 0], spans.astype(np.float32)))
    from_start, between = decays[:, :, :1], jnp.where(np.tri(width, dtype=bool), decays[:, :, 1:], 0)

    scores = _einsum("hik,hjk->hij", qk, keys)
    recalled = jnp.where(resumed, _einsum("hik,hkv->hiv", qk, memory), 0)  # Zeroing the state first would copy it.
    inverse = _invert_unit_lower(beta * scores[:, width:] * between)
    updates = _einsum("hij,hjv->hiv", inverse, beta * (values.swapaxes(0, 1) - from_start * recalled[:, width:]))
    out = from_start * recalled[:, :width] + _einsum("hij,hjv->hiv", scores[:, :width] * between, updates)
    added = _einsum("hki,hiv->hkv", keys.swapaxes(1, 2) * between[:, -1:], updates)
    return out.swapaxes(0, 1), jnp.where(resumed, from_start[:, -1:] * memory, 0) + added


def _invert_unit_lower(matrix: Array) -> Array:
    """The inverse of I + strictly_lower(matrix), by joining inverted diagonal blocks in pairs.

    Every term is bounded by 1. A product of powers of the matrix would cancel ruinously when keys repeat.
    """
    index = np.arange(matrix.shape[1], dtype=np.int32)
    apart = np.tril(index[:, None] ^ index)  # Its highest bit is the level at which i and j first share a block.

    def join(level: Array, inverse: Array) -> Array:
        corners = jnp.where(apart >> level == 1, matrix, 0)
        return inverse - _einsum("hij,hjk->hik", _einsum("hij,hjk->hik", inverse, corners), inverse)

    pairs = jnp.eye(len(index)) - jnp.where(apart == 1, matrix, 0)
    return lax.fori_loop(1, (len(index) - 1).bit_length(), join, pairs)
