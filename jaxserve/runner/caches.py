"""The caches on the device, and the small changes that a prefix hit makes to them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.engine.plan import Capacity
from jaxserve.layers.cache import Cache, Pages, StateCache, States
from jaxserve.models.base import CausalLM
from jaxserve.runner.placement import Placeholders
from jaxserve.runner.sharing import CacheView, Sharing, viewed
from pallas_kernels.backend import Backend
from pallas_kernels.pool import pool_dtype


class SlotTables(NamedTuple):
    pages: list[jax.Array]  # one for each kind of layer, [R, pages per request]
    lengths: jax.Array  # [R] tokens in the cache
    embeddings: jax.Array | None  # [rows, D] of images, in float32
    settled: jax.Array | None  # [R] tokens in the recurrent state. Any more in the cache are accepted drafts.
    homes: tuple[jax.Array, ...]  # as in `States`, for each `CacheView.part`


class CacheState(NamedTuple):
    """Donated to every forward pass, and updated in place."""

    pools: list[Any]  # for each of the model's caches: its pages, its states with the snapshots last, or a `CacheView`
    tables: SlotTables

    @classmethod
    def placeholders(cls, model: CausalLM, capacity: Capacity, backend: Backend, shapes: Placeholders) -> "CacheState":
        slots = capacity.max_num_seqs
        num_pages = {pool.window: pool.num_pages for pool in capacity.pools}
        table = shapes.array(slots, -(-capacity.max_model_len // capacity.page_size))
        sharing = Sharing.of(model, capacity.page_size) if capacity.pages_per_block else None

        def pool(at: int, cache: Cache) -> Any:
            if not isinstance(cache, StateCache):
                if sharing and cache.window:
                    return sharing.view(at, None)
                dtype = pool_dtype(jnp.dtype(cache.dtype), backend)
                return shapes.array(*cache.dims(num_pages[cache.window], capacity.page_size), dtype=dtype)
            places = slots + (capacity.snapshots or 0)
            held = tuple(shapes.array(slots, capacity.drafts, *dims, dtype=jnp.float32) for dims in cache.held)
            arrays = tuple(shapes.array(places, *dims, dtype=jnp.float32) for dims in cache.entries)
            states = States(arrays[: -1 if sharing else None], held if capacity.drafts else ())
            return sharing.view(at, states) if sharing else states

        images = shapes.array(capacity.images.rows, model.hidden_size, dtype=jnp.float32) if capacity.images else None
        holds_drafts = capacity.drafts and any(isinstance(cache, StateCache) for cache in model.caches)
        settled = shapes.array(slots) if holds_drafts else None
        homes = (shapes.array(slots),) * (sharing.parts if sharing and sharing.state_bytes else 0)
        tables = SlotTables([table] * len(capacity.pools), shapes.array(slots), images, settled, homes)
        return cls([pool(at, cache) for at, cache in enumerate(model.caches)], tables)

    def read(self, at: int) -> Any:
        """One of the model's caches, as its layer takes it."""
        if not isinstance(view := self.pools[at], CacheView):
            return view
        base = self.pools[view.base]
        if view.rest is None:
            return Pages(viewed(base, view.entry, base.dtype), jnp.asarray(np.array([view.part], np.int32)))
        arrays = *view.rest.arrays, viewed(base, view.entry, np.dtype(np.float32))
        return States(arrays, view.rest.held, self.tables.homes[view.part])

    def write(self, at: int, value: Any) -> "CacheState":
        """Takes back what `read` gave, once a layer has changed it."""
        pools = list(self.pools)
        if isinstance(view := pools[at], CacheView):
            if view.rest is None:
                array, value = value.pool, view
            else:
                *rest, array = value.arrays
                value = dataclasses.replace(view, rest=States(tuple(rest), value.held))
            pools[view.base] = viewed(array, pools[view.base].shape[1:], pools[view.base].dtype)
        pools[at] = value
        return self._replace(pools=pools)

    def read_all(self) -> list[Any]:
        """For a draft model, which may read any of them, and writes only its own."""
        return [self.read(at) for at in range(len(self.pools))]

    def write_own(self, pools: list[Any]) -> "CacheState":
        """Takes back what `read_all` gave."""
        pairs = zip(self.pools, pools, strict=True)
        return self._replace(pools=[old if isinstance(old, CacheView) else new for old, new in pairs])


def set_page_tables(tables: SlotTables, slot: jax.Array, rows: jax.Array) -> tuple[SlotTables, None]:
    """`rows` is [kinds of layer, pages per request]."""
    return tables._replace(pages=[table.at[slot].set(row) for table, row in zip(tables.pages, rows, strict=True)]), None


def set_home(tables: SlotTables, slot: jax.Array, block: jax.Array, stride: int) -> tuple[SlotTables, None]:
    homes = [table.at[slot].set(block * stride + part) for part, table in enumerate(tables.homes)]
    return tables._replace(homes=tuple(homes)), None


def copy_state(cache: CacheState, source: jax.Array, target: jax.Array, stride: int) -> tuple[CacheState, None]:
    """From a slot to a snapshot, or back. Each end is [2]: its number, and its block if states take blocks."""

    def copied(array: jax.Array, end: int = 0, count: int = 1) -> jax.Array:
        # Without the barrier XLA would fuse the read into the write, and copy the whole pool to keep the two apart.
        entries = jax.lax.dynamic_slice_in_dim(array, source[end] * count, count)
        array, entries = jax.lax.optimization_barrier((array, entries))
        return jax.lax.dynamic_update_slice_in_dim(array, entries, target[end] * count, 0)

    for at, pool in enumerate(cache.pools):
        if isinstance(states := cache.read(at), States):
            *rest, last = states.arrays
            if not isinstance(pool, CacheView):
                last = copied(last)
            elif pool.part == 0:  # for all of its base's views
                last = copied(last, 1, stride)
            cache = cache.write(at, states._replace(arrays=(*map(copied, rest), last)))
    return cache, None
