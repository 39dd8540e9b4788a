"""Finds a draft for about a quarter of the head's bytes: a 4-bit copy picks a few tokens, and their own rows decide.

Every token stays within reach, whatever its language. The vocabulary is dealt into C lots, and each gives its best.
So rounding loses the best token only to a near rival in its own lot, and nothing is sorted.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.layers.linear import Embedding, Head
from jaxserve.weights.split import Axis, Split
from jaxserve.weights.weight import Source, Weight, shape_for, value, weight
from pallas_kernels.backend import Backend
from pallas_kernels.matmul import Matrix, matmul
from pallas_kernels.matmul.matrix import Layout

LOTS = 64
_SMALLEST_VOCABULARY = 8192  # A smaller head is read in less time than the further launches take.


class Candidates(NamedTuple):
    logits: jax.Array  # [S, C] float32
    tokens: jax.Array | None = None  # [S, C]; None if they are the whole vocabulary, in order

    def token(self, chosen: jax.Array) -> jax.Array:
        """[S] columns give [S] ids."""
        return chosen if self.tokens is None else jnp.take_along_axis(self.tokens, chosen[:, None], 1, "clip")[:, 0]


class Shortlist(nnx.Module):
    """Its weights are in no checkpoint: `refresh` makes them. Each device has the copy of its own part of the head."""

    def __init__(self, head: Embedding | Head, split: Split) -> None:
        width, rows = value(plain_weight(head)).shape[1], -(-split.width(head.vocab) // LOTS) * LOTS
        self.layout = Layout("int4", (1, math.gcd(width // 2, 128)), "bfloat16")
        vocab = Axis("vocab", rows * split.devices) if split.cuts(head.vocab) else rows
        self.codes = weight(jnp.uint8, Source("", (vocab, width // 2)))
        self.scales = weight(jnp.bfloat16, Source("", (vocab, width // self.layout.block[1])))
        for each in (self.codes, self.scales):
            shape_for(each, split)

    @staticmethod
    def suits(head: Embedding | Head) -> bool:
        """A quantised head is small already."""
        table = plain_weight(head)
        return head.vocab.count >= _SMALLEST_VOCABULARY and not table.packing and value(table).shape[1] % 32 == 0

    def refresh(self, head: Embedding | Head) -> None:
        table = value(plain_weight(head))
        codes, scales = jax.block_until_ready(_rounding(table.sharding, self.layout)(table))
        self.codes.set_value(codes)
        self.scales.set_value(scales)

    @jax.named_scope("shortlist")
    def __call__(self, head: Embedding | Head, hidden: jax.Array, split: Split, backend: Backend) -> Candidates:
        """For [S, D] states."""
        table = value(plain_weight(head))
        copy = Matrix(value(self.codes), value(self.scales), layout=self.layout, inputs=hidden.shape[1])
        best = matmul(hidden, copy, backend=backend).reshape(len(hidden), LOTS, -1).argmax(axis=2)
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


@functools.cache
def _rounding(sharding: jax.NamedSharding, layout: Layout) -> jax.stages.Wrapped:
    def round_head(table: jax.Array) -> tuple[jax.Array, ...]:
        places = jnp.arange(-(-len(table) // LOTS))

        def round_lot(lot: jax.Array) -> tuple[jax.Array, jax.Array]:
            rows = table[_row(lot, places, len(table))].astype(jnp.float32)
            rows -= rows.mean(axis=0)  # What all rivals share decides nothing, and would take up the codes' range.
            blocks = rows.reshape(len(rows), -1, layout.block[1])
            low, high = blocks.min(axis=2), blocks.max(axis=2)
            scales = (jnp.where(-low > high, low, high) / -layout.middle).astype(layout.scale_dtype)
            steps = jnp.round(blocks / jnp.where(scales == 0, 1, scales)[:, :, None])
            first, second = jnp.split((steps + layout.middle).clip(0, 15).astype(jnp.uint8).reshape(rows.shape), 2, 1)
            return first | second << 4, scales

        return tuple(each.reshape(-1, each.shape[2]) for each in jax.lax.map(round_lot, jnp.arange(LOTS)))

    spec = sharding.spec
    mapped = jax.shard_map(round_head, mesh=sharding.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped, out_shardings=sharding)
