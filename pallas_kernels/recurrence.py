"""What a recurrent operation does with its slots, one token at a time: the frame of the references."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from pallas_kernels.batch import Drafts, RaggedBatch


def token_by_token(
    step: Callable[[Array, Array], tuple[Array, Array, Array]],  # a state and a token: its output, state and held form
    apply: Callable[[Array, Array], Array],  # a state and a held draft: the next state
    out: Array,
    state: Array,
    batch: RaggedBatch,
    drafts: Drafts | None,
) -> tuple[Array, ...]:
    def visit(token: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        running, out, state, *held = carry
        sequence, (slot, position) = batch.sequence_of(token), batch.locate(token)
        stored = jnp.where(position == 0, 0, state[slot])
        if drafts is not None:
            earlier = drafts.held[slot]
            stored = jax.lax.fori_loop(0, drafts.accepted[sequence], lambda at, s: apply(s, earlier[at]), stored)
        result, running, kept = step(jnp.where(token == batch.query_starts[sequence], stored, running), token)
        if drafts is None:
            return running, out.at[token].set(result), state.at[slot].set(running)
        rank = drafts.rank(batch, token)
        state = state.at[jnp.where(rank < 0, slot, len(state))].set(running, mode="drop")
        held = [held[0].at[slot, rank].set(kept, mode="drop", wrap_negative_indices=False)]
        return running, out.at[token].set(result), state, *held

    carry = state[0], out, state, *([] if drafts is None else [drafts.held])
    return jax.lax.fori_loop(0, batch.query_starts[-1], visit, carry)[1:]
