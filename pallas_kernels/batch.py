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

    def sequence_of(self, token: Array) -> Array:
        return (token[..., None] >= self.query_starts[1:-1]).sum(-1, dtype=jnp.int32)

    def locate(self, token: Array) -> tuple[Array, Array]:
        """The token's row of the table, and its position in its sequence."""
        sequence = self.sequence_of(token)
        return self.table_rows[sequence], self.kv_lengths[sequence] - (self.query_starts[sequence + 1] - token)


class Drafts(NamedTuple):
    """A recurrent state cannot be taken back, so it never advances over a draft.

    A draft gets its output, and what the state would need of it is held in the slot. The sequence's next step begins by
    applying those that were accepted. A sequence with drafts of either kind has at most DECODE_TOKENS tokens.
    """

    counts: Array  # [S] int32: how many of each sequence's last tokens are drafts; never its first
    accepted: Array  # [S] int32: how many of those that its slot holds come before its first token; 0 for a new one
    held: Array  # [R, most drafts, ...] float32, in the operation's own form

    def check(self, batch: RaggedBatch, entry: tuple[int, ...]) -> None:
        for name, array, shape, dtype in (
            ("counts", self.counts, batch.kv_lengths.shape, "int32"),
            ("accepted", self.accepted, batch.kv_lengths.shape, "int32"),
            ("held", self.held, (*self.held.shape[:2], *entry), "float32"),
        ):
            if array.shape != shape or array.dtype != dtype:
                found = f"{array.dtype} of shape {array.shape}"
                raise ValueError(f"the drafts' {name} must be {dtype} of shape {shape}, not {found}")

    def rank(self, batch: RaggedBatch, token: Array) -> Array:
        """The token's place among its sequence's drafts, which is negative if it is none."""
        sequence = batch.sequence_of(token)
        return token - (batch.query_starts[sequence + 1] - self.counts[sequence])


def take(array: Array, *index: Array) -> Array:
    """For indices that are known to be in range."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
