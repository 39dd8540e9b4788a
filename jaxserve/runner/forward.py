"""The two ends of a forward pass: from a step's upload to the first layer, and from the last to each row's state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxserve.engine.plan import ON_DEVICE, Capacity
from jaxserve.layers.cache import Cache, Paging, StateCache, StepContext
from jaxserve.layers.split import Split
from jaxserve.models.base import CausalLM
from jaxserve.runner.placement import Placeholders
from jaxserve.runner.shapes import row_capacity
from jaxserve.runner.upload import Rows, UploadLayout
from pallas_kernels.backend import Backend
from pallas_kernels.paged_attention import RaggedBatch
from pallas_kernels.pool import pool_dtype


class SlotTables(NamedTuple):
    pages: list[jax.Array]  # one for each kind of layer, [R, pages per request]
    lengths: jax.Array  # [R] tokens in the cache


class CacheState(NamedTuple):
    """Donated to every forward pass, and updated in place."""

    pools: list[Any]  # for each of the model's caches: its pages, or its recurrent states
    tables: SlotTables

    @classmethod
    def placeholders(cls, model: CausalLM, capacity: Capacity, backend: Backend, shapes: Placeholders) -> "CacheState":
        dtype = pool_dtype(model.dtype, backend)
        num_pages = {pool.window: pool.num_pages for pool in capacity.pools}
        table = (capacity.max_num_seqs, -(-capacity.max_model_len // capacity.page_size))

        def pool(cache: Cache) -> Any:
            if isinstance(cache, StateCache):
                return tuple(shapes.array(capacity.max_num_seqs, *dims, dtype=jnp.float32) for dims in cache.entries)
            return shapes.array(*cache.dims(num_pages[cache.window], capacity.page_size), dtype=dtype)

        return cls(
            [pool(cache) for cache in model.caches],
            SlotTables([shapes.array(*table) for _ in capacity.pools], shapes.array(table[0])),
        )


class Begun(NamedTuple):
    x: Any  # the stream that enters the first layer
    shared: Any  # what every layer is given, such as rotary angles
    batch: RaggedBatch
    writes: list[jax.Array]  # for each kind of layer, as in `Paging`
    rows: Rows

    def context(self, tables: list[jax.Array], capacity: Capacity, backend: Backend, split: Split) -> StepContext:
        paging = {pool.window: Paging(*pair) for pool, *pair in zip(capacity.pools, tables, self.writes, strict=True)}
        return StepContext(self.batch, paging, backend, split)


class Forwarded(NamedTuple):
    """All but `hidden` are padded to the most rows, so that sampling's programs do not depend on T."""

    hidden: jax.Array  # [T, D]
    last_hidden: jax.Array  # [rows, D]
    rows: Rows
    positions: jax.Array  # [rows] of the token to be sampled


def begin(
    model: CausalLM,
    tables: SlotTables,
    last_tokens: jax.Array,
    packed: jax.Array,
    layout: UploadLayout,
    capacity: Capacity,
    backend: Backend,
) -> tuple[SlotTables, Begun]:
    tokens, rows, new_pages = layout.unpack(packed)
    slots, counts, nowhere = rows.column("slot"), rows.column("count"), capacity.max_num_seqs
    starts = jnp.where(rows.column("start") == ON_DEVICE, tables.lengths[slots], rows.column("start"))
    lengths = starts + counts
    query_starts = jnp.concatenate([jnp.zeros(1, jnp.int32), jnp.cumsum(counts)])

    index = jnp.arange(layout.tokens)
    live = index < query_starts[-1]
    row = jnp.where(live, jnp.sum(index[:, None] >= query_starts[1:], axis=1), 0)  # [T]
    positions = jnp.where(live, starts[row] + index - query_starts[row], 0)
    tokens = jnp.where(tokens == ON_DEVICE, last_tokens[slots[row]], tokens)

    page_tables, writes = [], []
    pool_of, slot_of, entry_of, page_of = new_pages.T
    for number, table in enumerate(tables.pages):
        table = table.at[jnp.where(pool_of == number, slot_of, nowhere), entry_of].set(page_of, mode="drop")
        pages = table[slots[row], positions // capacity.page_size]
        page_tables.append(table)
        writes.append(jnp.where(live, pages * capacity.page_size + positions % capacity.page_size, -1))

    begun = Begun(None, None, RaggedBatch(query_starts, lengths, slots), writes, rows)
    x, shared = model.embed(tokens, positions, begun.context(page_tables, capacity, backend, model.split))
    all_lengths = tables.lengths.at[jnp.where(counts > 0, slots, nowhere)].set(lengths, mode="drop")
    return SlotTables(page_tables, all_lengths), begun._replace(x=x, shared=shared)


def end(model: CausalLM, begun: Begun, capacity: Capacity) -> Forwarded:
    def padded(array: jax.Array) -> jax.Array:
        spare = row_capacity(capacity.max_num_seqs) - len(array)
        return jnp.pad(array, [(0, spare)] + [(0, 0)] * (array.ndim - 1))

    hidden, batch, rows = model.final_hidden(begun.x), begun.batch, begun.rows
    last_hidden = hidden[jnp.maximum(batch.query_starts[1:] - 1, 0)]
    return Forwarded(hidden, padded(last_hidden), Rows(padded(rows.table)), padded(batch.kv_lengths))
