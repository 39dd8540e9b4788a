"""The caches on the device, and the small changes that a prefix hit makes to them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxserve.engine.plan import Capacity
from jaxserve.layers.cache import Cache, StateCache, States
from jaxserve.models.base import CausalLM
from jaxserve.runner.placement import Placeholders
from pallas_kernels.backend import Backend
from pallas_kernels.pool import pool_dtype


class SlotTables(NamedTuple):
    pages: list[jax.Array]  # one for each kind of layer, [R, pages per request]
    lengths: jax.Array  # [R] tokens in the cache
    embeddings: jax.Array | None  # [rows, D] of images, in float32
    settled: jax.Array | None  # [R] tokens in the recurrent state. Any more in the cache are accepted drafts.


class CacheState(NamedTuple):
    """Donated to every forward pass, and updated in place."""

    pools: list[Any]  # for each of the model's caches: its pages, or its recurrent states with the snapshots last
    tables: SlotTables

    @classmethod
    def placeholders(cls, model: CausalLM, capacity: Capacity, backend: Backend, shapes: Placeholders) -> "CacheState":
        slots = capacity.max_num_seqs
        num_pages = {pool.window: pool.num_pages for pool in capacity.pools}
        table = shapes.array(slots, -(-capacity.max_model_len // capacity.page_size))

        def pool(cache: Cache) -> Any:
            if not isinstance(cache, StateCache):
                dtype = pool_dtype(jnp.dtype(cache.dtype), backend)
                return shapes.array(*cache.dims(num_pages[cache.window], capacity.page_size), dtype=dtype)
            places = slots + (capacity.snapshots or 0)
            held = tuple(shapes.array(slots, capacity.drafts, *dims, dtype=jnp.float32) for dims in cache.held)
            arrays = tuple(shapes.array(places, *dims, dtype=jnp.float32) for dims in cache.entries)
            return States(arrays, held if capacity.drafts else ())

        images = shapes.array(capacity.images.rows, model.hidden_size, dtype=jnp.float32) if capacity.images else None
        holds_drafts = capacity.drafts and any(isinstance(cache, StateCache) for cache in model.caches)
        settled = shapes.array(slots) if holds_drafts else None
        tables = SlotTables([table] * len(capacity.pools), shapes.array(slots), images, settled)
        return cls(list(map(pool, model.caches)), tables)


def set_page_tables(tables: SlotTables, slot: jax.Array, rows: jax.Array) -> tuple[SlotTables, None]:
    """`rows` is [kinds of layer, pages per request]."""
    return tables._replace(pages=[table.at[slot].set(row) for table, row in zip(tables.pages, rows, strict=True)]), None


def copy_state(cache: CacheState, source: jax.Array, target: jax.Array) -> tuple[CacheState, None]:
    """From a slot to a snapshot, or back."""

    def copied(array: jax.Array) -> jax.Array:
        # Without the barrier XLA would fuse the read into the write, and copy the whole pool to keep the two apart.
        array, entry = jax.lax.optimization_barrier((array, jax.lax.dynamic_index_in_dim(array, source)))
        return jax.lax.dynamic_update_index_in_dim(array, entry, target, 0)

    pools = [
        pool._replace(arrays=tuple(map(copied, pool.arrays))) if isinstance(pool, States) else pool
        for pool in cache.pools
    ]
    return cache._replace(pools=pools), None
