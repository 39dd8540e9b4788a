"""The short ladders of sizes that steps are padded to. Everything else about a step is a value, not a shape."""

import bisect
import dataclasses

import jax.numpy as jnp

from jaxserve.engine.plan import Capacity

SCORING_ROWS = 16  # Prompt logprobs are computed this many positions at a time, which bounds their logits.


def row_capacity(max_num_seqs: int) -> int:
    return max(max_num_seqs, SCORING_ROWS)


@dataclasses.dataclass(frozen=True)
class Ladder:
    sizes: tuple[int, ...]

    @classmethod
    def doubling(cls, smallest: int, largest: int) -> "Ladder":
        sizes = (1 << power for power in range(largest.bit_length()))
        return cls((*(size for size in sizes if smallest <= size < largest), max(largest, smallest)))

    def fit(self, size: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, size)]


def ladders(capacity: Capacity, dtype: jnp.dtype, is_gpu: bool) -> tuple[Ladder, Ladder]:
    """The sizes for a step's tokens, and for its sampled rows."""
    # On CPU, XLA's 16-bit product with a single row is ten times slower than with two.
    smallest = 1 if is_gpu or dtype == jnp.float32 else 2
    return (
        Ladder.doubling(smallest, capacity.max_num_batched_tokens),
        Ladder.doubling(smallest, row_capacity(capacity.max_num_seqs)),
    )
