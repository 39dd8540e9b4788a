"""Finds a draft for about a quarter of the head's bytes: a 4-bit copy picks a few tokens, and their own rows decide.

Every token stays within reach, whatever its language. The vocabulary is dealt into C lots, and each gives its best.
So rounding loses the best token only to a near rival in its own lot, and nothing is sorted.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers.linear import Embedding, Head
from jaxserve.weights.rounded_copy import RoundedCopy
from jaxserve.weights.split import Axis, Split
from jaxserve.weights.weight import Weight, value
from pallas_kernels.backend import Backend
from pallas_kernels.matmul import matmul

LOTS = 64
_SMALLEST_VOCABULARY = 8192  # A smaller head is read in less time than the further launches take.


class Candidates(NamedTuple):
    logits: jax.Array  # [S, C] float32
    tokens: jax.Array | None = None  # [S, C]; None if they are the whole vocabulary, in order

    def token(self, chosen: jax.Array) -> jax.Array:
        """[S] columns give [S] ids."""
        return chosen if self.tokens is None else jnp.take_along_axis(self.tokens, chosen[:, None], 1, "clip")[:, 0]


class Shortlist(nnx.Module):
    """Each device has the copy of its own part of the head, which `refresh` makes."""

    def __init__(self, head: Embedding | Head, split: Split) -> None:
        width, rows = value(plain_weight(head)).shape[1], -(-split.width(head.vocab) // LOTS) * LOTS
        vocab = Axis("vocab", rows * split.devices) if split.cuts(head.vocab) else rows
        self.copy = RoundedCopy(vocab, width, split)

    @staticmethod
    def suits(head: Embedding | Head) -> bool:
        return head.vocab.count >= _SMALLEST_VOCABULARY and RoundedCopy.suits(plain_weight(head))

    def refresh(self, head: Embedding | Head) -> None:
        self.copy.fill(value(plain_weight(head)), _centred_lot, LOTS)

    @jax.named_scope("shortlist")
    def __call__(self, head: Embedding | Head, hidden: jax.Array, split: Split, backend: Backend) -> Candidates:
        """For [S, D] states."""
        table = value(plain_weight(head))
        best = matmul(hidden, self.copy.part(), backend=backend).reshape(len(hidden), LOTS, -1).argmax(axis=2)
        rows = _row(jnp.arange(LOTS), best, len(table))
        found = logits_of_rows(table, rows, hidden), rows + split.first(head.vocab)
        return Candidates(*(split.gather(each, head.vocab) for each in found))


def plain_weight(head: Embedding | Head) -> Weight:
    return head.weight if isinstance(head, Embedding) else head.matrix.values


def logits_of_rows(table: jax.Array, rows: jax.Array, hidden: jax.Array) -> jax.Array:
    """Of [S, C] rows of a [V, D] table."""
    chosen = table.at[rows].get(mode="clip", wrap_negative_indices=False)
    return (chosen.astype(jnp.float32) * hidden[:, None].astype(jnp.float32)).sum(axis=2)


def _row(lot: jax.Array, place: jax.Array, rows: int) -> jax.Array:
    """Neighbours go to different lots, since common tokens have neighbouring ids. The last row fills what is left."""
    return jnp.minimum(place * LOTS + lot, rows - 1).astype(jnp.int32)


def _centred_lot(table: jax.Array, lot: jax.Array) -> jax.Array:
    rows = table[_row(lot, jnp.arange(-(-len(table) // LOTS)), len(table))].astype(jnp.float32)
    return rows - rows.mean(axis=0)  # What all rivals share decides nothing, and would take up the codes' range.
