"""What a layer needs from the runner: its cache, and where in it this step's tokens are."""

import dataclasses
import math
from typing import NamedTuple

import jax

from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import RaggedBatch


@dataclasses.dataclass(frozen=True)
class PagedCache:
    """One layer's keys and values. Layers with the same `window` are one kind, and share a page table."""

    kv_heads: int
    head_dim: int
    window: int | None = None

    def shape(self, num_pages: int, page_size: int) -> tuple[int, ...]:
        return (num_pages, 2, self.kv_heads, page_size, self.head_dim)


@dataclasses.dataclass(frozen=True)
class StateCache:
    """A recurrent layer's float32 arrays, each with one entry of this shape for every request slot."""

    shapes: tuple[tuple[int, ...], ...]

    @property
    def bytes_per_slot(self) -> int:
        return 4 * sum(map(math.prod, self.shapes))


Cache = PagedCache | StateCache


class Paging(NamedTuple):
    table: jax.Array  # [slots, pages per request]
    writes: jax.Array  # [T] page * page_size + offset; -1 for padding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepContext:
    batch: RaggedBatch
    paging: tuple[Paging, ...]  # in the order of `windows`
    windows: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})
    backend: Backend = dataclasses.field(metadata={"static": True})

    def paging_of(self, cache: PagedCache) -> Paging:
        return self.paging[self.windows.index(cache.window)]
