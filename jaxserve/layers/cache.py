"""What a layer needs from the runner: its cache, and where in it this step's tokens are."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxserve.weights.split import Axis, Dim, Split
from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import RaggedBatch


@dataclasses.dataclass(frozen=True)
class PagedCache:
    """One layer's keys and values. Layers with the same `window` are one kind, and share a page table."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    dtype: np.dtype | None = None  # of what it holds; an attention layer fills in its own

    def dims(self, num_pages: int, page_size: int) -> tuple[Dim, ...]:
        return (num_pages, 2, Axis("kv_heads", self.kv_heads), page_size, self.head_dim)


@dataclasses.dataclass(frozen=True)
class StateCache:
    """A recurrent layer's float32 arrays, each with one entry of these dimensions for every request slot."""

    entries: tuple[tuple[Dim, ...], ...]
    held: tuple[tuple[Dim, ...], ...]  # for each of those, what it keeps of a draft to advance over it later


class States(NamedTuple):
    arrays: tuple[jax.Array, ...]  # as in `StateCache.entries`
    held: tuple[jax.Array, ...]  # [slots, most drafts, ...] as in `StateCache.held`; none without drafts
    homes: jax.Array | None = None  # [slots] each one's entry of the last array, if that is not the slot's own number


class Pages(NamedTuple):
    """A layer's cache, in an array that other layers have pages in too."""

    pool: jax.Array
    first: jax.Array  # [1] the page from which its table counts


Cache = PagedCache | StateCache


class PageTable(NamedTuple):
    table: jax.Array  # [slots, pages per request]
    writes: jax.Array  # [T] page * page_size + offset; -1 for padding


@dataclasses.dataclass(frozen=True)
class StepContext:
    batch: RaggedBatch
    paging: dict[int | None, PageTable]  # by window
    backend: Backend
    split: Split
    drafts: tuple[jax.Array, jax.Array] | None = None  # [S] each, for recurrent layers: `Drafts.counts` and `accepted`
    adapters: jax.Array | None = None  # [T] the slot of each token's adapter, or -1; None if there are no slots
