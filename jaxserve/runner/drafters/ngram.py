"""Drafts what followed the same tokens earlier in the request."""

import jax
import jax.numpy as jnp

from jaxserve.config.speculation import Speculation
from jaxserve.engine.plan import NO_DRAFT
from jaxserve.models.base import CausalLM
from jaxserve.runner.batch import StaticArgs
from jaxserve.runner.drafters.verify import Verified
from jaxserve.runner.state import DeviceState


class NgramDrafter:
    lookahead, keeps_history = 0, True

    is_free = True

    def __init__(self, how: Speculation) -> None:
        self.drafts, self._how = how.drafts, how

    def __call__(
        self, model: CausalLM, state: DeviceState, step: Verified, static: StaticArgs
    ) -> tuple[DeviceState, jax.Array]:
        assert state.history is not None
        placed, slots = step.inputs.placed, step.inputs.rows.column("slot")
        lengths = placed.batch.kv_lengths - step.rejected
        token_slots = jnp.where(placed.writes[0] >= 0, slots[placed.rows], len(state.history))
        history = state.history.at[token_slots, placed.positions].set(step.inputs.tokens, mode="drop")
        history = history.at[step.sampled_slots, lengths].set(step.following, mode="drop")
        return state._replace(history=history), from_ngrams(history[slots], lengths, self._how)


def from_ngrams(tokens: jax.Array, last: jax.Array, how: Speculation) -> jax.Array:
    """What followed the longest earlier match of `tokens[:last + 1]`'s ending, and of those the latest."""
    size, last = tokens.shape[1], last[:, None]
    place = jnp.arange(size)  # of a match's last token
    matches, length = place < last, jnp.zeros_like(tokens)
    for back in range(min(how.lookup[-1], size)):
        wanted = jnp.take_along_axis(tokens, jnp.maximum(last - back, 0), axis=1)
        matches &= jnp.pad(tokens[:, : size - back], [(0, 0), (back, 0)], constant_values=-1) == wanted
        length += matches
    length, end = jnp.divmod((length * size + place).max(axis=1, keepdims=True), size)
    ahead = end + 1 + jnp.arange(how.drafts) % jnp.maximum(last - end, 1)  # A match close to the end repeats.
    return jnp.where(length >= how.lookup[0], jnp.take_along_axis(tokens, ahead, axis=1, mode="clip"), NO_DRAFT)
