"""How a flat run of tokens divides into sequences."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

DECODE_TOKENS = 16  # Up to this many query tokens count as a decode: drafts, or the tail of a cached prompt.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Bound:
    """A count that is known when the step is compiled."""

    tokens: int


class RaggedBatch(NamedTuple):
    """Padding sequences come last and are empty; tokens from `query_starts[-1]` on are padding."""

    query_starts: Array  # [S + 1] int32: sequence s owns tokens query_starts[s]:query_starts[s + 1]
    kv_lengths: Array  # [S] int32, including this step's tokens; 0 for padding
    table_rows: Array  # [S] int32: each sequence's row of the page table, always in range
    # [T] int32: how many of the next tokens, all in its run, a token sees too. It sees as far as the one before it.
    ahead: Array | None = None
    bound: Bound | None = None  # on each sequence's query tokens, in a step that only decodes

    def at_most(self, tokens: int | None) -> "RaggedBatch":
        """With the promise that no sequence has more query tokens. None promises nothing."""
        return self._replace(bound=None if tokens is None else Bound(tokens))

    def longest(self, tokens: int) -> int:
        """The most query tokens that a sequence may have, in a step of `tokens`."""
        return min(self.bound.tokens, tokens) if self.bound else tokens

    def has_prefills(self, tokens: int) -> bool:
        return self.longest(tokens) > DECODE_TOKENS

    def locate(self, token: Array) -> tuple[Array, Array]:
        """The token's row of the table, and its position in its sequence."""
        sequence = jnp.searchsorted(self.query_starts[1:-1], token, side="right")
        return self.table_rows[sequence], self.kv_lengths[sequence] - (self.query_starts[sequence + 1] - token)

    def check_tentative(self, tentative: Array | None) -> None:
        if tentative is not None and (tentative.shape, tentative.dtype) != (self.kv_lengths.shape, bool):
            found = f"{tentative.dtype} of shape {tentative.shape}"
            raise ValueError(f"tentative must be bool of shape {self.kv_lengths.shape}, not {found}")


def take(array: Array, *index: Array) -> Array:
    """For indices that are known to be in range."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
