"""Inputs for the kernels, as hostile as the contract allows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import RaggedBatch
from pallas_kernels.paged_attention.tiles import MOSAIC

# Largest error allowed in attention over unit Gaussians. In 16 bits it is two roundings (the softmax weights and the
# output, each half of a unit in the last place) of values that reach 4.
TOLERANCE = {"float32": 2e-5, "float16": 4 * 2**-10, "bfloat16": 4 * 2**-7}

MIXED = [(1, 300), (70, 200), (3, 3), (1, 1), (5, 530), (17, 17), (16, 140)]  # (query tokens, context length)

# Arguments of `attention_inputs`. Every backend runs every case.
ATTENTION_CASES = {
    "one token": {"sequences": [(1, 1)]},
    "long decode": {"sequences": [(1, 2500)], "tokens": 2, "kv_heads": 1},
    "decodes at block edges": {"sequences": [(1, n) for n in (15, 16, 17, 64, 65, 128, 129, 257)]},
    "drafts across parts": {"sequences": [(5, 258), (2, 129), (4, 700)], "tokens": 12, "heads": 7, "kv_heads": 1},
    "chunk of a prompt": {"sequences": [(200, 456)], "heads": 3, "kv_heads": 1, "dim": 64},
    "mixed": {"sequences": MIXED, "tokens": 128},
    "short chunks on long contexts": {"sequences": [(20, 1700), (2, 300), (45, 1100)], "heads": 3, "kv_heads": 1},
    "a split chunk in a window": {
        "sequences": [(40, 1400)],
        "images": [(4, 40)],
        "window": 1030,
        "heads": 3,
        "kv_heads": 1,
    },
    "only padding": {"sequences": [], "tokens": 24},
    "window of 1": {"sequences": MIXED, "window": 1, "heads": 2},
    "window of 40": {"sequences": MIXED, "window": 40, "heads": 5, "kv_heads": 1, "dim": 96, "dtype": "float16"},
    "window of 300": {"sequences": [(150, 700), (9, 900), (40, 310)], "window": 300, "page_size": 32},
    "large pages": {"sequences": [(1, 600), (30, 270)], "page_size": 256, "dim": 80, "dtype": "bfloat16"},
    "group of 16": {"sequences": [(3, 280), (20, 50)], "heads": 16, "kv_heads": 1, "dim": 128, "dtype": "bfloat16"},
    "group of 24": {"sequences": [(1, 280), (18, 18)], "heads": 24, "kv_heads": 1, "dim": 24},
    "drafts over two tiles": {"sequences": [(9, 70), (2, 33)], "heads": 8, "kv_heads": 1, "dim": 64, "window": 50},
    "head size 256": {"sequences": [(1, 200), (40, 100)], "dim": 256, "dtype": "bfloat16"},
    "head size 512": {"sequences": [(2, 300), (20, 600)], "kv_heads": 1, "dim": 512},
    # Images that are longer than the window, touch each other, end a run, and lie in a decode that is split.
    "images in a window": {
        "sequences": [(1, 300), (150, 330), (9, 260)],
        "images": [(4, 90), (90, 100), (110, 151), (152, 159)],
        "window": 40,
        "heads": 3,
        "kv_heads": 1,
    },
    "one whole image": {"sequences": [(200, 200)], "images": [(0, 200)], "tokens": 256, "heads": 2, "dim": 72},
}


def sized_for(backend: Backend, case: dict[str, Any]) -> dict[str, Any]:
    """The case, with a head size and a type that Mosaic takes if it is the choice; otherwise Triton would serve."""
    if backend.implementation("attention") != "mosaic":
        return case
    if not backend.interpreted:
        case = {"dtype": "bfloat16"} | case
    return case | {"dim": next((size for size in MOSAIC if size >= case.get("dim", 16)), max(MOSAIC))}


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
    images: Sequence[tuple[int, int]] = (),  # spans of the batch's tokens that attend both ways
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
    if images:
        ahead = np.zeros(tokens, np.int32)
        for start, end in images:
            ahead[start:end] = np.arange(end - start)[::-1]
        batch = batch._replace(ahead=jnp.asarray(ahead))
    return AttentionInputs(jnp.asarray(q.astype(dtype)), jnp.asarray(pool.astype(dtype)), jnp.asarray(table), batch)


def write_inputs(
    *, tokens: int, kv_heads: int, dim: int, page_size: int = 16, dtype: DTypeLike = "float32", seed: int = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """A pool, keys, values and slots. The slots include the pool's first and last; every fourth token is skipped."""
    rng = np.random.default_rng(seed)
    pages = tokens // page_size + 3
    pool = rng.standard_normal((pages, 2, kv_heads, page_size, dim), np.float32).astype(dtype)
    keys, values = rng.standard_normal((2, tokens, kv_heads, dim), np.float32).astype(dtype)
    last = pages * page_size - 1
    slots = np.array([last, 0, *rng.permutation(np.arange(1, last))], np.int32)[:tokens]
    slots[3::4] = -1
    return pool, keys, values, slots
