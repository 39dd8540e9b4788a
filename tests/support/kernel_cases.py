"""Inputs for the kernels, as hostile as the contract allows. Needs only JAX and NumPy, as `gpu-check` uses it too."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.paged_attention import RaggedBatch

# Largest error allowed in attention over unit Gaussians. In 16 bits it is two roundings (the softmax weights and the
# output, each half of a unit in the last place) of values that reach 4.
TOLERANCE = {"float32": 2e-5, "float16": 4 * 2**-10, "bfloat16": 4 * 2**-7}


class AttentionInputs(NamedTuple):
    q: jax.Array
    pool: jax.Array
    page_table: jax.Array
    batch: RaggedBatch


def ragged_batch(sequences: Sequence[tuple[int, int]], table_rows: Sequence[int], size: int) -> RaggedBatch:
    """A batch of (query tokens, context length) pairs, padded to `size` sequences."""
    queries, lengths = np.array([*sequences, *[(0, 0)] * (size - len(sequences))], np.int32).T
    rows = np.pad(np.array(table_rows, np.int32), (0, size - len(table_rows)))
    return RaggedBatch(jnp.asarray(np.cumsum([0, *queries]), jnp.int32), jnp.asarray(lengths), jnp.asarray(rows))


def attention_inputs(
    sequences: Sequence[tuple[int, int]],
    *,
    tokens: int | None = None,
    max_sequences: int = 8,
    heads: int = 4,
    kv_heads: int = 2,
    dim: int = 16,
    page_size: int = 16,
    window: int | None = None,
    dtype: DTypeLike = "float32",
    seed: int = 0,
) -> AttentionInputs:
    """Pages and table rows are shuffled, and all that no query may see is NaN: padding, unowned slots, old pages."""
    rng = np.random.default_rng(seed)
    live = sum(queries for queries, _ in sequences)
    tokens = tokens or live
    needed = [-(-length // page_size) for _, length in sequences]
    free = rng.permutation(sum(needed) + 1).tolist()
    pool = np.full((len(free), 2, kv_heads, page_size, dim), np.nan, np.float32)
    table = np.full((len(sequences) + 2, max(needed, default=1)), free.pop(), np.int32)
    rows = rng.permutation(len(table))[: len(sequences)].tolist()
    for (queries, length), row, pages in zip(sequences, rows, needed, strict=True):
        seen = np.arange(max(length - queries - window + 1, 0) if window else 0, length)
        first_page = seen[0] // page_size
        table[row, first_page:pages] = [free.pop() for _ in range(first_page, pages)]
        contents = rng.standard_normal((len(seen), 2, kv_heads, dim), np.float32)
        pool[table[row, seen // page_size], :, :, seen % page_size] = contents
    q = rng.standard_normal((tokens, heads, dim), np.float32)
    q[live:] = np.nan
    batch = ragged_batch(sequences, rows, min(tokens, max(max_sequences, len(sequences))))
    return AttentionInputs(jnp.asarray(q.astype(dtype)), jnp.asarray(pool.astype(dtype)), jnp.asarray(table), batch)
