"""The causal convolution in plain XLA. It reads and writes only the batch's own slots."""

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch import Drafts, RaggedBatch, take


def causal_conv(x: Array, weight: Array, state: Array, batch: RaggedBatch, drafts: Drafts | None) -> tuple[Array, ...]:
    (tokens, channels), past = x.shape, state.shape[1]
    starts, ends = batch.query_starts[:-1], batch.query_starts[1:]
    history = take(state, batch.table_rows)  # [S, W - 1, C]
    if drafts is not None:
        rows, index = batch.table_rows[:, None], drafts.accepted[:, None] + jnp.arange(past)
        held = take(drafts.held, rows, jnp.maximum(index - past, 0))
        history = jnp.where(index[..., None] < past, take(state, rows, jnp.minimum(index, past - 1)), held)
    history = jnp.where((batch.kv_lengths == ends - starts)[:, None, None], 0, history)
    inputs = jnp.concatenate([x.astype(jnp.float32), history.reshape(-1, channels)])

    def read(token: Array, sequence: Array) -> Array:
        """The inputs at `token`, which before the start of `sequence` are its history."""
        rank = token - take(starts, sequence)
        return take(inputs, jnp.where(rank >= 0, token, tokens + (sequence + 1) * past + rank))

    token = jnp.arange(tokens, dtype=jnp.int32)
    sequence = batch.sequence_of(token)
    taps = weight.astype(jnp.float32)
    total = sum(read(token - past + tap, sequence) * taps[:, tap] for tap in range(past + 1))

    settled = ends if drafts is None else ends - drafts.counts
    last = read(settled[:, None] - past + jnp.arange(past), jnp.arange(len(starts))[:, None])
    slots = jnp.where(ends > starts, batch.table_rows, len(state))  # The others go out of range.
    results = jax.nn.silu(total).astype(x.dtype), state.at[slots].set(last, mode="drop", wrap_negative_indices=False)
    if drafts is None:
        return results
    places = drafts.held.at[take(slots, sequence), jnp.where(token < ends[-1], drafts.rank(batch, token), -1)]
    # Through `read`, the write depends on what was read of the pool. Else XLA would copy it, to order the two.
    return *results, places.set(read(token, sequence), mode="drop", wrap_negative_indices=False)
